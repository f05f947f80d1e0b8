"""`fit`, which the command line, sweeps and notebooks all call, and the Trainer that it uses."""

import os
import signal
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar
from lightning.pytorch.loggers import Logger

from orthores.config.components import built
from orthores.config.layers import COMMAND_LINE, Assignment, last_value, read_files
from orthores.errors import InputError, plain_messages
from orthores.formats.cache import file_digest
from orthores.residual.site import site_rules
from orthores.runs.config import RunConfig, as_list
from orthores.runs.configuring import as_flags, read_config
from orthores.runs.dependencies import Dependencies, find_folder
from orthores.runs.experiment import build_experiment
from orthores.runs.hardware import trainer_on
from orthores.runs.logs import BoardLogger, TableLogger
from orthores.runs.progress import RunProgress, closing_lines, say
from orthores.runs.run import Run
from orthores.runs.sharded_strategy import ShardedStrategy, refuse_what_would_differ
from orthores.runs.signals import follow_parent, is_child_rank
from orthores.storage.run_folder import RunFolder, RunResult
from orthores.storage.versions import Present
from orthores.training.task import Task

_File = str | os.PathLike[str]

_NEWEST = "last"
_USE_INIT_FROM = "to start a new run from its weights, use --init_from"
_ALWAYS_LOGGED = ("train/", "grad_norm/", "progress/", "lr/")


def fit(
    config: RunConfig | _File | Sequence[_File] = (), options: Mapping[str, Any] | None = None
) -> RunResult:
    """Train a run, continue it, or return its result if it has ended.

    A signal makes the run save. Ctrl-C then raises KeyboardInterrupt, and another SystemExit.

    Args:
        config: A config file, or a list of them in which a later one overrides an earlier one.
        options: What flags would set, by dotted keys: `{"model.policy": "Linear"}`.
    """
    with plain_messages():
        config = _as_config(config, options)
        with config.explaining(), open_run(config) as run:
            if run.result is None:
                task, data = run.experiment.task, run.experiment.data.for_trainer()
                trainer = build_trainer(run)
                with run.launched(trainer):
                    trainer.fit(task, datamodule=data, ckpt_path=run.resume_from)
    assert run.result is not None
    return run.result


def _as_config(
    config: RunConfig | _File | Sequence[_File], options: Mapping[str, Any] | None
) -> RunConfig:
    if isinstance(config, RunConfig):
        if options:
            raise InputError("a RunConfig takes no options; give its files, or replace its fields")
        return config
    files = [
        os.fspath(file) for file in ([config] if isinstance(config, str | os.PathLike) else config)
    ]
    if str(Path.cwd()) not in sys.path:  # as on the command line
        sys.path.append(str(Path.cwd()))
    command = f"orthores.fit({files!r}, {dict(options or {})!r})"
    return config_for_fit([*read_files(files), *as_flags(options or {})], command)


def config_for_fit(assignments: Sequence[Assignment], command: str) -> RunConfig:
    """A `ckpt_path` brings the config and the folder of its run, which the rest may override."""
    given = last_value(assignments, "ckpt_path")
    if given in (None, _NEWEST):
        return read_config(assignments, command)
    checkpoint = Path(str(given)).expanduser()
    folder = RunFolder(checkpoint.absolute().parent.parent)
    if not checkpoint.is_file():
        raise InputError(f"--ckpt_path {checkpoint}: no such file")
    if checkpoint.parent.name != folder.checkpoints.name or not folder.config.is_file():
        raise InputError(f"--ckpt_path {checkpoint} is not in a run folder; {_USE_INIT_FROM}")
    place = Assignment("run_dir", str(folder.path), COMMAND_LINE)
    config = read_config([*read_files([folder.config]), place, *assignments], command)
    if checkpoint.resolve() != RunFolder(Path(str(config.run_dir)).expanduser()).last.resolve():
        raise InputError(
            f"--ckpt_path {checkpoint} is not the last checkpoint of the run in {config.run_dir}; "
            f"{_USE_INIT_FROM}"
        )
    return config


@contextmanager
def open_run(config: RunConfig) -> Iterator[Run]:
    """Builds the experiment and finds its folder. Afterwards it says how the run stands."""
    if is_child_rank():
        follow_parent()
    imported_before = frozenset(sys.modules)
    experiment = build_experiment(config)
    dependencies = Dependencies(experiment, imported_before)
    present = Present(
        dependencies.source,
        experiment.settings,
        experiment.data_root,
        dependencies.basis,
        file_digest,
    )
    is_trial = bool(config.trainer.fast_dev_run)
    with ExitStack() as scratch:
        if is_trial:
            folder = RunFolder(scratch.enter_context(tempfile.TemporaryDirectory()))
        else:
            folder = find_folder(experiment, present)
        if config.ckpt_path == _NEWEST and not folder.last.exists():
            raise InputError(f"--ckpt_path last: {folder.last} does not exist; leave the flag out")
        run = Run(experiment, folder, dependencies, present)
        if run.result and run.is_first:
            say("This run has already ended.")
        yield run
        if run.result and run.is_first:
            say(closing_lines(run.result, is_trial=is_trial))
    if run.stop_signal and is_child_rank():  # its parent would take any other status for a loss
        raise SystemExit(0)
    if run.stop_signal == signal.SIGINT:
        raise KeyboardInterrupt
    if run.stop_signal:
        raise SystemExit(128 + run.stop_signal)


def build_trainer(run: Run) -> Trainer:
    experiment, folder = run.experiment, run.folder
    options, plan, sites = (
        experiment.config.trainer,
        experiment.plan,
        site_rules(experiment.task.net),
    )
    own_callbacks = built(options.listed_callbacks, "trainer.callbacks")
    _check_monitors(own_callbacks, experiment.task, sites)
    _place_checkpoints(own_callbacks, folder)
    callbacks = [run, run.counter, run.monitor, *own_callbacks, experiment.stream, run.checkpointer]
    has_bar = any(isinstance(callback, ProgressBar) for callback in own_callbacks)
    if options.enable_progress_bar is not False and not has_bar:
        callbacks.append(RunProgress(experiment.length, run.monitor))
    loggers: list[Logger] = [TableLogger(folder, sites)]
    loggers += built(as_list(options.logger), "trainer.logger")
    if options.logger is not False:  # the tables are a part of the run folder in any case
        loggers.insert(0, BoardLogger(folder, experiment.task.scores))

    by_steps, follows_plan = bool(run.counter.interval), experiment.data.follows_plan
    few_batches = int(options.fast_dev_run) or options.overfit_batches
    batches = plan.steps_per_epoch * plan.accumulation
    own = {
        "callbacks": callbacks,
        "logger": loggers,
        "profiler": built(options.profiler, "trainer.profiler"),
        # The run counts in optimizer steps, and the Trainer in batches.
        "max_epochs": experiment.length.epochs,
        "max_steps": -1,
        "max_time": None,
        "fast_dev_run": False,
        "val_check_interval": 1 if by_steps else None,
        "check_val_every_n_epoch": None if by_steps else options.check_val_every_n_epoch or 1,
        "accumulate_grad_batches": plan.accumulation,
        "limit_val_batches": few_batches or options.limit_val_batches,
        "limit_train_batches": None if follows_plan else batches,
        "overfit_batches": batches if plan.repeats_first_epoch and not follows_plan else 0.0,
        "use_distributed_sampler": not follows_plan,
        # Under SLURM, Lightning would resume from any hpc_ckpt_*.ckpt in a shared root.
        "default_root_dir": folder.path,
    }
    undecided = options.benchmark is None and not options.deterministic
    if experiment.hardware.device.type == "cuda" and undecided and follows_plan:
        own["benchmark"] = True
    if experiment.hardware.sharded:
        refuse_what_would_differ(experiment.task, experiment.hardware.precision, callbacks)
        own |= {"strategy": ShardedStrategy(), "inference_mode": False}
    return trainer_on(experiment.hardware, plugins=[run.checkpoint_io], **vars(options) | own)


def _check_monitors(callbacks: Sequence[Callback], task: Task, sites: Collection[str]) -> None:
    """Before training where that is possible: code of the user's own may log anything."""
    authors = {type(part).__module__.partition(".")[0] for part in (task, *callbacks)}
    if not authors <= {"lightning", "orthores"}:
        return
    scores = [f"val/{name}" for name in dict.fromkeys(["loss", *(s.name for s in task.scores)])]
    for callback in callbacks:
        monitor = getattr(callback, "monitor", None)
        if not isinstance(monitor, str) or monitor in (*scores, "step", "epoch"):
            continue
        is_rate = monitor.startswith("lr-")  # LearningRateMonitor's
        if not (
            monitor.startswith(_ALWAYS_LOGGED) or is_rate or monitor.partition("/")[2] in sites
        ):
            raise InputError(
                f"trainer.callbacks: {type(callback).__name__} monitors {monitor}, which is never "
                f"logged; the scores are logged as {', '.join(scores)}, and you may also monitor "
                "train/loss or STATISTIC/SITE"
            )


def _place_checkpoints(callbacks: Sequence[Callback], folder: RunFolder) -> None:
    """A ModelCheckpoint's default is the run's folder, where it would overwrite last.ckpt."""
    for callback in callbacks:
        if isinstance(callback, ModelCheckpoint):
            callback.dirpath = callback.dirpath or str(folder.extra_checkpoints.resolve())
            if Path(callback.dirpath).resolve() == folder.checkpoints.resolve():
                name = type(callback).__name__
                raise InputError(f"trainer.callbacks: {name} needs a dirpath of its own")
