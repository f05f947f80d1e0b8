"""What a machine does to a run, each as one message that says what to do.

torch raises most of these as a bare RuntimeError, so they are known by their text.
"""

import re
import shlex
import signal
import traceback
from pathlib import Path

import torch

from orthores.data.plan import BatchPlan, nearest_workable_batch
from orthores.errors import InputError

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED")
_LOST_WORKER = re.compile(r"DataLoader worker \(pid.*(is killed|exited unexpectedly)")
_NO_SHARED_MEMORY = re.compile(  # Triton and NCCL have a shared memory of their own
    r"workers are out of shared memory|shared memory ?\(shm\)|(file|object) </torch_"
)
_LOST_CONTACT = re.compile(r"(closed|reset) by peer|remote process exited|gloo.*Broken pipe")
_ONE_VALUE = re.compile(r"Expected more than 1 value per channel")
_SHARD_AS_WHOLE = re.compile(r"mixed torch.Tensor and DTensor")
_GO_ON = "The same command continues from the last checkpoint."


class MachineFailure(OSError):
    """The machine failed the run. The command line shows it without a traceback."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or _says(error, _OUT_OF_MEMORY)


def is_lost_contact(error: BaseException) -> bool:
    return _says(error, _LOST_CONTACT) and not _says(error, _LOST_WORKER)


def rank_lost(rank: int | None = None, status: int = 0) -> MachineFailure:
    """`status` is the rank's exit status, which is negative for a signal."""
    if status > 0:
        return MachineFailure(f"rank {rank} failed with the error above")
    what = "another rank has failed or was killed"
    if rank is not None:
        what = f"rank {rank} was killed by {signal.Signals(-status).name}"
    return MachineFailure(
        f"{what}. If it printed no error, the usual cause is too little host memory: ask for "
        f"more, or lower data.num_workers. {_GO_ON}"
    )


def explained_failure(
    error: BaseException, plan: BatchPlan, folder: Path, passes_given: bool
) -> Exception | None:
    """The message for `error`, if it is of a known kind.

    `passes_given` says that trainer.accumulate_grad_batches sets the device batch.
    """
    if _says(error, _NO_SHARED_MEMORY):
        return MachineFailure(
            "the data loading workers ran out of shared memory. Enlarge /dev/shm (in Docker, "
            f"with --shm-size), or lower data.num_workers. {_GO_ON}"
        )
    if _says(error, _LOST_WORKER):
        return MachineFailure(
            "a data loading worker was killed. The usual cause is too little host memory: ask "
            f"for more, or lower data.num_workers. {_GO_ON}"
        )
    if is_out_of_memory(error):
        return MachineFailure(_memory_advice(plan, folder, passes_given))
    if plan.device_batch == 1 and _says(error, _ONE_VALUE):
        return InputError(_batch_norm_advice(plan), key="data.batch_size")
    if _says(error, _SHARD_AS_WHOLE):
        return InputError(
            "trainer.strategy fsdp: a weight was used where each rank has only a shard of it. "
            "A task must call the network itself, and a block its layers, and not read their "
            f"weights. It was used at {_last_own_line(error)}"
        )
    return None


def _last_own_line(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    frame = next(f for f in reversed(frames) if not f.filename.startswith(torch.__path__[0]))
    return f"{frame.filename}:{frame.lineno}"


def _memory_advice(plan: BatchPlan, folder: Path, passes_given: bool) -> str:
    if plan.device_batch == 1:
        return (
            "out of memory with one example at a time. Try --model.checkpointing true, "
            "--trainer.strategy fsdp on several devices, a smaller model, or a device that no "
            "other program is using."
        )
    share = plan.device_batch * plan.accumulation
    smaller = max(n for n in range(1, plan.device_batch // 2 + 1) if share % n == 0)
    flag = f"--data.max_device_batch {smaller}"
    if passes_given:
        flag = f"--trainer.accumulate_grad_batches {share // smaller}"
    return (
        f"out of memory with {plan.device_batch} examples at a time. To go on with the same "
        f"global batch, add {flag} --run_dir {shlex.quote(str(folder))}"
    )


def _batch_norm_advice(plan: BatchPlan) -> str:
    workable = nearest_workable_batch(plan.global_batch, plan.world_size, max_device_batch=2)
    return (
        f"data.batch_size: {plan.global_batch} gives passes of one example, which this network's "
        f"BatchNorm cannot normalise; use {workable}, with a data.max_device_batch of at least 2"
    )


def _says(error: BaseException | None, pattern: re.Pattern[str]) -> bool:
    """Also an error that this one was raised from. Ours quote the user, and are left alone."""
    if error is None or isinstance(error, InputError | MachineFailure):
        return False
    from_torch = isinstance(error, RuntimeError | ValueError) and pattern.search(str(error))
    return bool(from_torch) or _says(error.__cause__ or error.__context__, pattern)
