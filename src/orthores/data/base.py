"""The DataModule that every data set builds on. A set says what its examples are."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, ClassVar

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning_utilities import apply_to_collection, is_overridden
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from orthores.compat import replaces_samplers
from orthores.data.batch_loader import BatchLoader, spare_cores
from orthores.data.examples import ExampleBatches, made_examples
from orthores.data.plan import (
    BatchLimits,
    BatchOptions,
    BatchPlan,
    EvalSampler,
    TrainSampler,
    make_plan,
    spread_indices,
    stored_order,
)
from orthores.data.summary import DataCheck, DataSummary, History, TrainedOn, summary_of
from orthores.errors import InputError
from orthores.seeds import fixed_randomness


class DataModule(LightningDataModule):
    """Batches that depend only on the seed and the optimizer step, from any map-style Dataset.

    A subclass implements `dataset`, and passes `**options` on to this constructor. The methods
    come in the order in which a subclass is likely to need them.
    """

    default_task: ClassVar[str | None] = None  # a task's name or import path
    fact_names: ClassVar[tuple[str, ...]] = ()  # lets `--help` leave out what `facts` will give
    default_root: ClassVar[str | None] = None
    takes_root: ClassVar[bool] = True  # a set that does not refuses `data.root`
    is_published: ClassVar[bool] = False  # `describe` then uses `expected_summary`
    unit = "examples"  # what the speed counts
    units_per_example = 1
    epoch_order = staticmethod(stored_order)  # `computed_order` for a set too large to list

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = BatchOptions(**options)
        self.plan: BatchPlan | None = None
        self.notes: list[str] = []  # for a command to print, such as what is left out
        self._datasets: dict[str, Any] = {}
        self._history = History()  # of the weights that the run starts from
        self._scored: TrainedOn | None = None

    def dataset(self, split: str) -> Dataset[Any]:
        """The examples of `train`, `val` or `test`. It is called once for each."""
        raise NotImplementedError(f"{type(self).__name__} must implement dataset(split)")

    def facts(self) -> dict[str, Any]:
        """Plain values for each constructor that names one, such as `num_classes`."""
        return {}

    @staticmethod
    def collate(examples: list[Any]) -> Any:
        return default_collate(examples)

    # What weights expect of their data.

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

    def leave_out_seen(self, memory: Mapping[str, Any], stage: str) -> list[str]:
        """Score nothing that weights with this `memory` have seen. Returns a line for each kind."""
        return []

    # From examples to batches. A set that reads whole batches at once overrides the first three.

    def split_size(self, split: str) -> int:
        return len(self._dataset(split))

    def batch_reader(self, split: str) -> Dataset[Any]:
        """Maps a `TrainRequest`, or an evaluation batch's indices, to a batch."""
        return ExampleBatches(self._dataset(split), self.collate, self.options.seed)

    def wants_workers(self, split: str) -> bool:
        return False

    def plan_batches(self, world_size: int, max_steps_per_epoch: int | None = None) -> BatchPlan:
        """Share the global batch between `world_size` devices. The loaders follow this plan."""
        if max_steps_per_epoch is not None and max_steps_per_epoch < 1:
            raise InputError(f"an epoch needs at least 1 step, not {max_steps_per_epoch}")
        limits = BatchLimits(world_size, steps=max_steps_per_epoch)
        return self.plan_within(limits, self.split_size("train"))

    def train_dataloader(self) -> DataLoader[Any]:
        trainer, size = self.trainer, self.split_size("train")
        plan = self.plan or self.plan_batches(trainer.world_size if trainer else 1)
        if trainer:
            plan = _as_trainer_runs(
                plan, trainer.accumulate_grad_batches, trainer.limit_train_batches
            )

        def step() -> int:
            return self.trainer.global_step if self.trainer else 0

        rank, _ = self._place_among_ranks()
        sampler = TrainSampler(size, plan, self.options.seed, rank, step, self.epoch_order)
        return self._batch_loader("train", sampler)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._batch_loader("val", self._eval_sampler("val"))

    def test_dataloader(self) -> DataLoader[Any]:
        return self._batch_loader("test", self._eval_sampler("test"))

    def whole_loader(self, split: str) -> DataLoader[Any]:
        """All of a split in order, however many ranks there are."""
        return self._batch_loader(split, replace(self._eval_sampler(split), world_size=1, rank=0))

    def _plain_reader(self, split: str) -> Dataset[Any]:
        """It reads a split as for evaluation, which a set with augmentation must see to."""
        return self.batch_reader(split)

    def fixed_batch(self, count: int, split: str = "val") -> Any:
        """Up to `count` examples from all over a split, as the task gets them, on the CPU."""
        batch = self.batch_reader(split)[spread_indices(self.split_size(split), count)]
        with fixed_randomness("fixed batch"), outside_training(self):
            return self.on_after_batch_transfer(batch, 0)

    # What a run asks. `plain.py` answers the same for any other LightningDataModule.

    follows_plan: ClassVar[bool] = True  # its batches keep their shape, and no rank repeats one

    def for_trainer(self) -> LightningDataModule:
        return self

    def open_splits(self, stage: str = "fit") -> DataSummary:
        with fixed_randomness("data"):  # generated data is then the same in every run
            self.for_trainer().prepare_data()
            self.for_trainer().setup(stage)
            return self.data_summary(stage)

    def open_for_scoring(self, trained: TrainedOn, stage: str) -> DataSummary:
        """Open the data as it was for these weights. It is an error if they would misread it."""
        self.recall(trained.memory)
        summary = self.open_splits(stage)
        self.check_memory(trained.memory)
        if notes := self.leave_out_seen(trained.memory, stage):
            summary = self.data_summary(stage)
            summary = replace(summary, notes=(*summary.notes, *notes))
        for name in sorted(summary.facts.keys() & trained.architecture.keys()):
            if summary.facts[name] != trained.architecture[name]:
                raise InputError(
                    f"the data has {name} {summary.facts[name]}, but the network was built for "
                    f"{trained.architecture[name]}"
                )
        return summary

    def data_summary(self, stage: str) -> DataSummary:
        splits = {name: self._dataset(name) for name in splits_of(stage)}
        return summary_of(self.facts(), splits, self.fixed_batch(2, [*splits][-1]))

    def options_for_length(self, steps: int) -> dict[str, Any]:
        """The options under which a stream gives this many steps, unless they are set already."""
        return {}

    def expected_summary(self) -> DataSummary | None:
        """The summary for a check that opens no data, or None if only opening it tells."""
        return None

    def check_examples(self) -> DataCheck:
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
        lines += [f"A batch: {shapes}", "Every example can be read."]
        return DataCheck("\n".join(lines), True)

    def plan_within(self, limits: BatchLimits, train_size: int) -> BatchPlan:
        """Make the plan that the loaders will follow."""
        self.plan = make_plan(
            train_size=train_size,
            global_batch=self.options.batch_size,
            max_device_batch=self.options.max_device_batch,
            limits=limits,
        )
        return self.plan

    def refuse_unused_root(self, root: object) -> None:
        if root is not None and not self.takes_root:
            raise InputError(
                "data.root would have no effect, since this set has a place of its own; for your "
                "own data, add --data.name folder or --data.name text"
            )

    def check_own_loaders(self) -> None:
        """A loader of a subclass's own knows nothing of the plan."""
        for name in "train_dataloader", "val_dataloader":
            if not is_overridden(name, self, DataModule):
                continue
            loader = getattr(self, name)()
            if isinstance(loader, BatchLoader):
                continue
            is_shared = self.plan is not None and self.plan.world_size > 1
            is_training = name == "train_dataloader"
            if is_shared or (is_training and len(loader) != len(DataModule.train_dataloader(self))):
                raise InputError(
                    f"data.name: {type(self).__name__}.{name} gives other batches than "
                    "data.batch_size and the devices make; remove it, or subclass "
                    "LightningDataModule to keep your own loaders"
                )
            if is_training:
                self.notes.append(f"{name} is your own, so a continued run gets other batches.")

    def _dataset(self, split: str) -> Any:
        if split not in self._datasets:
            where = f"{type(self).__name__}.dataset({split!r})"
            self._datasets[split] = made_examples(self.dataset, split, where)
        return self._datasets[split]

    def _eval_sampler(self, split: str) -> EvalSampler:
        rank, world_size = self._place_among_ranks()
        share = -(-self.options.batch_size // world_size)
        largest = min(share, self.options.max_device_batch or share)
        device_batch = self.plan.device_batch if self.plan else largest
        module = getattr(self.trainer, "lightning_module", None)
        even = not getattr(module, "skips_filler", False)
        return EvalSampler(self.split_size(split), device_batch, world_size, rank, even)

    def _place_among_ranks(self) -> tuple[int, int]:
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

    def _batch_loader(self, split: str, sampler: TrainSampler | EvalSampler) -> BatchLoader:
        workers = self.options.num_workers
        if workers is None:
            spare = spare_cores(self.trainer) if self.wants_workers(split) else 0
            workers = min(spare, len(sampler))
        strategy = getattr(self.trainer, "strategy", None)
        on_cuda = strategy is not None and strategy.root_device.type == "cuda"
        reader = self.batch_reader if isinstance(sampler, TrainSampler) else self._plain_reader
        return BatchLoader(reader(split), sampler, workers=workers, pin_memory=on_cuda)


@contextmanager
def outside_training(module: LightningDataModule) -> Iterator[None]:
    """Hooks often ask `self.trainer.training`, also of a batch that is read before a run starts."""
    trainer = module.trainer
    # The stand-in trains nothing, so Lightning must not look for a cluster.
    module.trainer = trainer or Trainer(
        accelerator="cpu", devices=1, plugins=[LightningEnvironment()], barebones=True
    )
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


def splits_of(stage: str) -> list[str]:
    """Those that a stage reads. The last is the one that it scores."""
    return {"fit": ["train", "val"], "test": ["test"]}.get(stage, ["val"])


def no_test_split(origin: object) -> InputError:
    return InputError(
        f"{origin}: has no test split of its own, and the validation split has chosen the "
        "checkpoint; add a test split, or train with --data.holdout 0.1 to keep the validation "
        "split unseen"
    )


def nothing_to_score(origin: object, split: str, examples: str, use: str) -> InputError:
    return InputError(
        f"{origin}: all {examples} of the {split} split are also {use}, so none can be scored; "
        "give other examples, or leave data.holdout, data.val_fraction and data.split_seed as "
        "they were in training"
    )
