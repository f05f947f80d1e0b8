"""The warning for weights that were trained under `x + f` and now start under something else."""

import copy
import warnings

import torch
from torch import nn

from orthores.residual.site import ResidualSite, advance, find_sites

_TRAINED_BATCHES = 1000
_LONG_RUN = {"total_steps": 10**9, "steps_per_epoch": 10**4}


class OtherFunctionWarning(UserWarning):
    """A class of its own, for users who mean it."""


def pretrained_source(model: nn.Module) -> str | None:
    """A name for the model's weights, if it shows that they were trained. Not every model does."""
    for module in model.modules():
        if name := vars(module).get("name_or_path"):  # set by transformers' from_pretrained
            return str(name)
    norms = (m for m in model.modules() if isinstance(m, nn.BatchNorm2d))
    count = getattr(next(norms, None), "num_batches_tracked", None)
    is_trained = count is not None and not count.is_meta and count > _TRAINED_BATCHES
    return type(model).__name__ if is_trained else None


def warn_if_function_changes(model: nn.Module, source: str) -> None:
    """Call it once the policy is applied. `source` names the weights, such as timm/resnet18."""
    sites = find_sites(model)
    name = type(sites[0].policy).__name__
    if changed := [site for site in sites if not _starts_linear(site)]:
        warnings.warn(
            f"the pretrained weights of {source} expect x + f, but {name} "
            f"starts as another function at {len(changed)} of {len(sites)} sites, so much of what "
            "they learned may be lost; Fade starts as x + f and brings in the orthogonal rule "
            "gradually",
            OtherFunctionWarning,
            stacklevel=3,
        )


def _starts_linear(site: ResidualSite) -> bool:
    """Tried on a copy, so that it holds for anyone's rule."""
    trial = copy.deepcopy(site).to("cpu", torch.float32).eval()
    advance(trial, step=0, **_LONG_RUN)
    shape = [2] * max(3, site.info.feature_dim + 3, 1 - site.info.feature_dim)
    shape[site.info.feature_dim] = site.info.width
    x, f = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    f = f + x  # a parallel part as large as the rest, at any width
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return torch.allclose(trial(x.clone(), f.clone()), x + f, rtol=1e-4, atol=1e-4)
