"""A network's weights: how they start, whether stored ones fit, and the authors' names for them."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from orthores.errors import InputError, require_choice
from orthores.residual.site import policy_parameters

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # added by DDP and torch.compile
_RESNET_BLOCK = re.compile(r"^stage(\d+)\.(\d+)\.(.*)")
_POSITIONS = re.compile(r"(pos_embed|position_embeddings?)(\.weight)?$")
_PATCHES = re.compile(r"patch_embed\w*(\.proj\w*)?\.weight$")
_MAX_PREFIX_TOKENS = 8
_PREFIXES = {
    "patchify.": "patch_embed.",
    "classifier.0.": "norm.",
    "classifier.1.": "head.",
    "pre.": "stem.",
    "linear.0.": "norm.",
    "linear.1.": "head.",
    "linear.": "head.",
}

Init = Literal["default", "xavier", "kaiming", "orthogonal"]

LARGE_IMAGE = 128  # above this side, ImageNet's patch size and stem are the default

_INITIALISERS: dict[str, Callable[[Tensor], Tensor]] = {
    "xavier": nn.init.xavier_uniform_,
    "kaiming": partial(nn.init.kaiming_normal_, nonlinearity="relu"),
    "orthogonal": nn.init.orthogonal_,
}


def initialise(model: nn.Module, init: str) -> None:
    """Replace the default weights. Call it before `apply_policy`, to spare a rule's own layers."""
    require_choice("init", init, ["default", *_INITIALISERS])
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            _INITIALISERS[init](module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)


def check_fit(model: nn.Module, own: dict[str, Tensor], weights: dict[str, Tensor]) -> None:
    """Raise unless `weights` can take the place of the model's `own`."""
    shared = [name for name in own if name in weights]
    first_names = {(own[name].data_ptr(), own[name].shape): name for name in reversed(shared)}
    twins = {name: first_names[own[name].data_ptr(), own[name].shape] for name in shared}
    faults = {
        "missing": own.keys() - weights.keys(),
        "unexpected": weights.keys() - own.keys(),
        "of another shape": [name for name in shared if own[name].shape != weights[name].shape],
        "tied in the model only": [
            name
            for name, twin in twins.items()
            if weights[name] is not weights[twin] and not torch.equal(weights[name], weights[twin])
        ],
    }
    listed = [f"{len(n)} {fault} ({', '.join(sorted(n)[:3])})" for fault, n in faults.items() if n]
    if listed:
        raise InputError(f"the weights do not fit this {type(model).__name__}: {'; '.join(listed)}")


def resampled(name: str, stored: Tensor, shape: torch.Size) -> Tensor:
    """An image model's weight for another grid of patches, as timm makes it. Others stay."""
    from timm.layers import resample_abs_pos_embed, resample_patch_embed

    if _PATCHES.search(name) and stored.ndim == 4 and stored.shape[:2] == shape[:2]:
        return resample_patch_embed(stored, list(shape[2:]), "bicubic", antialias=True)
    is_table = stored.shape[:-2] in ((), (1,)) and stored.shape[-1:] == shape[-1:]
    if not (_POSITIONS.search(name) and is_table):
        return stored
    for tokens in range(_MAX_PREFIX_TOKENS + 1):  # class tokens come before the square grid
        old, new = (max(count - tokens, 0) ** 0.5 for count in (stored.shape[-2], shape[-2]))
        if old and new and old.is_integer() and new.is_integer():
            table = stored.reshape(1, *stored.shape[-2:])
            grids = [int(new)] * 2, [int(old)] * 2
            return resample_abs_pos_embed(table, *grids, tokens).reshape(shape)
    return stored


def load_authors_weights(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Load one of the authors' state dicts into the ViT or ResNetV2 of the same shape.

    The model keeps its policy. If any tensor is missing, left over or of another shape, this
    raises and loads nothing.
    """
    weights = _renamed(state_dict)
    own = model.state_dict()
    optional = {name for name in own if name.endswith("num_batches_tracked")}
    optional |= policy_parameters(model).keys()
    check_fit(model, own, {name: own[name] for name in optional} | weights)
    model.load_state_dict(own | weights)


def _renamed(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    weights = {
        _WRAPPERS.sub("", name): tensor
        for name, tensor in state_dict.items()
        if not name.endswith("residual_eps")  # eps belongs to the policy here
    }
    matches = filter(None, map(_RESNET_BLOCK.match, weights))
    blocks = sorted({(int(match[1]), int(match[2])) for match in matches})

    def rename(name: str) -> str:
        if match := _RESNET_BLOCK.match(name):
            index = blocks.index((int(match[1]), int(match[2])))
            return f"blocks.{index}.{match[3].replace('residual.', 'branch.')}"
        for theirs, ours in _PREFIXES.items():
            if name.startswith(theirs):
                return ours + name.removeprefix(theirs)
        return name

    return {rename(name): tensor for name, tensor in weights.items()}
