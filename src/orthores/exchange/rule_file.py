"""A rule on its own, beside weights that another library stores."""

import dataclasses
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from orthores.errors import InputError
from orthores.residual.installing import apply_policy
from orthores.residual.policy import Progress
from orthores.residual.site import ResidualSite, advance, find_sites, has_sites
from orthores.residual.spec import from_spec, is_same_policy, reloadable_spec
from orthores.retrofitting.installing import retrofit
from orthores.retrofitting.pretrained import OtherFunctionWarning
from orthores.retrofitting.values import EXAMPLE_ATTRIBUTE, stand_in
from orthores.storage.files import atomic_file, check_format_version

RULE_FILE = "orthores_rule.safetensors"
_RULE_VERSION = 1
_Model = TypeVar("_Model", bound=nn.Module)
_Folder = str | os.PathLike[str]


def save_rule(model: nn.Module, folder: _Folder) -> None:
    """Write the rule, its step and its parameters as one file, beside a model or an adapter."""
    sites = find_sites(model)
    if any(site.policy != sites[0].policy for site in sites):
        raise InputError("the sites differ in policy; give the whole model one, such as PerLayer")
    examples = (vars(module).get(EXAMPLE_ATTRIBUTE) for module in model.modules())
    description = {
        "format_version": _RULE_VERSION,
        "policy": reloadable_spec(sites[0].policy),
        "progress": sites[0].progress and dataclasses.asdict(sites[0].progress),
        "sites": [site.info.name for site in sites],
        "example_input": next(filter(None, examples), None),
    }
    tensors = {name: tensor.cpu().clone() for name, tensor in _rule_tensors(sites).items()}
    path = Path(folder).expanduser() / RULE_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        file.write(save(tensors, metadata={"orthores": json.dumps(description)}))


def load_rule(
    model: _Model, folder: _Folder, example_input: Any = None, *, replace: bool = True
) -> _Model:
    """Give a model the rule that `save_rule` or `RuleCallback` stored, in place, and return it.

    Args:
        model: With or without sites, and with or without an adapter.
        folder: The folder of a saved model, an adapter or a Trainer's checkpoint.
        example_input: As for `retrofit`, if the stored shapes do not make a valid input.
        replace: False makes it an error if the model has another rule.
    """
    path = Path(folder).expanduser() / RULE_FILE
    description, tensors = _read_rule(path)
    policy = from_spec(description["policy"], f"{path}: policy")
    if not has_sites(model):
        if example_input is None and description["example_input"] is None:
            raise InputError(f"{path}: does not describe the model's input; pass example_input")
        if example_input is None:
            example_input = stand_in(description["example_input"], next(model.parameters()))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", OtherFunctionWarning)  # they were trained under it
            retrofit(model, policy, example_input)
    sites = find_sites(model)
    names = [site.info.name for site in sites]
    if names != description["sites"]:
        raise InputError(f"{path}: has the sites {description['sites']}, but the model {names}")
    # An optimizer may hold the parameters already, so an equal rule is not built again.
    if not all(is_same_policy(site.policy, description["policy"]) for site in sites):
        if not replace:
            raise InputError(f"{path}: was trained under {policy}, not {sites[0].policy}")
        apply_policy(model, policy)
    own = _rule_tensors(sites)
    if _shapes(own) != _shapes(tensors):
        raise InputError(f"{path}: its parameters do not fit {policy} in this model")
    for name, tensor in own.items():
        tensor.copy_(tensors[name])
    if description["progress"] is not None:
        advance(model, **description["progress"])
    return model


def _rule_tensors(sites: Iterable[ResidualSite]) -> dict[str, Tensor]:
    """By the sites' names, which no wrapper changes."""
    return {
        f"{site.info.name}/{name}": tensor
        for site in sites
        for name, tensor in site.update.state_dict().items()
    }


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _read_rule(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise InputError(f"{path}: no such file; save_rule and RuleCallback write it")
    try:
        with safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["orthores"])
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
        check_format_version(path, stored["format_version"], _RULE_VERSION)
        Progress(**stored["progress"] or {})
        keys = "policy", "progress", "sites", "example_input"
        return {key: stored[key] for key in keys}, tensors
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path}: is damaged, or holds no rule ({error!r})") from error
