"""One launch of a run: take the folder, train from where it stands, and record how it ended."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback, ProgressBar
from lightning.pytorch.loggers import Logger
from torch.optim.lr_scheduler import LambdaLR

from orthores.config.reading import stored_yaml
from orthores.errors import InputError
from orthores.residual.inventory import site_rules
from orthores.residual.policy import walk
from orthores.residual.rules.scheduled import Switch
from orthores.runs import finishing, resuming
from orthores.runs.checkpointing import AtomicCheckpointIO, Checkpointer, InterruptedRun
from orthores.runs.devices import reset_peak_memory
from orthores.runs.experiment import Experiment
from orthores.runs.failures import explained_failures
from orthores.runs.hardware import build_trainer, keep_freed_memory, misconfiguration_as_input_error
from orthores.runs.launches import record_launch
from orthores.runs.logs import BoardLogger, TableLogger, rewind_logs
from orthores.runs.opening import idle_hardware, opening_line
from orthores.runs.progress import RunProgress, say
from orthores.runs.ranks import child_ranks
from orthores.runs.record import RunRecord
from orthores.runs.sharded_strategy import ShardedStrategy, refuse_what_would_differ
from orthores.runs.signals import StopRequest, deferred_signals
from orthores.runs.timing import StepCounter, time_limit
from orthores.runs.user_objects import UserObjects
from orthores.runs.warm_start import warm_start, warn_if_source_changed
from orthores.storage.atomic import remove_partial_files, write_text
from orthores.storage.checkpoint import read_checkpoint, with_shards
from orthores.storage.edits import edited_since
from orthores.storage.run_folder import RunFolder
from orthores.storage.shards import remove_abandoned_shards
from orthores.storage.source import Source, listed, write_source
from orthores.training.compiling import wants_compiling
from orthores.training.monitor import DivergedError, TrainingMonitor
from orthores.training.transition_marks import TransitionMarks

_EXIT_STATUS = {"done": 0, "diverged": 3}


class Run:
    """Every rank makes one; only rank 0 touches the folder. `args` are the command's words."""

    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        args: Sequence[str],
        objects: UserObjects,
        source: Source,
    ) -> None:
        self.experiment, self.folder, self.args, self.objects = experiment, folder, args, objects
        self.result: dict[str, Any] = {}  # on rank 0, after `execute`
        self._held, self._stop = ExitStack(), StopRequest()
        data, options = experiment.feed.data, experiment.config["trainer"]
        self._last_step = min(experiment.length.steps, int(options["fast_dev_run"]) or 2**63)
        self._monitor = TrainingMonitor(unit=data.unit, units_per_example=data.units_per_example)
        self.record = RunRecord(experiment, folder, self._monitor, source)
        self._checkpoint_io = AtomicCheckpointIO()
        self._trained = False  # in this launch
        self._notes: list[str] = []  # said after the opening line
        self.trainer = self._build_trainer()

    def execute(self) -> int:
        """Returns the exit status."""
        # Before locking, so that a finished run in a read-only folder still prints its result.
        if result := resuming.finished_result(self.folder, self.experiment):
            self._say("This run has already ended.")
            self.result = result
            self._warn_of_changed_files(result)
            if self.trainer.is_global_zero:
                resuming.warn_of_other_logging(self.folder, self.experiment)
            return _EXIT_STATUS[result["status"]]
        if not self.folder.last.exists():
            if self.experiment.config["extend"]:
                raise InputError(
                    f"extend: {self.folder.path} has no checkpoint; name the run to lengthen with "
                    "--run_dir, or leave --extend out to start one"
                )
            self._warm_start()  # before the folder is made, since it may be refused
        with self._held as stack:
            if self.trainer.is_global_zero:
                stack.enter_context(self.folder.locked())
            resumed = self._prepare()
            if self.trainer.world_size == 1:
                self._defer_signals()
            return self._train(resumed)

    def _train(self, resumed: bool) -> int:
        experiment, checkpoint = self.experiment, str(self.folder.last.absolute())
        if experiment.hardware.device.type == "cpu":
            keep_freed_memory(experiment.hardware.sharded)
        passes_given = experiment.config["trainer"]["accumulate_grad_batches"] is not None
        try:
            with (
                child_ranks(self.trainer, on_loss=self._record_failure),
                explained_failures(experiment.plan, self.folder.path, passes_given),
                misconfiguration_as_input_error(),
            ):
                return self._fit(checkpoint if resumed else None)
        except BaseException as error:
            self._record_failure(error)
            raise

    def _fit(self, checkpoint: str | None) -> int:
        task, data = self.experiment.task, self.experiment.feed.module
        try:
            self.trainer.fit(task, datamodule=data, ckpt_path=checkpoint)
            self._checkpointer.writer.wait()  # the features come from last.ckpt
            if not self._trained:
                finishing.repeat_train_end(self.folder, self.experiment)
            self._end("done", self._early_stop(), transitions=self._finish())
        except InterruptedRun as stop:
            if not stop.signal_number:
                self._end("interrupted", "trainer.max_time was reached")
                return 0
            self._end("interrupted")
            return 128 + stop.signal_number
        except DivergedError as error:
            self._end("diverged", str(error), steps=error.step)
            self.trainer.strategy.barrier()  # a launcher may kill rank 0 once another rank exits
            return _EXIT_STATUS["diverged"]
        return 0

    def _record_failure(self, error: BaseException) -> None:
        if self.result:  # the run had ended already
            return
        # Lightning turns a second Ctrl-C into an exit.
        by_user = any(isinstance(e, KeyboardInterrupt) for e in (error, error.__context__))
        with suppress(Exception):  # on a full disk, the first error is the one to show
            self._checkpointer.writer.wait()
        with suppress(OSError):
            self._end("interrupted" if by_user else "failed", f"{type(error).__name__}: {error}")

    def _warn_of_changed_files(self, stored: dict[str, Any]) -> None:
        """Not a refusal: the edit may be to another class, and a pre-empted run must go on."""
        if not self.trainer.is_global_zero:
            return
        warn_if_source_changed(stored["init_from"])
        if edited := listed(edited_since(stored, self.folder, self.record.source)):
            warnings.warn(
                f"{edited} has been edited since this run began; to train the new code from the "
                "start, add --new_if_edited true or choose another --run_dir",
                stacklevel=1,
            )

    def _defer_signals(self, *args: Any, **kwargs: Any) -> None:
        """Several ranks do so once they have met, so that a wait for one can be ended."""
        self._held.enter_context(deferred_signals(self._stop))

    def _warm_start(self) -> None:
        experiment = self.experiment
        if experiment.config["init_from"] is None:
            return
        path = Path(experiment.config["init_from"]).expanduser()
        try:
            source = read_checkpoint(path)
            report = warm_start(experiment.task, experiment.feed.data, source, path)
            experiment.feed.data.recall(source["orthores"]["memory"])
        except InputError as error:
            raise InputError(f"init_from: {error}") from error
        self.record.init_from = report
        self._notes.append(f"Loaded {report['loaded']} tensors from {path}.")
        for name, reason in report["not_loaded"].items():
            self._notes.append(f"  not loaded: {name} ({reason})")

    def _prepare(self) -> bool:
        """Bring the data and the folder to the point where training goes on."""
        experiment, folder, record = self.experiment, self.folder, self.record
        checkpoint = resuming.resume_point(
            folder, experiment, may_write=self.trainer.is_global_zero
        )
        stored = checkpoint["orthores"] if checkpoint else {}
        if checkpoint:
            if not experiment.hardware.sharded:
                with_shards(folder.last, checkpoint, "optimizer")
            record.continue_from(checkpoint)
            self._warn_of_changed_files(stored)
            experiment.feed.data.recall(stored["memory"])
            self.objects.continue_wandb(stored["wandb_id"])
            changes = resuming.adapt_checkpoint(checkpoint, experiment)
            if not stored["finished"]:
                changes += record.go_on_with_source()
            record.changes += changes
            self._checkpoint_io.resumed = checkpoint
            self._notes += [
                f"Continuing from step {record.saved_step} of {experiment.length.steps}.",
                *changes,
            ]
        if self.trainer.is_global_zero:
            for place in folder.path, folder.checkpoints, folder.source:
                remove_partial_files(place)
            for place in folder.checkpoints, folder.extra_checkpoints:
                remove_abandoned_shards(place)
            write_source(folder.source, record.source, record.sources[0])
            record.write_result("running")
            folder.features.unlink(missing_ok=True)  # of the weights before an extension
            write_text(folder.config, stored_yaml(record.config))
            sizes, checksums = stored.get("log_sizes", {}), stored.get("log_checksums", {})
            rewind_logs(folder, sizes, checksums, record.saved_step)
            experiment.stream.recall(finishing.read_stream_norms(folder))
        self._notes += [
            *experiment.summary.notes,
            *experiment.feed.notes,
            f"Run folder: {folder.path}",
        ]
        return checkpoint is not None

    def _on_fit_start(self, trainer: Trainer, task: Any) -> None:
        if task._driver.length is None:
            raise InputError(
                f"{type(task).__name__}.configure_optimizers must call super(), or the run would "
                "not follow its config; choose the optimizer, its groups and the schedule there"
            )
        self._notes += self.record.count_flops()
        self._compiles = wants_compiling(task, self.experiment.length.steps)
        if trainer.is_global_zero:
            hardware, step = self.experiment.hardware, self.record.saved_step
            say(opening_line(hardware, self.experiment.plan, compiled=self._compiles))
            say("\n".join([*idle_hardware(hardware), *self._notes]))
            record_launch(
                self.folder,
                self.args,
                hardware,
                step=step,
                compiled=self._compiles,
                source=self.record.source.id,
            )
            identity = self.record.identity
            for logger in trainer.loggers:
                logger.log_hyperparams(identity.defaults | identity.settings)

    def _on_train_start(self, trainer: Trainer, task: Any) -> None:
        """A checkpoint holds its next step's learning rate, which an extension changes."""
        self._trained = True
        for config in trainer.lr_scheduler_configs if self.experiment.config["extend"] else ():
            if isinstance(scheduler := config.scheduler, LambdaLR):
                parts = scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas
                for group, peak, factor in zip(*parts, strict=True):
                    group["lr"] = peak * factor(scheduler.last_epoch)

    def _after_compiling(self, trainer: Trainer, task: Any, *args: Any) -> None:
        """The first batch has been through the check, which may have ruled compiling out."""
        if self._compiles:
            self._compiles = False
            reset_peak_memory(self.experiment.hardware.device)  # the check holds a copy
            if trainer.is_global_zero and not task.compiled:
                self.folder.amend_launch(compiled=False)

    def _early_stop(self) -> str | None:
        step, per_epoch = self.trainer.global_step, self.experiment.length.steps_per_epoch
        if step >= self._last_step:
            return None
        switches = (part for part in walk(self.experiment.task.policy) if isinstance(part, Switch))
        missed = [switch for switch in switches if switch.first_step(per_epoch) >= step]
        if not missed:
            return "a callback ended it early"
        first = min(missed, key=lambda switch: switch.first_step(per_epoch))
        return f"a callback ended it early, before the Switch at {first.moment}"

    def _finish(self) -> dict[str, Any]:
        is_first = self.trainer.is_global_zero
        if self.record.validations and (is_first or self.experiment.hardware.sharded):
            rows = int(self.record.validations[-1]["samples"])
            finishing.store_features(self.folder, self.experiment, rows)
        if not is_first:
            return {}
        points = TransitionMarks(finishing.read_stream_norms(self.folder)).finish(self.trainer)
        return {site: asdict(point) if point else None for site, point in points.items()}

    def _end(self, status: str, error: str | None = None, **more: Any) -> None:
        if self.trainer.is_global_zero:
            self._checkpointer.writer.wait()
            self.result = self.record.write_result(status, error, **more)

    def _say(self, line: str) -> None:
        if self.trainer.is_global_zero:
            say(line)

    def _build_trainer(self) -> Trainer:
        experiment, objects = self.experiment, self.objects
        options, plan = experiment.config["trainer"], experiment.plan
        sites = site_rules(experiment.task.net)
        objects.check_monitors(experiment.task, sites)
        objects.place_checkpoints(self.folder)

        interval = options["val_check_interval"]
        if isinstance(interval, float):
            interval = max(1, int(interval * plan.steps_per_epoch))
        counter = StepCounter(self._last_step, interval, plan.steps_per_epoch)
        self._checkpointer = Checkpointer(
            self.record,
            counter,
            self._monitor,
            objects,
            stop=self._stop,
            every_seconds=60 * experiment.config["checkpoint"]["every_minutes"],
            time_limit=time_limit(options),
        )
        on_setup = self._defer_signals if experiment.hardware.world_size > 1 else None
        starting = LambdaCallback(
            setup=on_setup,
            on_fit_start=self._on_fit_start,
            on_train_start=self._on_train_start,
            on_before_backward=self._after_compiling,
        )
        callbacks = [starting, counter, self._monitor, *objects.callbacks]
        callbacks += [experiment.stream, self._checkpointer]
        has_bar = any(isinstance(callback, ProgressBar) for callback in objects.callbacks)
        if options["enable_progress_bar"] is not False and not has_bar:
            callbacks.append(RunProgress(experiment.length, self._monitor))
        loggers: list[Logger] = [TableLogger(self.folder, sites), *objects.loggers]
        if objects.tensorboard:
            loggers.insert(0, BoardLogger(self.folder, experiment.task.scores))

        few_batches = int(options["fast_dev_run"]) or options["overfit_batches"]
        own = {
            "callbacks": callbacks,
            "logger": loggers,
            "profiler": objects.profiler,
            # The run counts in optimizer steps, and the Trainer in batches.
            "max_epochs": experiment.length.epochs,
            "max_steps": -1,
            "max_time": None,
            "fast_dev_run": False,
            "val_check_interval": 1 if interval else None,
            "check_val_every_n_epoch": None
            if interval
            else options["check_val_every_n_epoch"] or 1,
            "accumulate_grad_batches": plan.accumulation,
            "limit_val_batches": few_batches or options["limit_val_batches"],
            **experiment.feed.epoch_limits(plan),
            "use_distributed_sampler": not experiment.feed.shares_itself,
            # Under SLURM, Lightning would resume from any hpc_ckpt_*.ckpt in a shared root.
            "default_root_dir": self.folder.path,
        }
        on_gpu = experiment.hardware.device.type == "cuda"
        undecided = options["benchmark"] is None and not options["deterministic"]
        if on_gpu and undecided and experiment.feed.keeps_shape:
            own["benchmark"] = True
        if experiment.hardware.sharded:
            refuse_what_would_differ(experiment.task, experiment.hardware.precision, callbacks)
            own |= {"strategy": ShardedStrategy(), "inference_mode": False}
        return build_trainer(experiment.hardware, plugins=[self._checkpoint_io], **options | own)
