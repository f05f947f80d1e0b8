"""What a run can learn of a plain LightningDataModule, which tells only through its loaders."""

import math
from collections.abc import Iterator, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning_utilities import apply_to_collection, is_overridden
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from orthores.data.base import DataModule, outside_training, splits_of
from orthores.data.batch_loader import unchanged
from orthores.data.examples import ExampleBatches
from orthores.data.plan import BatchLimits, BatchPlan
from orthores.data.summary import DataSummary, summary_of
from orthores.errors import InputError
from orthores.formats.split_names import SPLITS
from orthores.seeds import fixed_randomness

_WHAT_IT_GIVES_UP = (
    "is a plain LightningDataModule, so its loaders decide the batches: a continued run does not "
    "repeat an unbroken one, and the global batch grows with the devices and the accumulation. "
    "Subclass orthores.data.DataModule to avoid both."
)


class SharedBatches(DistributedSampler[Any]):
    """One rank's share of the batches that a single process would score.

    Lightning leaves a DistributedSampler as it is. Its own repeats examples to even the ranks.
    """

    def __init__(self, batches: list[list[int]], world_size: int, rank: int) -> None:
        super().__init__(batches, world_size, rank, shuffle=False)  # type: ignore[arg-type]
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return (np.array(self._batches[index]) for index in super().__iter__())

    def is_filler(self, batch_index: int) -> bool:
        return batch_index * self.num_replicas + self.rank >= len(self._batches)


class PlainData(DataModule):
    """Answers a run's questions for `module`, which is what the Trainer gets."""

    follows_plan = False

    def __init__(self, module: LightningDataModule) -> None:
        super().__init__()
        self.module = module
        self._loaders = {name: getattr(module, f"{name}_dataloader") for name in SPLITS}

    def share_scoring(self) -> None:
        """The Trainer asks the module itself, so our loaders take the place of its own."""
        for split in "val", "test":
            if is_overridden(f"{split}_dataloader", self.module, LightningDataModule):
                setattr(self.module, f"{split}_dataloader", partial(self._scored_loader, split))

    def _scored_loader(self, split: str) -> DataLoader[Any]:
        loader, trainer = self.whole_loader(split), self.module.trainer
        if trainer is None or trainer.world_size == 1:
            return loader
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            raise InputError(
                f"data.name: on several ranks, {type(self.module).__name__}.{split}_dataloader "
                "needs a map-style Dataset and a batch size, so that each example counts once"
            )
        batches = loader.batch_sampler
        if isinstance(loader.sampler, DistributedSampler):
            rows = range(len(loader.dataset))  # type: ignore[arg-type]
            batches = BatchSampler(rows, loader.batch_size or 1, loader.drop_last)
        with fixed_randomness("batches"):  # every rank must draw the same
            sampler = SharedBatches(list(batches), trainer.world_size, trainer.global_rank)
        return DataLoader(
            ExampleBatches(loader.dataset, loader.collate_fn, 0),
            batch_size=None,
            sampler=sampler,
            collate_fn=unchanged,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            pin_memory=loader.pin_memory,
        )

    def for_trainer(self) -> LightningDataModule:
        return self.module

    def data_summary(self, stage: str) -> DataSummary:
        datasets = {name: self.whole_loader(name).dataset for name in splits_of(stage)}
        indexed = {
            name: dataset
            for name, dataset in datasets.items()
            if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        }
        summary = summary_of(self.facts(), indexed, self.fixed_batch(2, [*datasets][-1]))
        return replace(
            summary,
            # A stream's first examples may differ in every launch.
            is_known_by_content=summary.is_known_by_content and len(indexed) == len(datasets),
            notes=(f"{type(self.module).__name__} {_WHAT_IT_GIVES_UP}",) if stage == "fit" else (),
        )

    def facts(self) -> dict[str, Any]:
        if facts := getattr(self.module, "facts", None):
            return facts()
        classes = getattr(self.module, "num_classes", None)
        return {} if classes is None else {"num_classes": classes}

    def fixed_batch(self, count: int, split: str = "val") -> Any:
        """From the split's first batch."""
        with fixed_randomness("fixed batch"), outside_training(self.module):
            batch = self.module.on_before_batch_transfer(next(iter(self.whole_loader(split))), 0)
            batch = self.module.on_after_batch_transfer(batch, 0)
        return apply_to_collection(batch, Tensor, lambda rows: rows[:count] if rows.ndim else rows)

    def plan_within(self, limits: BatchLimits, train_size: int) -> BatchPlan:
        loader, passes = self.whole_loader("train"), limits.accumulation or 1
        device_batch = loader.batch_size or extract_batch_size(next(iter(loader)))
        try:
            # Lightning shares a map-style set between the ranks. A stream must share itself.
            share = len(loader) / (limits.world_size if train_size else 1)
            batches = math.floor(share) if loader.drop_last else math.ceil(share)
            steps = limits.steps_within(max(1, batches // passes))
        except TypeError:
            if not isinstance(limits.steps, int):
                raise InputError(
                    "trainer.limit_train_batches: the training loader has no length, so give the "
                    "number of steps in an epoch here"
                ) from None
            steps = limits.steps
        global_batch = device_batch * passes * limits.world_size
        sharing = limits.world_size, device_batch, passes
        return BatchPlan(global_batch, *sharing, steps, limits.repeats_first_epoch)

    def whole_loader(self, split: str) -> DataLoader[Any]:
        where = f"{type(self.module).__name__}.{split}_dataloader"
        try:
            loader = self._loaders[split]()
        except MisconfigurationException as error:
            raise InputError(f"data.name: {where} is needed, and is not defined") from error
        if not isinstance(loader, DataLoader):
            raise InputError(f"data.name: {where} must return one DataLoader")
        return loader
