"""One launch of a run: find its folder, take it from where it stands, and record how it ended."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch.optim.lr_scheduler import LambdaLR

from orthores.compat import continue_wandb_run
from orthores.config.reading import stored_yaml
from orthores.errors import InputError
from orthores.residual.policy import walk
from orthores.residual.rules.scheduled import Switch
from orthores.runs import finishing, resuming
from orthores.runs.checkpointing import (
    AtomicCheckpointIO,
    Checkpointer,
    InterruptedRun,
    StepCounter,
)
from orthores.runs.dependencies import Dependencies
from orthores.runs.experiment import Experiment
from orthores.runs.failures import explained_failure
from orthores.runs.hardware import (
    keep_freed_memory,
    misconfiguration_as_input_error,
    reset_peak_memory,
)
from orthores.runs.logs import rewind_logs, wandb_loggers
from orthores.runs.progress import idle_hardware, opening_line, say
from orthores.runs.ranks import child_ranks
from orthores.runs.record import RunRecord, record_launch
from orthores.runs.scoring import memory_of
from orthores.runs.signals import StopRequest, deferred_signals
from orthores.runs.warm_start import warm_start
from orthores.storage.checkpoint import Checkpoint, read_checkpoint
from orthores.storage.files import remove_partial_files, write_text
from orthores.storage.run_folder import RunFolder, RunResult
from orthores.storage.shards import remove_abandoned_shards
from orthores.storage.source import write_source
from orthores.storage.versions import Present
from orthores.training.monitor import DivergedError, TrainingMonitor
from orthores.training.task import wants_compiling
from orthores.training.tensorboard_pages import TransitionMarks


class Run(Callback):
    """Every rank makes one, and only the first touches the folder.

    Attributes:
        result: How the launch ended, or how the run had ended before it.
        resume_from: The checkpoint that the Trainer is to continue from.
        stop_signal: The number of the signal that stopped the launch, or 0.
    """

    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        dependencies: Dependencies,
        present: Present,
    ) -> None:
        self.experiment, self.folder, self._present = experiment, folder, present
        self.is_first = experiment.hardware.is_first_rank
        self._is_new_folder = not folder.path.exists()
        self.result: RunResult | None = None
        self.resume_from: str | None = None
        self.stop_signal = 0
        self._held, self._stop = ExitStack(), StopRequest()
        self._undo_extension = ExitStack()
        self._first_step, self._trained = 0, False  # of this launch
        self._notes: list[str] = []  # said after the opening line

        data, options, plan = experiment.data, experiment.config.trainer, experiment.plan
        self._last_step = min(experiment.length.steps, int(options.fast_dev_run) or 2**63)
        interval = options.val_check_interval
        if isinstance(interval, float):
            interval = max(1, int(interval * plan.steps_per_epoch))
        self.monitor = TrainingMonitor(unit=data.unit, units_per_example=data.units_per_example)
        self.record = RunRecord(experiment, folder, self.monitor, dependencies)
        self.counter = StepCounter(self._last_step, interval, plan.steps_per_epoch)
        self.checkpoint_io = AtomicCheckpointIO()
        self.checkpointer = Checkpointer(
            self.record,
            self.counter,
            self.monitor,
            stop=self._stop,
            every_seconds=60 * experiment.config.checkpoint.every_minutes,
            time_limit=options.seconds_allowed(),
        )
        # Before any locking, so that a finished run in a read-only folder still gives its result.
        if folder.result.exists():
            self.result = resuming.ended_result(folder, experiment, dependencies, present)

    @contextmanager
    def launched(self, trainer: Trainer) -> Iterator[None]:
        """Wraps the training: takes the folder before it, and writes the result after it."""
        hardware = self.experiment.hardware
        if not self.folder.last.exists():
            self._start_afresh()  # before the folder is made, since it may be refused
        with self._held as held:
            if self.is_first:
                held.enter_context(self.folder.locked())
            checkpoint = self._resume(trainer) if self.folder.last.exists() else None
            if self.is_first:
                self._prepare_folder(checkpoint)
            if hardware.world_size == 1:
                held.enter_context(deferred_signals(self._stop))
            if hardware.device.type == "cpu":
                keep_freed_memory(hardware.sharded)
            try:
                with child_ranks(trainer, self._record_failure), misconfiguration_as_input_error():
                    try:
                        yield
                        self._finish(trainer)
                    except InterruptedRun as stop:
                        self.stop_signal = stop.signal_number
                        cause = None if stop.signal_number else "trainer.max_time was reached"
                        self._end("interrupted", cause)
                    except DivergedError as error:
                        self._end("diverged", str(error), steps=error.step)
                        trainer.strategy.barrier()  # a launcher may kill rank 0 once another exits
            except BaseException as error:
                passes_given = self.experiment.config.trainer.accumulate_grad_batches is not None
                explained = explained_failure(
                    error, self.experiment.plan, self.folder.path, passes_given
                )
                self._record_failure(explained or error)
                if explained:
                    raise explained from error
                raise

    # Before training.

    def _start_afresh(self) -> None:
        config, folder = self.experiment.config, self.folder
        if config.extend:
            raise InputError(
                f"extend: {folder.path} has no checkpoint; name the run to lengthen with "
                "--run_dir, or leave --extend out to start one"
            )
        if folder.result.exists():
            if steps := folder.read_result().steps:
                advice = resuming.way_out(folder)
                raise InputError(
                    f"{folder.last}: missing, but the run was at step {steps}; {advice}"
                )
        else:
            for path in (
                folder.config,
                folder.best,
                folder.features,
                folder.launches,
                *folder.logs(),
            ):
                if path.exists() and not folder.result.exists():  # another rank may just have begun
                    raise InputError(
                        f"run_dir: {folder.path} is not a run folder, and its {path.name} would "
                        "be overwritten; choose another"
                    )
        if config.init_from is not None:
            self._load_first_weights(Path(config.init_from).expanduser())

    def _load_first_weights(self, path: Path) -> None:
        try:
            checkpoint = read_checkpoint(path)
            self._leave_out_seen(memory_of(checkpoint))
            report = warm_start(self.experiment.task, self.experiment.data, checkpoint)
        except InputError as error:
            raise InputError(f"init_from: {error}") from error
        self.record.origin.init_from = report
        self._notes.append(f"Loaded {report['loaded']} tensors from {path}.")
        self._notes += [f"  resampled for this image size: {name}" for name in report["resampled"]]
        for name, reason in report["not_loaded"].items():
            self._notes.append(f"  not loaded: {name} ({reason})")

    def _leave_out_seen(self, memory: dict[str, Any]) -> None:
        data = self.experiment.data
        if notes := data.leave_out_seen(memory, "fit"):
            self._notes += notes
            self.record.origin.basis |= data.data_summary("fit").basis

    def _resume(self, trainer: Trainer) -> Checkpoint:
        """Bring the data, the record and the loggers to the point where training goes on."""
        experiment, record = self.experiment, self.record
        checkpoint, origin, changes = resuming.resume_point(self.folder, experiment, self._present)
        if not experiment.hardware.sharded:
            checkpoint.with_shards("optimizer")
        edits, known = self._present.edits_since(origin, self.folder), len(origin.changes)
        origin.changes += changes.adapt(checkpoint)
        record.continue_from(checkpoint, origin, edits)
        self._leave_out_seen(checkpoint.memory)
        experiment.data.recall(checkpoint.memory)
        if wandb_id := checkpoint.entry["wandb_id"]:
            for logger in wandb_loggers(trainer):
                continue_wandb_run(logger, wandb_id)
        self._first_step = checkpoint.step
        self.checkpoint_io.resumed = checkpoint.content
        self.resume_from = str(self.folder.last.absolute())
        self._notes.append(f"Continuing from step {checkpoint.step} of {experiment.length.steps}.")
        self._notes += record.origin.changes[known:]
        return checkpoint

    def _prepare_folder(self, checkpoint: Checkpoint | None) -> None:
        folder, record = self.folder, self.record
        sizes, checksums, earlier = {}, {}, None
        if checkpoint:
            sizes, checksums = checkpoint.entry["log_sizes"], checkpoint.entry["log_checksums"]
            with suppress(InputError):
                earlier = folder.read_whole_result()
        for place in folder.path, folder.checkpoints, folder.source:
            remove_partial_files(place)
        if checkpoint or folder.result.exists():
            for place in folder.checkpoints, folder.extra_checkpoints:
                remove_abandoned_shards(place)
        rewind = partial(rewind_logs, folder, sizes, checksums, record.saved_step)
        if earlier and earlier.has_ended:
            # The callbacks run in reverse, so the result is written last.
            entries = {key: value for key, value in earlier.entries.items() if key != "files"}
            self._undo_extension.callback(folder.write_result, entries)
            marks = [path for path in folder.events() if path.name not in sizes]
            for path in filter(Path.exists, (folder.config, folder.launches, *marks)):
                self._undo_extension.callback(path.write_bytes, path.read_bytes())
            self._undo_extension.callback(rewind)
        write_source(folder.source, record.source)
        folder.write_result(record.as_result("running"))
        write_text(folder.config, stored_yaml(self.experiment.stored_config))
        if not self._is_new_folder:
            rewind()
        if checkpoint:
            self.experiment.stream.recall(finishing.read_stream_norms(folder))

    # The Trainer's hooks.

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if trainer.world_size > 1:  # once the ranks have met, so that a wait for one can be ended
            self._held.enter_context(deferred_signals(self._stop))

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        experiment = self.experiment
        if task._driver.length is None:
            raise InputError(
                f"{type(task).__name__}.configure_optimizers must call super(), or the run would "
                "not follow its config; choose the optimizer, its groups and the schedule there"
            )
        notes = [*self._notes, *experiment.summary.notes, f"Run folder: {self.folder.path}"]
        notes += self.record.count_flops()
        self._compiles = wants_compiling(task, experiment.length.steps)
        if self.is_first:
            say(opening_line(experiment.hardware, experiment.plan, compiled=self._compiles))
            say("\n".join([*idle_hardware(experiment.hardware), *notes]))
            record_launch(self.record, compiled=self._compiles)
            for logger in trainer.loggers:
                logger.log_hyperparams(dict(experiment.settings))

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        """A checkpoint holds its next step's learning rate, which an extension changes."""
        self._trained = True
        if not self.experiment.config.extend:
            return
        for config in trainer.lr_scheduler_configs:
            scheduler = config.scheduler
            if isinstance(scheduler, LambdaLR):
                factor = scheduler.lr_lambdas[0](scheduler.last_epoch)
                for group in scheduler.optimizer.param_groups:
                    group["lr"] = group["initial_lr"] * factor

    def on_before_backward(self, trainer: Trainer, task: Any, loss: Any) -> None:
        """The first batch has been through the check, which may have ruled compiling out."""
        if self._compiles:
            self._compiles = False
            reset_peak_memory(self.experiment.hardware.device)  # the check holds a copy
            if self.is_first and not task.compiled:
                self.folder.amend_launch(compiled=False)

    # After training.

    def _finish(self, trainer: Trainer) -> None:
        self.checkpointer.writer.wait()  # the features come from last.ckpt
        if not self._trained:
            finishing.repeat_train_end(self.folder, self.experiment)
        if self.record.validations and (self.is_first or self.experiment.hardware.sharded):
            rows = int(self.record.validations[-1]["samples"])
            finishing.store_features(self.folder, self.experiment, rows)
        points = {}
        if self.is_first:
            points = TransitionMarks(finishing.read_stream_norms(self.folder)).finish(trainer)
        transitions = {site: asdict(point) if point else None for site, point in points.items()}
        self.record.note_late_imports()
        self._end("done", self._early_stop(trainer), transitions=transitions)

    def _early_stop(self, trainer: Trainer) -> str | None:
        step, per_epoch = trainer.global_step, self.experiment.length.steps_per_epoch
        if step >= self._last_step:
            return None
        switches = (part for part in walk(self.experiment.task.policy) if isinstance(part, Switch))
        missed = [switch for switch in switches if switch.first_step(per_epoch) >= step]
        if not missed:
            return "a callback ended it early"
        first = min(missed, key=lambda switch: switch.first_step(per_epoch))
        return f"a callback ended it early, before the Switch at {first.moment}"

    def _end(self, status: str, error: str | None = None, **more: Any) -> None:
        self.checkpointer.writer.wait()
        entries = self.record.as_result(status, error, **more)
        if self.is_first:
            self.result = self.folder.write_result(entries)
        else:
            self.result = RunResult(self.folder.path, entries)

    def _record_failure(self, error: BaseException) -> None:
        if self.result:  # the launch had ended already
            return
        with suppress(Exception):  # on a full disk, the first error is the one to show
            self.checkpointer.writer.wait()
        # Lightning turns a second Ctrl-C into an exit.
        by_user = any(isinstance(e, KeyboardInterrupt) for e in (error, error.__context__))
        with suppress(OSError):
            self._end("interrupted" if by_user else "failed", f"{type(error).__name__}: {error}")
            if self.record.saved_step == self._first_step:  # a run that had ended stays so
                self._undo_extension.close()
