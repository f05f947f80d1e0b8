"""Opening a checkpoint, an export or a pretrained model with its data, to analyse it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from orthores.config.layers import Assignment, flatten, last_value
from orthores.data.base import DataModule
from orthores.data.summary import DataSummary, TrainedOn
from orthores.errors import InputError
from orthores.exchange import load
from orthores.models.factory import find_architecture
from orthores.models.positions import require_trained_positions
from orthores.residual.site import find_sites
from orthores.runs.config import RunConfig
from orthores.runs.configuring import as_flags, read_config
from orthores.runs.experiment import build_task, configured_network
from orthores.runs.scoring import data_for_scoring, open_checkpoint
from orthores.storage.checkpoint import Checkpoint
from orthores.training.task import Task

_PRETRAINED = ("hf/", "timm/")
_SMALL_BATCH = {"data.batch_size": 8}  # where no run says what fits
_IMAGES_FOR_A_HEAD = 5_000  # which inspect fits to a backbone
_OPTIONS = ("data", "task", "model", "trainer.accelerator", "trainer.devices")


class Subject(NamedTuple):
    name: str
    config: RunConfig
    data: DataModule
    summary: DataSummary
    task: Task
    memory: Mapping[str, Any]  # what the weights know of their data
    checkpoint: Checkpoint | None = None  # if the task does not have its weights yet
    has_head: bool = True  # a pretrained backbone's is random


def open_subject(
    source: str | None, given: list[Assignment], command: str, stage: str = "validate"
) -> Subject:
    """Without a `source`, the assignments name a pretrained model."""
    path, for_probe = Path(source or "").expanduser(), command == "features"
    for flag in given:
        if flag.is_flag and not flag.is_under(*_OPTIONS):
            raise InputError(f"{flag.where} is not an option of {command}")
    if source is None or (source.startswith(_PRETRAINED) and not path.exists()):
        given = [*as_flags({"model.arch": source} if source else {}), *given]
        if not str(last_value(given, "model.arch")).startswith(_PRETRAINED):
            runs = "runs, " if command == "inspect" else ""
            raise InputError(f"{command} needs a checkpoint, an export, {runs}hf/NAME or timm/NAME")
        return _pretrained(given, stage, for_probe)
    if path.is_dir():
        return _export(path, given, stage, for_probe)
    opened = open_checkpoint(path, given, command)
    data, summary = opened.open_data(stage, for_probe=for_probe)
    task, checkpoint = opened.build_task(summary), opened.checkpoint
    name = f"{checkpoint.architecture['arch']} at step {checkpoint.step}"
    return Subject(name, opened.config, data, summary, task, checkpoint.memory, checkpoint)


def _export(path: Path, given: list[Assignment], stage: str, for_probe: bool) -> Subject:
    if of_model := [one.where for one in given if one.is_flag and one.is_under("model")]:
        raise InputError(f"{of_model[0]} cannot change an export")
    net: Any = load(path).float()
    stored = {"classes": net.class_names, "preprocessing": net.preprocessing}
    memory = (net.data_memory or {}) | {key: value for key, value in stored.items() if value}
    context = {"data.context": memory["context"]} if "context" in memory else {}
    config = _config_with_data([*flatten(_SMALL_BATCH | context, str(path)), *given])
    trained = TrainedOn(memory, getattr(net, "architecture", {}), {}, for_probe=for_probe)
    data, summary = data_for_scoring(config, trained, stage)
    require_trained_positions(net, memory, summary.facts.get("context"), "data.context")
    with config.explaining():
        task = build_task(config, summary, net, find_sites(net)[0].policy)
    if others := task.state_dict().keys() - net.state_dict(prefix="net.").keys():
        raise InputError(f"{path}: an export lacks the task's {min(others)}; give its checkpoint")
    return Subject(path.resolve().name, config, data, summary, task, memory)


def _pretrained(given: list[Assignment], stage: str, for_probe: bool) -> Subject:
    """The model is as it was trained: under the linear rule, and with its own head."""
    defaults = _SMALL_BATCH | {"model.pretrained": True, "model.policy": "Linear"}
    assignments = [*flatten(defaults, "the default"), *given]
    if str(last_value(assignments, "model.pretrained")).lower() != "true":
        raise InputError("model.pretrained must be true, or the head's weights would be random")
    config = _config_with_data(assignments)
    arch = config.model.name
    architecture = find_architecture(arch, facts=getattr(config.data.constructor, "fact_names", ()))
    memory, sizes, has_head = dict(architecture.data_memory), {}, True
    if architecture.published_memory:
        memory = architecture.published_memory(arch)
        if size := config.data.options.get("image_size"):
            memory["preprocessing"]["image_size"] = size
        has_head = bool(memory["classes"])
        sizes = {"num_classes": len(memory["classes"])} if has_head else {}
    if not (has_head or for_probe or config.data.options.get("subset", True)):
        config = config.with_data({"subset": _IMAGES_FOR_A_HEAD})
    trained = TrainedOn(memory, sizes, {}, for_probe=for_probe or not has_head)
    data, summary = data_for_scoring(config, trained, stage)
    with config.explaining():
        net = configured_network(config, summary.facts | sizes, weights=True)
        data.recall(getattr(net, "data_memory", {}))
        task = build_task(config, summary, net, config.policy)
    return Subject(arch, config, data, summary, task, memory, has_head=has_head)


def _config_with_data(assignments: list[Assignment]) -> RunConfig:
    if not last_value(assignments, "data.name"):
        raise InputError("an export or a pretrained model names no data set; give --data.name")
    return read_config(assignments)


@contextmanager
def exact_float32() -> Iterator[None]:
    """By default cuDNN convolves float32 in TF32, which has no more digits than float16."""
    cudnn = torch.backends.cudnn
    convolutions, products = cudnn.allow_tf32, torch.get_float32_matmul_precision()
    cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        cudnn.allow_tf32 = convolutions
        torch.set_float32_matmul_precision(products)
