"""One run as a process of its own, which saves and stops when the process that started it dies.

That process holds the other end of standard input, and the system closes it even after SIGKILL.
A run starts from this file's copy in its sweep's frozen code, so nothing here imports orthores.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path


def start(command: list[str], log: Path, env: Mapping[str, str]) -> subprocess.Popen[bytes]:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,  # the tether
            stdout=file,
            stderr=subprocess.STDOUT,
            env={**env, "PYTHONUNBUFFERED": "1"},
            # Out of the terminal's reach, so that Ctrl-C arrives once, from the sweep.
            start_new_session=True,
        )


def release(process: subprocess.Popen[bytes]) -> None:
    """Close the tether of a process that has ended."""
    if process.stdin:
        process.stdin.close()


def describe_exit(code: int) -> str:
    if code < 0:
        return f"killed by {signal.Signals(-code).name}"
    return f"exit status {code}"


def _stop_at_the_end_of(pipe: int) -> None:
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


class _FrozenFinder:
    """Has each module of the frozen code read from its copy."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._origins = folder, json.loads((folder / "origins.json").read_bytes())

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._origins:
            return None
        origin, copy = self._origins[name], self._folder.joinpath(*name.split("."))
        is_package = Path(origin).stem == "__init__"
        copy = copy / "__init__.py" if is_package else copy.with_suffix(".py")
        return spec_from_file_location(name, origin, loader=SourceFileLoader(name, str(copy)))


if __name__ in ("__main__", "__mp_main__"):  # the second is a loader's worker that imports anew
    sys.meta_path.insert(0, _FrozenFinder(Path(__file__).parents[2]))

if __name__ == "__main__":
    sys.path.insert(0, os.getcwd())  # noqa: PTH109
    if "ORTHORES_PARENT_PID" not in os.environ:  # a run's further ranks follow its first
        threading.Thread(target=_stop_at_the_end_of, args=[os.dup(0)], daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a prompt would wait for ever
    sys.exit(importlib.import_module("orthores.cli").main())
