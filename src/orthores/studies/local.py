"""Runs on this machine, several at a time, each with its share of the GPUs and cores."""

import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from orthores.data.batch_loader import CORES_VARIABLE, SHARED_VARIABLE, usable_cores
from orthores.errors import InputError
from orthores.storage.run_folder import RunFolder
from orthores.studies.console import SweepConsole
from orthores.studies.plan import PlannedRun
from orthores.studies.tethered import Worker, describe_exit

_POLL_SECONDS = 0.05


@dataclass
class _Job:
    run: PlannedRun
    worker: Worker
    gpus: list[str]


def visible_gpus() -> list[str]:
    """The names by which CUDA_VISIBLE_DEVICES knows this process's GPUs."""
    import torch

    count = torch.cuda.device_count()
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return names.split(",")[:count] if names else [str(index) for index in range(count)]


def default_jobs(runs: list[PlannedRun], gpus: Sequence[str]) -> int:
    return max(1, len(gpus) // max(map(_device_count, runs)))


@contextmanager
def idle_workers() -> Iterator[list[Worker]]:
    """A place for `run_locally` to keep its workers between calls."""
    idle: list[Worker] = []
    try:
        yield idle
    finally:
        for worker in idle:
            worker.close()


def run_locally(
    runs: list[PlannedRun],
    *,
    program: Sequence[str],
    jobs: int | None,
    gpus: Sequence[str],
    idle: list[Worker],
) -> int:
    """Run them all, with the words `program` before each command.

    Returns the signal that stopped the sweep, or 0.
    """
    # Not capped by the runs that are left: it decides their threads, and so their rounding.
    jobs = jobs or default_jobs(runs, gpus)
    waiting, progress = list(runs), SweepConsole(runs)
    active: list[_Job] = []
    with _caught_signals() as caught:
        try:
            while not caught and (waiting or active):
                # A run that outlived an earlier sweep keeps its place until it has saved.
                upcoming = waiting[:jobs]
                busy = [run for run in upcoming if RunFolder(run.folder).is_live()]
                progress.wait_for(busy)
                free = [run for run in upcoming if run not in busy]
                for run in free[: max(0, jobs - len(active) - len(busy))]:
                    waiting.remove(run)
                    share = _least_busy(gpus, active)[: _device_count(run)] if jobs > 1 else []
                    progress.start(run, f" on GPU {','.join(share)}" if share else "")
                    env = _environment(run, share, jobs)
                    if _must_share(run, env, min(jobs, len(runs)), gpus):
                        env[SHARED_VARIABLE] = "1"
                    active.append(_Job(run, _worker_on(run, program, env, idle), share))
                _collect(active, idle, progress)
        finally:
            _stop(active, idle, progress, caught)
            progress.close()
    return caught[0] if caught else 0


def _worker_on(
    run: PlannedRun, program: Sequence[str], env: dict[str, str], idle: list[Worker]
) -> Worker:
    """Libraries read their threads and GPUs when they are imported, so `env` must be the same."""
    for worker in idle:
        if worker.env == env and worker.process.poll() is None:
            idle.remove(worker)
            worker.send(run.command, run.log.absolute())
            return worker
    if idle:  # so that there are never more workers than jobs
        idle.pop(0).close()
    return Worker([*program, *run.command], run.log, env)


def _device_count(run: PlannedRun) -> int:
    return run.settings.get("plan.world_size") or 1


def _least_busy(gpus: Sequence[str], active: list[_Job]) -> list[str]:
    return sorted(gpus, key=lambda gpu: sum(gpu in job.gpus for job in active))


def _environment(run: PlannedRun, gpus: list[str], jobs: int) -> dict[str, str]:
    env, processes = dict(os.environ), jobs * _device_count(run)
    if gpus:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    cores = usable_cores()
    share = str(max(1, cores // processes))
    if (threads := _earlier_threads(run)) and threads <= cores:
        env.setdefault("OMP_NUM_THREADS", str(threads))
    elif processes > 1:
        env.setdefault("OMP_NUM_THREADS", share)
    if jobs > 1:  # bounds the run's loading workers
        env.setdefault(CORES_VARIABLE, share)
    return env


def _must_share(run: PlannedRun, env: dict[str, str], jobs: int, gpus: Sequence[str]) -> bool:
    processes, threads = jobs * _device_count(run), env.get("OMP_NUM_THREADS", "1")
    if gpus:
        return jobs > 1 and processes > len(gpus)
    return jobs > 1 and processes * int(threads.partition(",")[0] or 1) > usable_cores()


def _earlier_threads(run: PlannedRun) -> int | None:
    """A run goes on with the threads that it had, whatever --jobs is now."""
    folder = RunFolder(run.folder)
    try:
        return folder.read_launches()[-1]["hardware"]["threads"] if folder.last.exists() else None
    except (InputError, LookupError):  # fit says so if the list is damaged
        return None


def _collect(active: list[_Job], idle: list[Worker], progress: SweepConsole) -> None:
    time.sleep(_POLL_SECONDS)
    for job in list(active):
        if (code := job.worker.poll()) is not None:
            active.remove(job)
            idle.append(job.worker)
            progress.end(job.run, describe_exit(code))
    progress.refresh([job.run for job in active])


def _stop(
    active: list[_Job], idle: list[Worker], progress: SweepConsole, caught: list[int]
) -> None:
    for job in active:
        job.worker.process.terminate()
    if active:
        progress.stop()
    while active:
        if signal.SIGINT in caught[1:]:
            for job in active:
                job.worker.kill()
        _collect(active, idle, progress)


@contextmanager
def _caught_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    stops = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1")]
    previous = {
        number: signal.signal(number, lambda received, _: caught.append(received))
        for number in stops
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
