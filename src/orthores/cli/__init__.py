"""The command line. `python train.py`, `orthores` and `python -m orthores` are one program."""

import gc
import importlib
import logging
import os
import select
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from types import ModuleType

import orthores
from orthores.errors import InputError
from orthores.runs.signals import follow_parent, is_child_rank

__all__ = ["main"]

# Command: its module and function, and its line of help. A module is imported only when it runs.
_COMMANDS = {
    "fit": ("fit.main", "Train a model, or continue the same run."),
    "validate": ("evaluate.validate", "Score a checkpoint on the validation split."),
    "test": ("evaluate.test", "Score a checkpoint on the test split."),
    "predict": ("predict.main", "Name the most likely classes of image files."),
    "generate": ("generate.main", "Continue a prompt with a language model."),
    "lm-eval": ("lm_eval.main", "Score a language model on downstream tasks."),
    "inspect": ("inspect.main", "Measure what each site of a finished model does."),
    "describe": ("describe.main", "Show a config's parameters, FLOPs, sites and steps."),
    "check-data": ("check_data.main", "Count the examples, and list the unreadable ones."),
    "doctor": ("doctor.main", "Check that this machine trains correctly, and how fast."),
    "sweep": ("sweep.main", "Run a study: arms times seeds, then its report."),
    "status": ("report.status", "Show each run's state, step, latest score and time left."),
    "report": ("report.report", "Make figures and tables from a folder of runs."),
    "figure": ("report.figure", "Draw one figure of chosen arms and blocks, at a paper's size."),
    "table": ("report.table", "Write one table of chosen columns, for a paper."),
    "export": ("export.main", "Write a checkpoint as safetensors, and optionally ONNX."),
}
_LOG_LEVELS = {
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
    "lightning.pytorch.profilers": logging.INFO,  # their reports
}
# Advice from Lightning that does not hold for these loaders, loggers and launchers.
_MISPLACED_ADVICE = (
    ".*does not have many workers",
    ".*dataloader is not resumable",
    ".*smaller than the logging interval",
    ".*`srun` command is available",
    ".*to make sure each sample gets evaluated exactly once",
    ".*sync_dist=True",
    ".*LeafSpec",
    ".*in eval mode at the start of training",  # as a frozen teacher should be
    # A 1x1 kernel is the same bytes in either layout.
    r"(?s)Grad strides do not match bucket view.*grad.sizes\(\) = \[\d+, \d+, 1, 1\]",
)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 failed, 2 bad input, 3 diverged, 128+signal."""
    try:
        try:
            return _run(*(list(sys.argv[1:] if argv is None else argv) or ["--help"]))
        finally:
            sys.stdout.flush()  # here, since Python would complain of a closed pipe at exit
    except (InputError, OSError) as error:
        if isinstance(error, BrokenPipeError) and _nobody_reads_output():  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}" if named else error  # type: ignore[union-attr]
        print(f"error: {message}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130


def _run(command: str, *args: str) -> int:
    if command in ("-h", "--help", "--version"):
        print(orthores.__version__ if command == "--version" else _usage())
        return 0
    if is_child_rank():
        follow_parent()
    # So that `class_path: my_rule.Clipped` finds my_rule.py however the program was started.
    if (here := os.getcwd()) not in sys.path:  # noqa: PTH109
        sys.path.append(here)
    if command not in _COMMANDS:
        raise InputError(f"unknown command {command!r}; choose from {', '.join(_COMMANDS)}")
    module, function = _COMMANDS[command][0].split(".")
    run = getattr(_import_quickly(f"orthores.cli.{module}"), function)
    with plain_messages():
        return run(list(args))


def _import_quickly(name: str) -> ModuleType:
    """What torch and Lightning import lives to the end, so searching it for garbage is waste."""
    if "torch" in sys.modules or not gc.isenabled():  # a host program manages its own memory
        return importlib.import_module(name)
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _nobody_reads_output() -> bool:
    """Another pipe may have broken, such as a worker's, and that is a failure."""
    if not hasattr(select, "poll"):
        return True
    output = select.poll()
    with suppress(OSError):  # a notebook's output has no descriptor
        output.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return bool(output.poll(0))


def _usage() -> str:
    commands = "\n".join(f"  {name:<12}{text}" for name, (_, text) in _COMMANDS.items())
    return (
        "Train and study networks with the orthogonal residual update.\n\n"
        f"usage: python train.py COMMAND [options]\n\n{commands}\n\n"
        "`COMMAND --help` explains every option. To begin:\n"
        "  python train.py fit --config configs/quickstart.yaml"
    )


@contextmanager
def plain_messages() -> Iterator[None]:
    """Without Lightning's banners and misplaced advice, and with warnings as plain lines."""
    levels = {logging.getLogger(name): level for name, level in _LOG_LEVELS.items()}
    former_levels, former_format = {log: log.level for log in levels}, warnings.formatwarning
    for log, level in levels.items():
        log.setLevel(level)
    warnings.formatwarning = lambda message, *args, **kwargs: f"warning: {message}\n"
    try:
        with warnings.catch_warnings():
            for pattern in _MISPLACED_ADVICE:
                warnings.filterwarnings("ignore", pattern)
            yield
    finally:
        warnings.formatwarning = former_format
        for log, level in former_levels.items():
            log.setLevel(level)
