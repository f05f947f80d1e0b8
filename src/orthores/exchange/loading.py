"""A model from an export, a checkpoint of ours or a checkpoint of the paper's authors."""

import argparse
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from orthores.errors import InputError
from orthores.exchange.architectures import build
from orthores.exchange.authors_files import is_authors_checkpoint, read_authors_checkpoint
from orthores.exchange.export_folder import DESCRIPTION, WEIGHTS, StoredModel, read_export
from orthores.exchange.sameness import require_function_of_checkpoint, require_function_of_export
from orthores.models.factory import needs_download
from orthores.models.hugging_face import untie_as_stored
from orthores.models.weights import check_fit
from orthores.residual.installing import apply_policy
from orthores.residual.policy import Policy
from orthores.residual.rules.basic import Linear
from orthores.residual.site import ResidualSite, advance, find_sites, has_sites
from orthores.residual.spec import from_spec, is_same_policy
from orthores.retrofitting.installing import install_policy
from orthores.retrofitting.values import EXAMPLE_ATTRIBUTE, stand_in
from orthores.storage.checkpoint import Checkpoint, read_tensors


def load(
    path: str | os.PathLike[str],
    *,
    policy: Policy | None = None,
    model: nn.Module | None = None,
    example_input: Any = None,
) -> nn.Module:
    """The stored model under its stored policy, in eval mode. Nothing is downloaded or unpickled.

    It is refused if the code has changed so that the model would compute another function.

    The result has `class_names`, `preprocessing` and `data_memory` (whatever else the data asked
    to be remembered, such as a vocabulary). Each is None if the file lacks it.

    Args:
        path: An export folder, an orthores checkpoint or a checkpoint of the paper's authors.
        policy: Another rule to run the weights under. Its parameters start afresh.
        model: A model of the stored shape to load into, for an export that cannot be rebuilt from
            its description. It keeps its device and dtype. Otherwise the result is on the CPU.
        example_input: As for `retrofit`, if the export could not describe its own.
    """
    if policy is not None and not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy object such as Orthogonal(), not {policy!r}")
    path = Path(path).expanduser()
    if path.name in (DESCRIPTION, WEIGHTS) and path.is_file():
        path = path.parent
    try:
        # Building a model draws initial weights, which must not shift the caller's random numbers.
        with torch.random.fork_rng(devices=[]):
            load_from = _load_export if path.is_dir() else _load_checkpoint
            return load_from(path, policy, model, example_input)
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror or error}") from error
    except InputError as error:
        if str(error).startswith(str(path)):
            raise
        raise InputError(f"{path}: {error}") from error


def _load_export(path: Path, policy: Policy | None, model: nn.Module | None, example: Any) -> Any:
    stored = read_export(path)
    net = restore(stored, policy, model, example, keep_dtypes=True)
    if not _replaces_rule(policy, stored):
        require_function_of_export(net, path, stored.witness, stored.own_code)
    return net


def _load_checkpoint(
    path: Path, policy: Policy | None, model: nn.Module | None, example: Any
) -> nn.Module:
    with torch.serialization.safe_globals([argparse.Namespace]):  # a plain bag of attributes
        content = read_tensors(path)
    if is_authors_checkpoint(content):
        stored = read_authors_checkpoint(content, policy)
        return restore(stored, policy, model, example, keep_dtypes=False)
    checkpoint = Checkpoint.of(path, content).with_shards("weights")
    stored = StoredModel(
        weights=checkpoint.weights,
        architecture=checkpoint.architecture or None,
        policy=checkpoint.policy,
        class_names=checkpoint.entry["classes"],
        preprocessing=checkpoint.entry["preprocessing"],
        progress=checkpoint.progress,
        example_input=checkpoint.entry["example_input"],
        data_memory=checkpoint.entry["data"] or None,
    )
    net = restore(stored, policy, model, example, keep_dtypes=False)
    if not _replaces_rule(policy, stored):
        require_function_of_checkpoint(net, checkpoint)
    return net


def _replaces_rule(policy: Policy | None, stored: StoredModel) -> bool:
    return policy is not None and not is_same_policy(policy, stored.policy)


def stored_network(
    architecture: dict[str, Any] | None, weights: dict[str, Tensor], policy: Policy
) -> nn.Module:
    """The network that these weights belong to, still without them."""
    if not architecture:
        raise InputError(
            "its model cannot be rebuilt from a description; build the stock model and call "
            "orthores.load(path, model=that_model)"
        )
    if needs_download(architecture):
        raise InputError("architecture: lacks the model's config, which is never downloaded")
    net = build(architecture, policy)
    untie_as_stored(net, weights)
    return net


def restore(
    stored: StoredModel,
    policy: Policy | None = None,
    model: nn.Module | None = None,
    example: Any = None,
    *,
    keep_dtypes: bool,
) -> nn.Module:
    replaced = _replaces_rule(policy, stored)
    policy = policy or from_spec(stored.policy)
    progress = _checked_progress(stored.progress)
    keep_dtypes &= model is None
    if model is None:
        model = stored_network(stored.architecture, stored.weights, Linear())
    # Before the model is changed, as it may be the caller's.
    backbone = _backbone(model, stored.weights)
    check_fit(model, _backbone(model, model.state_dict()), backbone)

    if has_sites(model):
        apply_policy(model, policy)
    else:
        install_policy(model, policy, _example(stored, model) if example is None else example)
    sites = [site.info.name for site in find_sites(model)]
    if stored.sites is not None and sorted(stored.sites) != sorted(sites):
        raise InputError(f"was saved with the sites {stored.sites}, but this model has {sites}")
    if replaced and len(backbone) < len(stored.weights):
        warnings.warn("the learned parameters of the stored policy are left out", stacklevel=3)
    weights = model.state_dict() | backbone if replaced else stored.weights
    check_fit(model, model.state_dict(), weights)

    if keep_dtypes:
        _adopt_dtypes(model, weights, stored.buffer_dtype)
    model.load_state_dict(weights)
    if progress is not None:
        advance(model, **progress)
    for name in "class_names", "preprocessing", "data_memory":
        setattr(model, name, getattr(stored, name))
    if stored.example_input is not None:  # for `save`
        setattr(model, EXAMPLE_ATTRIBUTE, stored.example_input)
    return model.eval()


def _checked_progress(progress: Any) -> dict[str, int] | None:
    keys = "step", "epoch", "seed"
    if progress is None:
        return None
    if not isinstance(progress, dict) or any(type(progress.get(key)) is not int for key in keys):
        raise InputError(f"progress: expected whole numbers for {keys}, not {progress!r}")
    lengths = [key for key in ("total_steps", "steps_per_epoch") if type(progress.get(key)) is int]
    return {key: progress[key] for key in (*keys, *lengths)}


def _example(stored: StoredModel, model: nn.Module) -> Any:
    try:
        return stand_in(stored.example_input or {}, next(model.parameters()))
    except (KeyError, AttributeError, TypeError, RuntimeError) as error:
        raise InputError("does not describe the model's input; pass example_input") from error


def _backbone(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that belong to no rule, of the model's sites or of those `retrofit` will add."""
    sites = tuple(
        f"{n}." for n, module in model.named_modules() if isinstance(module, ResidualSite)
    )
    return {
        name: tensor
        for name, tensor in weights.items()
        if not (name.startswith(sites) or "_residual.update." in name)
    }


def _adopt_dtypes(model: nn.Module, weights: dict[str, Tensor], buffer_dtype: str | None) -> None:
    if buffer_dtype is not None:  # for buffers that are not stored, such as attention masks
        dtype = getattr(torch, buffer_dtype, None)
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise InputError(f"buffer_dtype: {buffer_dtype!r} is not a floating-point dtype")
        model.to(dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = tensor.data.to(weights[name].dtype)
