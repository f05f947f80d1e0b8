"""A DataLoader whose workers leave stopping to the main process.

SLURM and Ctrl-C signal the whole process group. The main process then finishes its step and
saves, and for that it needs its workers alive.
"""

import copy
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from orthores.errors import InputError

CORES_VARIABLE = "ORTHORES_CORES"  # a rank's share, where several runs use one machine
SHARED_VARIABLE = "ORTHORES_SHARED"  # set if that share, or its GPU, serves other runs too
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_STOP_SIGNALS = {
    getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)
}


class _Worker(multiprocessing.Process):
    """Blocks the signals: torch installs a SIGTERM handler that would replace ignoring them."""

    def start(self) -> None:
        self._stop_reader, stop_writer = multiprocessing.Pipe(duplex=False)
        self._owner = os.getpid()
        # Blocked before the fork, so that the worker is deaf from its first instruction.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        # SIGTERM would go unheard. Set on _popen, since multiprocessing's exit calls it directly.
        self._popen.terminate = lambda: stop_writer.send_bytes(b"")  # type: ignore[attr-defined]

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # a fork server passes on no mask
        threading.Thread(target=self._exit_when_unwanted, daemon=True).start()
        super().run()

    def _exit_when_unwanted(self) -> None:
        forked_by_server = multiprocessing.get_start_method() == "forkserver"
        parent = os.getppid() if forked_by_server else self._owner
        while os.getppid() == parent and not self._stop_reader.poll(0.2):
            pass
        os._exit(0)


class _ErrorsAsValues(Dataset[Any]):
    """An error raised in a worker would reach the user with a traceback in its message."""

    def __init__(self, batches: Dataset[Any]) -> None:
        self._batches = batches

    def __getitem__(self, request: Any) -> Any:
        try:
            return self._batches[request]
        except InputError as error:
            return InputError(str(error))


def unchanged(batch: Any) -> Any:
    return batch


class BatchLoader(DataLoader[Any]):
    """Yields `batches[request]` for each request of the sampler."""

    def __init__(
        self, batches: Dataset[Any], sampler: Iterable[Any], *, workers: int, pin_memory: bool
    ) -> None:
        context: Any = None
        if workers and os.name == "posix":
            context = copy.copy(multiprocessing.get_context())
            context.Process = _Worker
        super().__init__(
            _ErrorsAsValues(batches),
            sampler=sampler,
            batch_size=None,
            collate_fn=unchanged,
            num_workers=workers,
            persistent_workers=workers > 0,
            multiprocessing_context=context,
            pin_memory=pin_memory,
            generator=torch.Generator(),  # or each pass would draw from the global generator
        )

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # A generator, so the sampler reads the step only when the first batch is wanted:
        # Lightning calls iter() before it has restored a checkpoint's step.
        for batch in super().__iter__():
            if isinstance(batch, InputError):
                raise batch
            yield batch


def usable_cores() -> int:
    """Those that this process may run on, within a container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):  # no quota is written as `max`
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        return max(1, min(cores, quota // period))
    return cores


def spare_cores(trainer: Trainer | None) -> int:
    """This rank's cores, less the one that trains."""
    cores, variables = usable_cores(), os.environ
    ranks_here = getattr(trainer, "num_devices", 1)
    allotted = int(variables.get("SLURM_CPUS_ON_NODE", cores))
    if isinstance(
        getattr(getattr(trainer, "strategy", None), "cluster_environment", None), SLURMEnvironment
    ):
        # srun may or may not have bound each rank to cores of its own.
        per_rank = min(cores, int(variables.get("SLURM_CPUS_PER_TASK", allotted // ranks_here)))
    else:
        per_rank = min(cores, allotted) // ranks_here
    return max(0, min(per_rank, int(variables.get(CORES_VARIABLE, per_rank))) - 1)


def upload(values: Tensor, device: torch.device) -> Tensor:
    """`values` on `device`. The caller may drop or change the original at once.

    A copy from pageable memory can make the host wait for CUDA, so it goes through pinned memory,
    which PyTorch keeps until the copy is done. Other devices give no such promise (MPS may read
    memory that has been freed), so there the copy blocks.
    """
    if device.type != "cuda":
        return values.to(device)
    if torch.cuda.is_available():  # fake CUDA tensors exist without a driver, which pinning needs
        values = values.contiguous().pin_memory()
    return values.to(device, non_blocking=True)
