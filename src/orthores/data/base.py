"""The DataModule that every data set builds on: it owns the batch plan, samplers and workers."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from lightning.pytorch import LightningDataModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from orthores.compat import replaces_samplers
from orthores.config.components import to_plain
from orthores.data.batch_loader import BatchLoader, spare_cores
from orthores.data.examples import ExampleBatches, sample_digest, spread_indices
from orthores.data.options import BatchOptions
from orthores.data.plan import BatchLimits, BatchPlan, make_plan
from orthores.data.samplers import EvalSampler, TrainSampler, stored_order
from orthores.errors import InputError
from orthores.seeds import fixed_randomness


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    """What a run must know of its data before it starts.

    Attributes:
        facts: As `DataModule.facts` gives them.
        sizes: The number of examples in each split.
        example_batch: A small batch, as the task gets it.
        settings: What identifies the data besides its options, such as its `fingerprint`.
        is_complete: Whether this is the whole of a published set.
        is_known_by_content: Without this, the run is told from others by its `data.root`.
    """

    facts: dict[str, Any]
    sizes: dict[str, int]
    example_batch: Any
    settings: dict[str, Any] = field(default_factory=dict)
    is_complete: bool = False
    is_known_by_content: bool = True


@dataclass(frozen=True)
class TrainedOn:
    """What a checkpoint says of its data: the `memory`, the network's arguments, the options."""

    memory: Mapping[str, Any]
    architecture: Mapping[str, Any]
    options: Mapping[str, Any]


@dataclass(frozen=True)
class DataCheck:
    """The report, and whether the set is fit to train on."""

    text: str
    ok: bool


class DataModule(LightningDataModule):
    """Batches that depend only on the seed and the optimizer step, from any map-style Dataset.

    A subclass implements `dataset`, and passes `**options` on to this constructor.
    """

    default_task: ClassVar[str | None] = None  # a task's name or import path
    fact_names: ClassVar[tuple[str, ...]] = ()  # lets `--help` leave out what `facts` will give
    default_root: ClassVar[str | None] = None
    is_published: ClassVar[bool] = False  # `describe` then uses `expected_summary`
    unit = "examples"  # what the speed counts
    units_per_example = 1
    epoch_order = staticmethod(stored_order)  # `computed_order` for a set too large to list

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = BatchOptions(**options)
        self.plan: BatchPlan | None = None
        self._datasets: dict[str, Any] = {}

    # What a data set says about itself.

    def dataset(self, split: str) -> Dataset[Any]:
        """The examples of `train`, `val` or `test`. It is called once for each."""
        raise NotImplementedError(f"{type(self).__name__} must implement dataset(split)")

    def facts(self) -> dict[str, Any]:
        """Plain values for each constructor that names one, such as `num_classes`."""
        return {}

    @staticmethod
    def collate(examples: list[Any]) -> Any:
        return default_collate(examples)

    def memory(self) -> dict[str, Any]:
        """Plain data that a checkpoint must keep, such as a vocabulary."""
        return {}

    def recall(self, memory: Mapping[str, Any]) -> None:
        """Prepare examples as they were for the weights that came with this `memory`."""

    def check_memory(self, memory: Mapping[str, Any]) -> None:
        """Raise an InputError if weights with this `memory` would misread the examples."""

    def has_same_targets(self, memory: Mapping[str, Any]) -> bool:
        """Whether a head trained with this `memory` still fits. `init_from` asks."""
        return True

    # What a run asks of it.

    def open_splits(self, stage: str = "fit") -> DataSummary:
        with fixed_randomness("data"):  # generated data is then the same in every run
            self.prepare_data()
            self.setup(stage)
            return self.data_summary(stage)

    def open_for_scoring(self, trained: TrainedOn, stage: str) -> DataSummary:
        self.recall(trained.memory)
        summary = self.open_splits(stage)
        self.check_memory(trained.memory)
        for name in sorted(summary.facts.keys() & trained.architecture.keys()):
            if summary.facts[name] != trained.architecture[name]:
                raise InputError(
                    f"the data has {name} {summary.facts[name]}, but the network was built for "
                    f"{trained.architecture[name]}"
                )
        return summary

    def data_summary(self, stage: str) -> DataSummary:
        names = {"fit": ["train", "val"], "test": ["test"]}.get(stage, ["val"])
        splits = {name: self._dataset(name) for name in names}
        facts = to_plain(self.facts())
        fingerprint, is_readable = sample_digest(facts, splits)
        return DataSummary(
            facts=facts,
            sizes={name: len(examples) for name, examples in splits.items()},
            example_batch=self.fixed_batch(2, names[-1]),
            settings={"fingerprint": fingerprint},
            is_known_by_content=is_readable,
        )

    def check_examples(self, out_dir: Path) -> DataCheck:
        """For `check-data`: read every example, and say what a batch looks like."""
        summary = self.open_splits()
        for split in summary.sizes:
            for _ in self.whole_loader(split):
                pass
        shapes = apply_to_collection(
            summary.example_batch, Tensor, lambda t: f"{t.dtype} {list(t.shape)}"
        )
        lines = [f"{split}: {count:,} examples" for split, count in summary.sizes.items()]
        lines += [f"{name}: {value}" for name, value in summary.facts.items()]
        return DataCheck(
            "\n".join([*lines, f"A batch: {shapes}", "Every example can be read."]), True
        )

    def expected_summary(self) -> DataSummary | None:
        """For a check that opens no data. None if only opening it tells."""
        return None

    def fixed_batch(self, count: int, split: str = "val") -> Any:
        """Up to `count` examples from all over a split, as the task gets them, on the CPU."""
        batch = self.batch_reader(split)[spread_indices(self.split_size(split), count)]
        with fixed_randomness("fixed batch"), outside_training(self):
            return self.on_after_batch_transfer(batch, 0)

    def check_own_loaders(self) -> None:
        """A loader of a subclass's own knows nothing of the plan."""
        for name in "train_dataloader", "val_dataloader":
            if getattr(type(self), name) is getattr(DataModule, name):
                continue
            loader = getattr(self, name)()
            if isinstance(loader, BatchLoader):
                continue
            where = f"{type(self).__name__}.{name}"
            if name == "train_dataloader" and len(loader) != len(DataModule.train_dataloader(self)):
                raise InputError(
                    f"data.name: {where} gives other batches than data.batch_size and the devices "
                    "make; remove it, or subclass LightningDataModule to keep your own loaders"
                )
            warnings.warn(
                f"{where} is your own, so resuming and sharing between ranks are up to it",
                stacklevel=2,
            )

    def plan_batches(self, world_size: int, max_steps_per_epoch: int | None = None) -> BatchPlan:
        """Share the global batch between `world_size` devices. The loaders follow this plan."""
        if max_steps_per_epoch is not None and max_steps_per_epoch < 1:
            raise InputError(f"an epoch needs at least 1 step, not {max_steps_per_epoch}")
        limits = BatchLimits(world_size, steps=max_steps_per_epoch)
        return self.plan_within(limits, self.split_size("train"))

    def plan_within(self, limits: BatchLimits, train_size: int) -> BatchPlan:
        self.plan = make_plan(
            train_size=train_size,
            global_batch=self.options.batch_size,
            max_device_batch=self.options.max_device_batch,
            limits=limits,
        )
        return self.plan

    @property
    def for_trainer(self) -> LightningDataModule:
        return self

    # From examples to loaders. A set that reads whole batches at once overrides the first three.

    def split_size(self, split: str) -> int:
        return len(self._dataset(split))

    def batch_reader(self, split: str) -> Dataset[Any]:
        """Maps a `TrainRequest`, or an evaluation batch's indices, to a batch."""
        return ExampleBatches(self._dataset(split), self.collate, self.options.seed)

    def wants_workers(self, split: str) -> bool:
        return False

    def train_dataloader(self) -> DataLoader[Any]:
        trainer, size = self.trainer, self.split_size("train")
        plan = self.plan or self.plan_batches(trainer.world_size if trainer else 1)
        if trainer:
            plan = _as_trainer_runs(
                plan, trainer.accumulate_grad_batches, trainer.limit_train_batches
            )
        rank, _ = self._place()
        sampler = TrainSampler(size, plan, self.options.seed, rank, self._step, self.epoch_order)
        return self._loader("train", sampler)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader("val", self.eval_sampler("val"))

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader("test", self.eval_sampler("test"))

    def whole_loader(self, split: str) -> DataLoader[Any]:
        """All of a split in order, however many ranks there are."""
        return self._loader(split, replace(self.eval_sampler(split), world_size=1, rank=0))

    def eval_sampler(self, split: str) -> EvalSampler:
        rank, world_size = self._place()
        share = -(-self.options.batch_size // world_size)
        largest = min(share, self.options.max_device_batch or share)
        device_batch = self.plan.device_batch if self.plan else largest
        module = getattr(self.trainer, "lightning_module", None)
        even = not getattr(module, "skips_filler", False)
        return EvalSampler(self.split_size(split), device_batch, world_size, rank, even)

    def _dataset(self, split: str) -> Any:
        if split not in self._datasets:
            with fixed_randomness("dataset", split):
                examples: Any = self.dataset(split)
            where = f"{type(self).__name__}.dataset({split!r})"
            if isinstance(examples, IterableDataset) or not hasattr(examples, "__len__"):
                raise InputError(
                    f"{where} must return a Dataset with a length, not {type(examples).__name__}; "
                    "for a stream of examples, write a plain LightningDataModule"
                )
            if len(examples) == 0:
                raise InputError(f"{where} holds no examples")
            self._datasets[split] = examples
        return self._datasets[split]

    def _step(self) -> int:
        return self.trainer.global_step if self.trainer else 0

    def _place(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks."""
        trainer, plan = self.trainer, self.plan
        if trainer is None:
            return 0, plan.world_size if plan else 1
        if plan and plan.world_size != trainer.world_size:
            raise InputError(
                f"the batches were planned for {plan.world_size} device(s), but the Trainer has "
                f"{trainer.world_size}; call plan_batches({trainer.world_size})"
            )
        if replaces_samplers(trainer):
            raise InputError(
                "trainer.use_distributed_sampler must be false: the data is already shared between "
                "the ranks, and Lightning would share it again"
            )
        return trainer.global_rank, trainer.world_size

    def _loader(self, split: str, sampler: TrainSampler | EvalSampler) -> BatchLoader:
        workers = self.options.num_workers
        if workers is None:
            spare = spare_cores(self.trainer) if self.wants_workers(split) else 0
            workers = min(spare, len(sampler))
        strategy = getattr(self.trainer, "strategy", None)
        on_cuda = strategy is not None and strategy.root_device.type == "cuda"
        return BatchLoader(self.batch_reader(split), sampler, workers=workers, pin_memory=on_cuda)


@contextmanager
def outside_training(module: LightningDataModule) -> Iterator[None]:
    """Hooks often ask `self.trainer.training`, also of a batch that is read before a run starts."""
    trainer = module.trainer
    module.trainer = trainer or Trainer(accelerator="cpu", devices=1, barebones=True)
    try:
        yield
    finally:
        module.trainer = trainer


def _as_trainer_runs(plan: BatchPlan, accumulation: int, limit: int | float) -> BatchPlan:
    """The sampler finds the epoch from the step, so it must know where the Trainer ends one."""
    if accumulation != plan.accumulation:
        raise InputError(
            f"trainer.accumulate_grad_batches is {accumulation}, but a global batch of "
            f"{plan.global_batch} on {plan.world_size} device(s) with {plan.device_batch} examples "
            f"at a time needs {plan.accumulation}; data.max_device_batch sets that share"
        )
    if isinstance(limit, int) and limit > 0 and limit % accumulation == 0:
        return replace(plan, steps_per_epoch=min(plan.steps_per_epoch, limit // accumulation))
    if isinstance(limit, float) and limit == 1:
        return plan
    raise InputError(
        f"trainer.limit_train_batches must be a count of batches that is a multiple of "
        f"{accumulation}, not {limit}"
    )
