"""Giving a model the rule that was stored beside its weights."""

import os
from collections.abc import Mapping
from itertools import repeat
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from orthores.errors import InputError
from orthores.residual.installing import apply_policy
from orthores.residual.rules.basic import global_updates
from orthores.residual.site import advance, find_sites, has_sites
from orthores.residual.spec import from_spec, is_same_policy
from orthores.retrofitting.installing import install_policy
from orthores.retrofitting.rule_format import RULE_FILE, read_rule, rule_tensors
from orthores.retrofitting.values import stand_in

_Model = TypeVar("_Model", bound=nn.Module)


def load_rule(
    model: _Model,
    folder: str | os.PathLike[str],
    example_input: Any = None,
    *,
    replace: bool = True,
) -> _Model:
    """Give a model the rule that `save_rule` or `save_pretrained` stored, in place, and return it.

    Args:
        model: With or without sites, and with or without an adapter.
        folder: The folder of a saved model, an adapter or a Trainer's checkpoint.
        example_input: As for `retrofit`, if the stored shapes do not make a valid input.
        replace: False makes it an error if the model has another rule.
    """
    path = Path(folder).expanduser() / RULE_FILE
    description, tensors = read_rule(path)
    policy = from_spec(description["policy"], f"{path}: policy")
    if not has_sites(model):
        if example_input is None and description["example_input"] is None:
            raise InputError(f"{path}: does not describe the model's input; pass example_input")
        if example_input is None:
            example_input = stand_in(description["example_input"], next(model.parameters()))
        install_policy(model, policy, example_input)
    sites = find_sites(model)
    names = [site.info.name for site in sites]
    if sorted(names) != sorted(description["sites"]):
        raise InputError(f"{path}: has the sites {description['sites']}, but the model {names}")
    # An optimizer may hold the parameters already, so an equal rule is not built again.
    if not all(is_same_policy(site.policy, description["policy"]) for site in sites):
        if not replace:
            raise InputError(f"{path}: was trained under {policy}, not {sites[0].policy}")
        apply_policy(model, policy)
    own = rule_tensors(sites)
    if _shapes(own) != _shapes(tensors):
        raise InputError(f"{path}: its parameters do not fit {policy} in this model")
    for name, tensor in own.items():
        tensor.copy_(tensors[name])
    batch_dims = description["batch_dims"] or repeat(0)  # as the first format had them
    for update, dim in zip(global_updates(model), batch_dims, strict=False):
        update.batch_dim = dim
    if description["progress"] is not None:
        advance(model, **description["progress"])
    return model


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
