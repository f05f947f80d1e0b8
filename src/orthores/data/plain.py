"""A plain LightningDataModule, as far as a run can learn about it from its loaders."""

import math
from collections.abc import Sized
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from orthores.config.components import to_plain
from orthores.data.base import DataModule, DataSummary, outside_training
from orthores.data.examples import sample_digest
from orthores.data.plan import BatchLimits, BatchPlan
from orthores.errors import InputError
from orthores.seeds import fixed_randomness

WHAT_IT_GIVES_UP = (
    "is a plain LightningDataModule, so its loaders decide the batches: a continued run does not "
    "repeat an unbroken one, the global batch grows with the devices and the accumulation, and on "
    "several ranks some validation examples may count twice. Subclass orthores.data.DataModule to "
    "keep these"
)


class PlainData(DataModule):
    """Answers a run's questions. The Trainer is given the wrapped module itself."""

    def __init__(self, module: LightningDataModule) -> None:
        super().__init__()
        self.module = module

    @property
    def for_trainer(self) -> LightningDataModule:
        return self.module

    def prepare_data(self) -> None:
        self.module.prepare_data()

    def setup(self, stage: str) -> None:
        self.module.setup(stage)

    def facts(self) -> dict[str, Any]:
        if facts := getattr(self.module, "facts", None):
            return facts()
        classes = getattr(self.module, "num_classes", None)
        return {} if classes is None else {"num_classes": classes}

    def data_summary(self, stage: str) -> DataSummary:
        names = {"fit": ["train", "val"], "test": ["test"]}.get(stage, ["val"])
        datasets = {name: self.whole_loader(name).dataset for name in names}
        indexed = {
            name: dataset
            for name, dataset in datasets.items()
            if isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        }
        facts = to_plain(self.facts())
        fingerprint, is_readable = sample_digest(facts, indexed)
        return DataSummary(
            facts=facts,
            sizes={name: len(dataset) for name, dataset in indexed.items()},
            example_batch=self.fixed_batch(2, names[-1]),
            settings={"fingerprint": fingerprint},
            # A stream's first examples may differ in every launch.
            is_known_by_content=is_readable and len(indexed) == len(datasets),
        )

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
        self.plan = BatchPlan(global_batch, limits.world_size, device_batch, passes, steps)
        return self.plan

    def whole_loader(self, split: str) -> DataLoader[Any]:
        where = f"{type(self.module).__name__}.{split}_dataloader"
        try:
            loader = getattr(self.module, f"{split}_dataloader")()
        except MisconfigurationException as error:
            raise InputError(f"data.name: {where} is needed, and is not defined") from error
        if not isinstance(loader, DataLoader):
            raise InputError(f"data.name: {where} must return one DataLoader")
        return loader
