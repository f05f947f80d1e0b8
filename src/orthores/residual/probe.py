"""Stream statistics from a side pass, so that the training graph holds no logging code."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from orthores.residual.projection import split_branch
from orthores.residual.site import ResidualSite, find_sites

__all__ = ["measure_stream"]

_NORMS = ("x_norm", "f_norm", "f_par_norm", "f_perp_norm")
STATISTICS = ("cos", *_NORMS, *(f"{norm}_sq" for norm in _NORMS))


def measure_stream(model: nn.Module, inputs: Any) -> dict[str, dict[str, float]]:
    """Run one batch in eval mode and return `{site: {statistic: value}}` in forward order.

    Statistics are taken per token or pixel from the raw branch output, in float32, and then
    averaged. The model's modes and buffers and torch's random state are left as they were.

    Args:
        model: Any module that holds residual sites.
        inputs: A tensor, a tuple of positional arguments or a mapping of keyword arguments.
            Tokens that a mapping's `attention_mask` marks as padding are left out.
    """
    measured: dict[str, list[Tensor]] = {}
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None

    def record(site: ResidualSite, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        statistics = _statistics(site.info.feature_dim, mask, *args, **kwargs)
        measured.setdefault(site.info.name, []).append(statistics)

    with ExitStack() as hooks, side_pass(model):
        for site in find_sites(model):
            hooks.enter_context(site.register_forward_pre_hook(record, with_kwargs=True))
        call_model(model, inputs)
    return {
        name: dict(zip(STATISTICS, torch.stack(calls).mean(0).tolist(), strict=True))
        for name, calls in measured.items()
    }


def _statistics(dim: int, mask: Tensor | None, x: Tensor, f: Tensor) -> Tensor:
    if mask is not None and dim == -1 and mask.shape == x.shape[:-1]:
        real = mask.to(x.device).bool()
        x, f = x[real], f[real]
    x, f = x.float(), f.float()
    squares = torch.stack([(v * v).sum(dim).flatten() for v in (x, f, *split_branch(x, f, dim))])
    norms = squares.sqrt()
    cos = (x * f).sum(dim).flatten() / (norms[0] * norms[1]).clamp_min(torch.finfo(x.dtype).tiny)
    return torch.cat([cos.mean().unsqueeze(0), norms.mean(1), squares.mean(1)])


def call_model(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


@contextmanager
def side_pass(model: nn.Module) -> Iterator[None]:
    """Eval mode, eager and without gradients, leaving no trace on the model or the generators."""
    modes = {module: module.training for module in model.modules()}
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        # A compiled graph ignores hooks added later. Without dynamo loaded nothing is compiled.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            model.eval()
            yield
        finally:
            for module, training in modes.items():
                module.training = training
