"""Signals only set a flag. The ranks act on it together, at the end of a step."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from types import FrameType

_STOP_SIGNALS = [getattr(signal, n) for n in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, n)]
# Set for the ranks that `--trainer.devices N` starts.
PARENT_VARIABLE = "ORTHORES_PARENT_PID"
_PARENT_KILLED = (
    "error: rank 0 was killed. The usual cause is too little host memory: ask for more, or lower "
    "data.num_workers. The same command continues from the last checkpoint."
)


@dataclass
class StopRequest:
    signal_number: int = 0


@contextmanager
def deferred_signals(request: StopRequest) -> Iterator[None]:
    """Record stop signals in place of dying of them. A second Ctrl-C stops at once."""

    def record(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT == request.signal_number and "RANK" not in os.environ:
            raise KeyboardInterrupt  # not under torchrun, which repeats the terminal's signal
        request.signal_number = request.signal_number or number

    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, record) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def is_child_rank() -> bool:
    return "LOCAL_RANK" in os.environ and os.environ.get(PARENT_VARIABLE, "") not in (
        "",
        str(os.getpid()),
    )


@cache
def follow_parent() -> None:
    """In a child rank: leave start-up signals to the parent, and never outlive it."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == int(os.environ[PARENT_VARIABLE]):
            time.sleep(0.5)
        if os.environ["LOCAL_RANK"] == "1":
            with suppress(OSError):
                print(_PARENT_KILLED, file=sys.stderr, flush=True)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
