"""A model to an export folder."""

import dataclasses
import json
import math
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from orthores.compat import uncompiled
from orthores.errors import InputError
from orthores.exchange.architectures import candidates
from orthores.exchange.export_folder import StoredModel, check_destination, write_export
from orthores.exchange.loading import restore
from orthores.exchange.onnx_file import check_onnx_is_possible, write_onnx
from orthores.exchange.sameness import users_source
from orthores.models.witness import input_outline, record_witness
from orthores.residual.probe import StreamRecorder, call_model, side_pass
from orthores.residual.site import find_sites
from orthores.residual.spec import reloadable_spec, to_spec
from orthores.retrofitting.values import (
    map_tensors,
    outline,
    outputs_agree,
    stand_in,
)


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    onnx: bool = False,
    overwrite: bool = False,
    example_input: Any = None,
) -> None:
    """Write the weights as safetensors, and what `load` needs besides as JSON.

    The model is rebuilt from that description and compared with the original. If they differ,
    this warns, and `load` will ask for a fresh model to fill.

    Args:
        model: Any module with residual sites. Its `class_names`, `preprocessing` and `data_memory`
            are kept.
        folder: Created if need be. Other files in it are left alone.
        onnx: Also write `model.onnx`, with a dynamic batch size.
        overwrite: Replace an export in `folder`.
        example_input: As for `retrofit`, for a model that neither it nor `create_model` returned.
    """
    folder, model = Path(folder).expanduser(), _unwrapped(model)
    stored = _describe(model, example_input)
    if example_input is None and stored.example_input is not None:
        example_input = stand_in(stored.example_input, next(model.parameters()))
    if onnx:
        check_onnx_is_possible(model, example_input)
    try:
        check_destination(folder, onnx=onnx, overwrite=overwrite)
        with torch.random.fork_rng(devices=[]):
            stored = _with_architecture(stored, model, example_input)
            write_export(
                folder, stored, partial(write_onnx, model, example_input) if onnx else None
            )
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder}: cannot write the export: {error}") from error


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch.compile's and DDP's wrappers, which rename its weights."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(model.module)
    inner = uncompiled(model)
    return model if inner is None else _unwrapped(inner)


def _describe(model: nn.Module, example: Any) -> StoredModel:
    sites = find_sites(model)
    policy, progress = reloadable_spec(sites[0].policy), sites[0].progress
    if any(to_spec(site.policy) != policy or site.progress != progress for site in sites):
        raise InputError(
            "the sites differ in policy or progress, but an export holds one of each; give the "
            "whole model one policy, such as PerLayer"
        )
    outlined = input_outline(model) if example is None else outline(example)
    dtypes = {buffer.dtype for buffer in model.buffers() if buffer.is_floating_point()}
    return StoredModel(
        weights=dict(model.state_dict()),
        architecture=None,
        policy=policy,
        class_names=_class_names(model),
        preprocessing=_plain_attribute(model, "preprocessing", dict),
        data_memory=_plain_attribute(model, "data_memory", dict),
        progress=None if progress is None else dataclasses.asdict(progress),
        example_input=outlined,
        witness=record_witness(model, outlined),
        own_code=users_source(model).digests,
        sites=[site.info.name for site in sites],
        buffer_dtype=str(dtypes.pop()).removeprefix("torch.") if len(dtypes) == 1 else None,
    )


def _class_names(model: Any) -> list[str] | None:
    names = _plain_attribute(model, "class_names", list)
    head = model.get_classifier() if hasattr(model, "get_classifier") else None
    count = getattr(head, "out_features", None)
    if names and count and len(names) != count:
        raise InputError(f"model.class_names has {len(names)} names, but the model {count} classes")
    return names


def _plain_attribute(model: nn.Module, name: str, expected: type) -> Any:
    try:
        value = json.loads(json.dumps(getattr(model, name, None), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"model.{name} cannot be written as JSON: {error}") from error
    if value is not None and not isinstance(value, expected):
        raise InputError(f"model.{name} must be a {expected.__name__}, not {value!r}")
    return value


def _with_architecture(stored: StoredModel, model: nn.Module, example: Any) -> StoredModel:
    cause = "it is not one of the timm or transformers classes that orthores can build"
    architectures = [] if example is None else candidates(model, example)
    for architecture in architectures:
        described = dataclasses.replace(stored, architecture=architecture)
        try:
            rebuilt = restore(described, keep_dtypes=True).to(next(model.parameters()).device)
        except InputError as error:
            cause = str(error)
            continue
        if _same_function(model, rebuilt, example):
            return described
        cause = "the rebuilt model gives another output"
    warnings.warn(
        f"this {type(model).__name__} cannot be rebuilt from a description ({cause}); load the "
        "export with orthores.load(path, model=a_fresh_model)",
        stacklevel=3,
    )
    return stored


def _same_function(model: nn.Module, rebuilt: nn.Module, example: Any) -> bool:
    outputs, branches = [], []
    for net in model, rebuilt:
        with side_pass(net):
            outputs.append(call_model(net, map_tensors(torch.clone, example)))
        # Under a small LayerScale, a wrong branch barely shows in the output.
        branches.append(
            [site["f_norm"] for site in StreamRecorder().measure(net, example).values()]
        )
    return outputs_agree(*outputs) and all(map(partial(math.isclose, rel_tol=1e-4), *branches))
