"""The callback behind Figure 3."""

import warnings
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from orthores.data.base import DataModule
from orthores.data.factory import as_ours
from orthores.errors import InputError
from orthores.residual.probe import StreamRecorder
from orthores.residual.site import ResidualSite, find_sites, has_sites
from orthores.residual.statistics import SHIPPED, Statistic, by_name
from orthores.retrofitting.values import tensors_in
from orthores.training.monitor import known_to_monitors, log_to_all
from orthores.training.optimization import known_length
from orthores.training.sharded import is_sharded
from orthores.training.task import Task, fixed_inputs
from orthores.training.tensorboard_pages import (
    Norms,
    TransitionMarks,
    add_stream_page,
    averages_weights,
    note_averaging,
)

_POINTS, _LONGEST_INTERVAL = 40, 100
_MAX_ENTRIES = 8  # of a vector that is logged entry by entry


class StreamMonitor(Callback):
    """Logs each site's stream statistics and learned parameters, as `<statistic>/<site>`.

    They come from a side pass on a fixed batch, so training is the same with or without it.
    It works in any LightningModule that holds residual sites. Under weight averaging, every point
    is of the weights being trained.

    Args:
        enabled: False turns the logging off.
        every_n_steps: The interval in optimizer steps. The default is a fortieth of the run, and
            at most 100. Step 0 and the last step are logged too.
        num_images: The examples in the fixed batch, which are spread over the validation split.
        statistics: Statistics to log beside the shipped ones: functions of (x, f, y) with one
            value for each token, or their import paths.
        inputs: The fixed batch, as for `measure_stream`. Without it and without one of our
            DataModules, the inputs of the first training batch are kept.
    """

    def __init__(
        self,
        *,
        enabled: bool = True,
        every_n_steps: int | None = None,
        num_images: int = 64,
        statistics: Sequence[str | Statistic] = (),
        inputs: Any = None,
    ) -> None:
        for name, value in ("every_n_steps", every_n_steps), ("num_images", num_images):
            if value is not None and value < 1:
                raise InputError(f"stream.{name} must be 1 or more, not {value}")
        self.enabled, self.every_n_steps, self.num_images = enabled, every_n_steps, num_images
        self.statistics = by_name([*SHIPPED, *by_name(statistics).values()])
        self._inputs = inputs
        self._at_epoch_end: dict[int, dict[str, float]] = {}  # by step; at most one
        self._logged_step: int | None = None
        self._caveat: str | None = None
        self._marks = TransitionMarks()

    def recall(self, norms: Norms) -> None:
        """The squared norms logged before a resume, without which no transition is marked."""
        self._marks = TransitionMarks(norms)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged_step = trainer.global_step or None  # a resumed run has logged its past
        self._at_epoch_end = {}
        self._interval = self.every_n_steps or _default_interval(trainer, pl_module)
        if trainer.global_step == 0:
            self._marks = TransitionMarks()
        if not self.enabled:
            return
        add_stream_page(trainer, find_sites(network_of(pl_module)), list(self.statistics))
        if averages_weights(trainer):
            note_averaging(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self.enabled and self._inputs is None and takes_part(trainer, pl_module):
            self._inputs = inputs_for(trainer, pl_module, batch, self.num_images)
        if trainer.global_step == 0:
            self._log(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step % self._interval == 0:
            self._log(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Any epoch may turn out to be the last, and by `on_train_end` the average may already
        # have replaced the weights.
        if averages_weights(trainer) and self._is_unlogged(trainer):
            self._at_epoch_end = {trainer.global_step: self._measure(trainer, pl_module)}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._log(trainer, pl_module)

    def _is_unlogged(self, trainer: Trainer) -> bool:
        return self.enabled and trainer.global_step != self._logged_step

    def _log(self, trainer: Trainer, module: LightningModule) -> None:
        if self._is_unlogged(trainer):
            self._logged_step = step = trainer.global_step
            values = self._at_epoch_end.get(step) or self._measure(trainer, module)
            log_to_all(trainer, known_to_monitors(trainer, values), step)
            self._marks.add(trainer, values)

    def _measure(self, trainer: Trainer, module: LightningModule) -> dict[str, float]:
        if not takes_part(trainer, module):
            return {}
        self._inputs = move_data_to_device(self._inputs, module.device)
        net, recorder = network_of(module), StreamRecorder(self.statistics.values(), apart=True)
        data = getattr(trainer, "datamodule", None)
        size = data.plan.device_batch if isinstance(data, DataModule) and data.plan else None
        for piece in _in_pieces(self._inputs, size):
            measured = recorder.measure(net, trainer.precision_plugin.convert_input(piece))
        if not trainer.is_global_zero:
            return {}
        if not self._caveat and (caveat := recorder.caveat()):  # once is enough
            self._caveat = caveat
            warnings.warn(f"at step {trainer.global_step}, {caveat}", stacklevel=1)
        learned = {site.info.name: _learned_values(site) for site in find_sites(net)}
        return {
            f"{statistic}/{call}": value
            for call, statistics in measured.items()
            for statistic, value in (statistics | learned.get(call, {})).items()
        }


def _in_pieces(inputs: Any, size: int | None) -> list[Any]:
    """So that the side pass needs no more memory than a training step does."""
    lengths = {tensor.shape[:1] for tensor in tensors_in(inputs)}
    if size is None or len(lengths) != 1:  # then it is not known what a row is
        return [inputs]
    starts = range(0, lengths.pop().numel(), size)
    return [apply_to_collection(inputs, Tensor, itemgetter(slice(i, i + size))) for i in starts]


def _default_interval(trainer: Trainer, module: LightningModule) -> int:
    length = module.run_length if isinstance(module, Task) else None
    steps = length.steps if length else known_length(trainer)["total_steps"]
    return min(max(steps // _POINTS, 1), _LONGEST_INTERVAL) if steps else _LONGEST_INTERVAL


def _learned_values(site: ResidualSite) -> dict[str, float]:
    """Each parameter's mean, the spread of its entries, and the entries of a short vector."""
    values = {}
    for name, parameter in site.update.named_parameters():
        entries = parameter.detach()
        values[f"policy_{name}"] = entries.mean().item()
        if entries.numel() > 1:
            values[f"policy_{name}.min"] = entries.min().item()
            values[f"policy_{name}.max"] = entries.max().item()
            values[f"policy_{name}.std"] = entries.float().std(correction=0).item()
        if entries.squeeze().ndim == 1 and entries.numel() <= _MAX_ENTRIES:
            values |= {f"policy_{name}.{i}": v for i, v in enumerate(entries.flatten().tolist())}
    return values


def network_of(module: LightningModule) -> nn.Module:
    if isinstance(module, Task):  # which may hold other networks, such as a teacher
        return module.net
    if type(module).forward is not LightningModule.forward:
        return module
    holders = [child for child in module.children() if has_sites(child)]
    if len(holders) != 1:
        raise InputError(f"StreamMonitor needs {type(module).__name__} to define forward(inputs)")
    return holders[0]


def takes_part(trainer: Trainer, module: LightningModule) -> bool:
    """Rank 0 measures alone, unless the other ranks hold shards of the network."""
    return trainer.is_global_zero or is_sharded(network_of(module))


def inputs_for(trainer: Trainer, module: LightningModule, first_batch: Any, count: int) -> Any:
    """Of `count` validation examples, or failing those, of the first training batch."""
    data, batch = getattr(trainer, "datamodule", None), first_batch
    validates = isinstance(module, Task) and trainer.enable_validation
    if data is not None and (validates or isinstance(data, DataModule)):
        batch = move_data_to_device(as_ours(data).fixed_batch(count), module.device)
    if isinstance(module, Task):
        inputs = fixed_inputs(module, batch)
    else:
        inputs = batch[0] if isinstance(batch, list | tuple) else batch
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    if batch is first_batch:
        inputs = apply_to_collection(inputs, Tensor, lambda rows: rows[:count].clone())
    return inputs
