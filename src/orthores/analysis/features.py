"""A classifier's final features, logits and labels for a split, without augmentation."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

from orthores.analysis.subjects import Subject, exact_float32
from orthores.data import ImageDataModule
from orthores.data.base import DataModule, outside_training
from orthores.data.plan import spread_indices
from orthores.errors import InputError
from orthores.models.factory import output_layers
from orthores.residual.probe import call_model, side_pass
from orthores.retrofitting.values import tensors_in
from orthores.runs.hardware import resolve_hardware
from orthores.seeds import fixed_randomness
from orthores.training.task import Task, fixed_inputs

_COMPARED_EXAMPLES = 32


class Unreadable(InputError):
    """A split is missing, or cannot be had without augmentation."""


def read_features(subject: Subject, split: str, *, logits: bool = True) -> dict[str, np.ndarray]:
    """`features`, `labels` and perhaps `logits`, in the split's order."""
    config, task = subject.config, subject.task
    with config.explaining():
        hardware = resolve_hardware(config.trainer)
    if hardware.world_size > 1:
        raise InputError("trainer.devices: features are read on one device")
    loader, count = _plain_loader(subject.data, split)
    arrays: dict[str, np.ndarray] = {}
    done = 0
    bar = tqdm(desc=f"Reading {split}", total=count, delay=2, disable=None)
    with bar, exact_float32(), side_pass(task.to(hardware.device)):
        for batch in _on_device(loader, subject.data, hardware.device):
            found = _read_batch(task, batch)
            for name in found if logits else ("features", "labels"):
                rows = found[name].cpu().numpy()
                if name not in arrays:  # filled in place, since joining parts would need it twice
                    arrays[name] = np.empty((count, *rows.shape[1:]), rows.dtype)
                arrays[name][done : done + len(rows)] = rows
            done += len(found["labels"])
            bar.update(len(found["labels"]))
    return {name: array[:done] for name, array in arrays.items()}


def training_size(subject: Subject) -> int:
    return _plain_loader(subject.data, "train")[1]


def _plain_loader(data: DataModule, split: str) -> tuple[DataLoader[Any], int]:
    """A loader that neither shuffles, drops nor augments, and the number of its examples."""
    if isinstance(data, ImageDataModule):
        if not data.split_sizes[split]:
            raise Unreadable(f"the data has no {split} split")
        return data.whole_loader(split), data.split_sizes[split]
    try:
        if split == "train":
            data.open_splits("fit")
        loader = data.whole_loader(split)
    except InputError as error:
        raise Unreadable(str(error)) from error
    examples: Any = data.batch_reader(split).examples if data.follows_plan else loader.dataset  # type: ignore[attr-defined]
    if isinstance(examples, IterableDataset) or not hasattr(examples, "__len__"):
        raise Unreadable(f"the {split} split is a stream, which may have no end")
    if _is_augmented(examples):
        raise Unreadable(f"the Dataset of the {split} split augments its examples itself")
    if not data.follows_plan and split == "train":
        loader = DataLoader(examples, loader.batch_size or 1, collate_fn=loader.collate_fn)
    return loader, len(examples)


def _is_augmented(examples: Any) -> bool:
    def drawn(seed: int) -> list[Tensor]:
        with fixed_randomness("augmented", seed):
            indices = spread_indices(len(examples), _COMPARED_EXAMPLES).tolist()
            return list(tensors_in([examples[index] for index in indices]))

    return not all(map(torch.equal, drawn(0), drawn(1)))


def _on_device(loader: DataLoader[Any], data: DataModule, device: torch.device) -> Iterator[Any]:
    hooks = data.for_trainer()
    with outside_training(hooks):
        for batch in loader:
            prepared = hooks.on_before_batch_transfer(batch, 0)
            moved = hooks.transfer_batch_to_device(prepared, device, 0)
            yield hooks.on_after_batch_transfer(moved, 0)


def labels_of(batch: Any) -> Tensor:
    labels = batch[1] if isinstance(batch, list | tuple) and len(batch) == 2 else None
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.ndim != 1:
        raise InputError("features needs a classifier, whose batches are inputs and class labels")
    return labels


def _read_batch(task: Task, batch: Any) -> dict[str, Tensor]:
    labels = labels_of(batch)
    entered: list[Tensor] = []

    def keep(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        entered[:] = args[:1]

    # If the network does not name its head, that is the last of these layers to run.
    layers = (one for one in task.net.modules() if isinstance(one, nn.Linear | nn.Conv2d))
    with ExitStack() as hooks:
        for layer in output_layers(task.net)[:1] or layers:
            hooks.enter_context(layer.register_forward_pre_hook(keep))
        output = call_model(task.net, fixed_inputs(task, batch))
    logits = getattr(output, "logits", output)
    if not (isinstance(logits, Tensor) and logits.ndim == 2):
        raise InputError("features needs a network that gives a row of logits for each example")
    if not entered or len(entered[0]) != len(labels):
        raise InputError("give the network a get_classifier() that returns the last layer it calls")
    features = entered[0].flatten(1)
    if not (features.isfinite().all() and logits.isfinite().all()):
        raise InputError("the network's features or logits are not finite")
    return {"features": features.float(), "logits": logits.float(), "labels": labels}
