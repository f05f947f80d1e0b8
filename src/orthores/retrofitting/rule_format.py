"""The file that holds a rule on its own, beside weights that another library stores."""

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from orthores.errors import InputError
from orthores.residual.policy import Progress
from orthores.residual.rules.basic import global_updates
from orthores.residual.site import ResidualSite, find_sites
from orthores.residual.spec import reloadable_spec
from orthores.retrofitting.values import EXAMPLE_ATTRIBUTE
from orthores.storage.files import atomic_file, check_format_version
from orthores.storage.upgrades import with_todays_options

RULE_FILE = "orthores_rule.safetensors"
_RULE_VERSION = 2


def save_rule(model: nn.Module, folder: str | os.PathLike[str]) -> None:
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
        "batch_dims": [update.batch_dim for update in global_updates(model)],
    }
    tensors = {name: tensor.cpu().clone() for name, tensor in rule_tensors(sites).items()}
    path = Path(folder).expanduser() / RULE_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as file:
        file.write(save(tensors, metadata={"orthores": json.dumps(description)}))


def rule_tensors(sites: Iterable[ResidualSite]) -> dict[str, Tensor]:
    """By the sites' names, which no wrapper changes."""
    return {
        f"{site.info.name}/{name}": tensor
        for site in sites
        for name, tensor in site.update.state_dict().items()
    }


def read_rule(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        raise InputError(f"{path}: no such file; save_rule and save_pretrained write it")
    try:
        with safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["orthores"])
            tensors = {name: file.get_tensor(name) for name in list(file.keys())}
        check_format_version(path, stored["format_version"], _RULE_VERSION)
        Progress(**stored["progress"] or {})
        if stored["format_version"] == 1:
            stored = with_todays_options(stored) | {"batch_dims": None}
        keys = "policy", "progress", "sites", "example_input", "batch_dims"
        return {key: stored[key] for key in keys}, tensors
    except (SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path}: is damaged, or holds no rule ({error!r})") from error
