"""From what a Task's `evaluate` gives to its scores. Each example counts once, on any ranks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, distributed
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from orthores.compat import reduction_of
from orthores.data.plain import SharedBatches
from orthores.data.plan import EvalSampler
from orthores.errors import InputError, one_line
from orthores.scores import Score
from orthores.seeds import fixed_randomness
from orthores.training.monitor import log_to_all
from orthores.training.sharded import is_sharded

_Part = TypeVar("_Part")


class Scorer(Callback):
    """A task's step hands it each batch. If the step never does, it takes the batches itself."""

    def __init__(self, task: Any) -> None:
        self.task, self._asked = task, False
        self.totals, self._unasked = Totals(), Totals()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.totals, self._unasked = Totals(self.task.scores), Totals(self.task.scores)
        self._asked = False

    def score(self, batch: Any, batch_idx: int, totals: "Totals | None" = None) -> None:
        task = self.task
        trainer = task.trainer
        loader = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        sampler = getattr(loader, "sampler", None)
        self._asked |= totals is None
        if type(sampler) is DistributedSampler and sampler.total_size != len(loader.dataset):
            raise InputError(
                f"{len(loader.dataset)} examples do not divide between {sampler.num_replicas} "
                "ranks, so some would not count once; use orthores.fit or orthores.data.DataModule"
            )
        if isinstance(sampler, EvalSampler | SharedBatches) and sampler.is_filler(batch_idx):
            if not is_sharded(task.net):
                return
            totals = Totals(task.scores)  # the other ranks need this one's shards, and no more
        # The same draws in every validation, so that two differ by their weights alone.
        place = _split(trainer), batch_idx, task.global_rank
        # Graphs for evaluation cost more than they save.
        eager = torch.compiler.set_stance("force_eager") if task.compiled else nullcontext()
        with eager, fixed_randomness(*place, device=task.device):
            (totals or self.totals).add(task.evaluate(batch), task.device)

    def on_validation_batch_end(self, trainer: Trainer, *args: Any) -> None:
        batch, batch_idx = args[2:4]
        if not (self._asked or self.totals.batches):
            with trainer.precision_plugin.val_step_context():
                self.score(batch, batch_idx, self._unasked)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task = self.task
        means, examples = (self.totals if self.totals.batches else self._unasked).finish()
        self.totals, self._unasked = Totals(), Totals()  # a metric may hold a network
        values = {name: float(value) for name, value in task.summarise(means).items()}
        if missing := [score.name for score in task.scores if score.name not in values]:
            raise InputError(
                f"{type(task).__name__} has the score {missing[0]}, but its evaluate gives only "
                f"{', '.join(values)}"
            )
        task.last_scores = {"samples": examples, **values}
        if not trainer.sanity_checking:
            tagged = {f"{_split(trainer)}/{name}": value for name, value in values.items()}
            # For callbacks such as EarlyStopping, and for what `validate` and `test` return.
            task.log_dict(tagged, logger=False if trainer.state.fn == "fit" else None)
            if trainer.state.fn == "fit":
                log_to_all(trainer, tagged, task.global_step)

    on_test_start = on_validation_start
    on_test_batch_end = on_validation_batch_end  # type: ignore[assignment]
    on_test_epoch_end = on_validation_epoch_end


def _split(trainer: Trainer) -> str:
    return "test" if trainer.testing else "val"


class Totals:
    """Each batch's sums wait on the device, and are added up in float64 at the end."""

    def __init__(self, scores: Sequence[Score] = ()) -> None:
        self.batches = 0
        self._makers = {score.name: score.metric for score in scores if score.metric}
        self._metrics: dict[str, Metric] = {}
        self._sums: dict[str, list[Tensor]] = {}
        self._examples = 0

    def add(self, values: Mapping[str, Any], device: torch.device) -> None:
        """Take what `evaluate` gives for a batch."""
        if not isinstance(values, Mapping) or not values:
            raise InputError(f"evaluate must return a dict of tensors by name, not {values!r}")
        lengths = {self._add_mean(k, v) for k, v in values.items() if k not in self._makers}
        if len(lengths) > 1:
            raise InputError(f"evaluate gave values of different lengths: {sorted(lengths)}")
        rows = [self._update(k, v, device) for k, v in values.items() if k in self._makers]
        self._examples += [*lengths, *rows][0]
        self.batches += 1

    def _add_mean(self, name: str, value: object) -> int:
        if not isinstance(value, Tensor) or value.ndim == 0 or value.numel() != len(value):
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise InputError(
                f"evaluate must give one value for each example, but its {name} is {found}, and "
                "no Score of that name has a metric"
            )
        self._sums.setdefault(name, []).append(value.detach().float().sum())
        return len(value)

    def _update(self, name: str, value: Any, device: torch.device) -> int:
        """A tuple is the arguments of an update, and a list holds several updates."""
        if name not in self._metrics:
            self._metrics[name] = self._makers[name]().to(device)
        updates = value if isinstance(value, list) else [value]
        updates = [update if isinstance(update, tuple) else (update,) for update in updates]
        try:
            for arguments in updates:
                self._metrics[name].update(*arguments)
            return len(updates[0][0])
        except TypeError as error:
            raise InputError(
                f"evaluate must give for {name} a tuple of the arguments of its metric's update, "
                f"the first with a row for each example: {one_line(error)}"
            ) from error

    def finish(self) -> tuple[dict[str, float], int]:
        """The means and the metrics over all ranks, and the number of examples.

        Every rank must call this. torchmetrics' own syncing can hang where a rank has had fewer
        batches, so rank 0, which has had the most, takes in the others' states and computes.
        """
        sums = {name: sum(torch.stack(parts).tolist()) for name, parts in self._sums.items()}
        states = {k: [part.metric_state for part in _parts_of(m)] for k, m in self._metrics.items()}
        ranks = _of_all_ranks((sums, self._examples, move_data_to_device(states, "cpu")))
        total: Counter[str] = Counter()
        for part, _, _ in ranks:
            total.update(part)
        examples = sum(count for _, count, _ in ranks)
        values = {name: value / examples for name, value in total.items()}
        if not self._makers:
            return values, examples
        if not _is_distributed() or distributed.get_rank() == 0:
            for name, metric in self._metrics.items():
                values[name] = _computed(name, metric, [s[name] for _, _, s in ranks if name in s])
        return _of_all_ranks(values)[0], examples


def _parts_of(metric: Metric) -> list[Metric]:
    """A wrapper keeps its states in the metrics inside it."""
    return [part for part in metric.modules() if isinstance(part, Metric)]


def _computed(name: str, metric: Metric, ranks: list[list[dict[str, Any]]]) -> float:
    for part, *states in zip(_parts_of(metric), *ranks, strict=True):
        part.distributed_available_fn = lambda: False
        if not _is_distributed():
            continue
        for key in states[0]:
            pieces = move_data_to_device([state[key] for state in states], part.device)
            if isinstance(pieces[0], list):
                setattr(part, key, [item for piece in pieces for item in piece])
            else:
                reduce = reduction_of(part, key) or (lambda stacked: stacked)
                setattr(part, key, reduce(torch.stack(pieces)))
    value = metric.compute()
    if not isinstance(value, Tensor | int | float) or torch.as_tensor(value).numel() != 1:
        raise InputError(f"the metric of the score {name} must compute one number, not {value!r}")
    return float(value)


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _of_all_ranks(own: _Part) -> list[_Part]:
    if not _is_distributed():
        return [own]
    parts = [own] * distributed.get_world_size()
    distributed.all_gather_object(parts, own)
    return parts
