"""Errors and warnings as a user sees them: one message each, without a traceback."""

import logging
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

__all__ = ["InputError"]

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


class InputError(ValueError):
    """A setting or a file is wrong. The message names it and the cause.

    Args:
        key: The option at fault, so that the config file that set it can be named too. A message
            that starts with the option's dotted key needs none.
    """

    def __init__(self, *args: object, key: str | None = None) -> None:
        super().__init__(*args)
        self.key = key


class DamagedFile(InputError):
    """A stored file is not as it was written."""


def choose_from(name: object, choices: Collection[str]) -> str:
    """The advice for an unknown name."""
    for choice in choices:
        if choice.casefold() == str(name).casefold():
            return f"letter case matters, so write {choice}"
    return f"choose from {', '.join(choices)}, or give your own as module.Class"


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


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


def require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, Sequence):
            raise InputError(f"{name} must be a number, not {size}", key=name)
        if size < 1:
            raise InputError(f"{name} must be 1 or more, not {size}", key=name)


def require_rate(**rates: float) -> None:
    for name, rate in rates.items():
        if not 0 <= rate < 1:
            raise InputError(f"{name} must be at least 0 and below 1, not {rate}", key=name)


def require_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}", key=name)
