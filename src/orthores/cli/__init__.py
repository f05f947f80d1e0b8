"""The command line. `python train.py`, `orthores` and `python -m orthores` are one program."""

import gc
import importlib
import os
import select
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from orthores.errors import InputError, plain_messages
from orthores.runs.signals import follow_parent, is_child_rank
from orthores.version import VERSION

__all__ = ["main"]

# Command: its module and function, and its line of help. A module is imported only when it runs.
_COMMANDS = {
    "fit": ("fit.main", "Train a model, or continue the same run."),
    "validate": ("evaluate.validate", "Score a checkpoint on the validation split."),
    "test": ("evaluate.test", "Score a checkpoint on the test split."),
    "features": ("features.main", "Save a classifier's features; score a k-NN, a probe and more."),
    "predict": ("predict.main", "Name the most likely classes of image files."),
    "generate": ("generate.main", "Continue a prompt with a language model."),
    "lm-eval": ("lm_eval.main", "Score a language model on downstream tasks."),
    "inspect": ("inspect.main", "Measure what each site of a finished model does."),
    "describe": ("describe.main", "Show a config's parameters, FLOPs, sites and steps."),
    "check-data": ("check_data.main", "Count the examples, and list the unreadable ones."),
    "doctor": ("doctor.main", "Check that this machine trains correctly, and how fast."),
    "compare": ("compare.main", "Tune rules and the linear one, and say which is better."),
    "sweep": ("sweep.main", "Run a study: arms times seeds, then its report."),
    "status": ("report.status", "Show each run's state, step, latest score and time left."),
    "report": ("report.report", "Make figures and tables from a folder of runs."),
    "figure": ("report.figure", "Draw one figure of chosen arms and blocks, at a paper's size."),
    "table": ("report.table", "Write one table of chosen columns, for a paper."),
    "export": ("export.main", "Write a checkpoint as safetensors, and optionally ONNX."),
}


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
        print(VERSION if command == "--version" else _usage())
        return 0
    if is_child_rank():
        follow_parent()
    # So that `my_rule.Clipped` finds my_rule.py however the program was started.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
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
