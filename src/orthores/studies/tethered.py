"""A run as a process of its own, which saves and stops when the process that started it dies.

That process holds the other end of standard input, and the system closes it even after SIGKILL.
A `Worker` imports the libraries once, and forks such a process for each run that it is sent.
A run starts from this file's copy in its sweep's frozen code, so only that copy is imported.
"""

import atexit
import gc
import importlib
import json
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path

_STATUS_PIPE = "ORTHORES_STATUS_PIPE"  # the descriptor on which a worker says how each run ended
# The command, and what it would go on to import in each run.
_PRELOADED = ("orthores.cli.fit", "jsonargparse")


def start(
    command: list[str], log: Path, env: Mapping[str, str], pass_fds: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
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
            pass_fds=pass_fds,
        )


def release(process: subprocess.Popen[bytes]) -> None:
    """Close the tether of a process that has ended."""
    if process.stdin:
        process.stdin.close()


class Worker:
    """Takes one run at a time. Where forking is unsafe, it takes one run and ends with it."""

    def __init__(self, command: list[str], log: Path, env: Mapping[str, str]) -> None:
        self.env, self._statuses = env, None
        if sys.platform == "linux":
            self._statuses, pipe = os.pipe()
            self.process = start(command, log, {**env, _STATUS_PIPE: str(pipe)}, [pipe])
            os.close(pipe)
        else:
            self.process = start(command, log, env)

    def send(self, words: list[str], log: Path) -> None:
        """Start a further run."""
        log.parent.mkdir(parents=True, exist_ok=True)
        assert self.process.stdin
        with suppress(BrokenPipeError):  # `poll` then tells how the worker has ended
            os.write(self.process.stdin.fileno(), json.dumps([words, str(log)]).encode() + b"\n")

    def poll(self) -> int | None:
        """The run's exit status, once it has one."""
        has_news = self._statuses and select.select([self._statuses], [], [], 0)[0]
        status = os.read(has_news[0], 16) if has_news else b""
        return int(status) if status else self.process.poll()

    def kill(self) -> None:
        if self._statuses is None:
            self.process.kill()
        else:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # the run is in the worker's group

    def close(self) -> None:
        release(self.process)
        self.process.wait()
        if self._statuses is not None:
            os.close(self._statuses)


def describe_exit(code: int) -> str:
    if code < 0:
        return f"killed by {signal.Signals(-code).name}"
    return f"exit status {code}"


def _stop_at_the_end_of(pipe: int) -> None:
    os.read(pipe, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _serve(statuses: int) -> None:
    """Returns in each run's new process, with that run's arguments and log in place."""
    gc.disable()  # what is imported lives to the end, and a collection would copy its pages
    for name in _PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    while _forks_can_use_gpus():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # until it can be passed on
        run = os.fork()
        if run:
            signal.signal(signal.SIGTERM, lambda number, _, run=run: os.kill(run, number))  # type: ignore[misc]
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        if not run:
            break
        os.waitid(os.P_PID, run, os.WEXITED | os.WNOWAIT)  # its id stays taken until the next line
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with suppress(BrokenPipeError):
            os.write(statuses, b"%d" % os.waitstatus_to_exitcode(os.waitpid(run, 0)[1]))
        if not (request := sys.stdin.buffer.readline()):
            os._exit(0)
        sys.argv[1:], log = json.loads(request)
        with Path(log).open("ab") as file:
            for stream in 1, 2:
                os.dup2(file.fileno(), stream)
    os.close(statuses)


@cache
def _forks_can_use_gpus() -> bool:
    """They cannot if a library has started CUDA while it was imported."""
    torch = sys.modules["torch"]
    if not torch.cuda.device_count():
        return True
    trial = multiprocessing.get_context("fork").Process(target=torch.cuda.init)
    trial.start()
    trial.join()
    return trial.exitcode == 0


def _end_quickly(returned: list[int], preloaded: set[str]) -> None:
    """The last step at exit. Taking the libraries apart would last longer than a run's start."""
    if returned:
        for name in sys.modules.keys() - preloaded:  # so that files which they hold are closed
            getattr(sys.modules[name], "__dict__", {}).clear()
        gc.collect()
        os._exit(returned[0])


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
    returned: list[int] = []
    if _STATUS_PIPE in os.environ:
        preloaded: set[str] = set()
        atexit.register(_end_quickly, returned, preloaded)  # before all others, so that it is last
        _serve(int(os.environ.pop(_STATUS_PIPE)))
        preloaded.update(sys.modules)
    if "ORTHORES_PARENT_PID" not in os.environ:  # a run's further ranks follow its first
        threading.Thread(target=_stop_at_the_end_of, args=[os.dup(0)], daemon=True).start()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or a prompt would wait for ever
    returned.append(importlib.import_module("orthores.cli").main())
    sys.exit(returned[0])
