"""Who starts a run's ranks, how they agree, and how none is left behind."""

import atexit
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from torch import distributed

from orthores.compat import skip_collective_exit
from orthores.errors import InputError
from orthores.runs.failures import MachineFailure, is_lost_contact, rank_lost
from orthores.runs.signals import PARENT_VARIABLE, is_child_rank

_POLL_SECONDS = 0.1
_NOTICE_SECONDS = 3.0  # for this process to notice by itself that a rank has gone
_EXIT_SECONDS = 30.0

_SHELLS = ("sh", "bash", "zsh", "fish", "csh", "tcsh", "ksh")


@dataclass(frozen=True)
class Launcher:
    """`name` is srun or torchrun, or None where this process starts any other ranks itself."""

    name: str | None
    environment: ClusterEnvironment
    ranks_per_node: int = 1
    nodes: int = 1

    @property
    def ranks(self) -> int:
        return self.ranks_per_node * self.nodes


class _JobStep(SLURMEnvironment):
    """Lightning checks the job's variables, which a step with other counts leaves stale."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


def find_launcher() -> Launcher:
    variables = os.environ
    if TorchElasticEnvironment.detect():
        per_node = int(variables["LOCAL_WORLD_SIZE"])
        nodes = int(variables["WORLD_SIZE"]) // per_node
        return Launcher("torchrun", TorchElasticEnvironment(), per_node, nodes)
    if (tasks := _tasks_started_by_srun()) > 1:
        nodes = int(variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_NNODES", "1"))
        spread = variables.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 4(x2),3
        if tasks % nodes or len(set(re.findall(r"(?:^|,)(\d+)", spread))) > 1:
            raise InputError(
                f"srun spread its {tasks} tasks unevenly over {nodes} nodes; ask for them with "
                "--nodes and --ntasks-per-node"
            )
        variables.setdefault("SLURM_NTASKS_PER_NODE", str(tasks // nodes))  # Lightning needs it
        return Launcher("srun", _JobStep(auto_requeue=False), tasks // nodes, nodes)
    if int(variables.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        raise InputError(
            "mpirun's processes would each train alone; use torchrun or srun, or start one "
            "process with --trainer.devices N"
        )
    return Launcher(None, LightningEnvironment())


def idle_slurm_tasks() -> int:
    """The tasks of this job that nobody has started, as in a script or a shell without srun."""
    return int(os.environ.get("SLURM_NTASKS", 1)) - _tasks_started_by_srun()


def _tasks_started_by_srun() -> int:
    """Not by the job's name, as Lightning has it: salloc calls every job `interactive`."""
    variables = os.environ
    outside_a_step = "SLURM_SUBMIT_DIR" in variables and "SLURM_STEP_ID" not in variables
    if outside_a_step or _task_is_a_prompt():
        return 1
    return int(variables.get("SLURM_STEP_NUM_TASKS") or variables.get("SLURM_NTASKS", "1"))


def _task_is_a_prompt() -> bool:
    """`srun --pty bash` counts all its tasks, but a command typed there runs once."""
    with suppress(KeyError, OSError, ValueError):
        command = Path("/proc", os.environ["SLURM_TASK_PID"], "cmdline").read_text()
        program, *words = command.rstrip("\0").split("\0")
        return Path(program).name in _SHELLS and all(word.startswith("-") for word in words)
    return False


class Agreement:
    """Flags that all ranks share through the hosts. Through NCCL, each would wait for its GPU."""

    def __init__(self, world_size: int) -> None:
        self._alone = world_size == 1
        on_hosts = self._alone or distributed.get_backend() == "gloo"
        self._group: Any = None if on_hosts else distributed.new_group(backend="gloo")

    def largest(self, values: Sequence[int]) -> list[int]:
        """Each value's maximum over the ranks. Every rank must call this."""
        if self._alone:
            return list(values)
        shared = torch.tensor(values, dtype=torch.int64)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, group=self._group)
        return shared.tolist()


def in_interactive_session() -> bool:
    """Whether there is no program that other ranks could run, as in a notebook."""
    return hasattr(sys, "ps1") or not hasattr(sys.modules["__main__"], "__file__")


@contextmanager
def child_ranks(
    trainer: Trainer, on_loss: Callable[[MachineFailure], None] = lambda failure: None
) -> Iterator[None]:
    """Start this node's other ranks, unless a launcher has. A rank that dies ends them all.

    Lightning would start them too, but answers a death by killing this process without a word.
    `on_loss` is called if this process has to exit from within a collective.
    """
    children, leaving = _start_children(trainer), threading.Lock()
    if children:
        threading.Thread(target=_watch, args=(children, leaving, on_loss), daemon=True).start()
    try:
        yield
    except BaseException as error:
        skip_collective_exit()
        lost_contact = trainer.world_size > 1 and is_lost_contact(error)
        if lost_contact:
            # A child leaves the report to its parent, which needs a moment to see who died.
            time.sleep(_EXIT_SECONDS if is_child_rank() else 5 * _POLL_SECONDS)
        leaving.acquire()
        failure = _first_loss(children) or rank_lost()
        _kill(children)
        if lost_contact:
            raise failure from error
        raise
    leaving.acquire()


def _start_children(trainer: Trainer) -> list[subprocess.Popen[bytes]]:
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if trainer.world_size == 1 or environment is None or environment.creates_processes_externally:
        return []
    os.environ.update(  # LOCAL_RANK also tells Lightning that the ranks have been started
        {
            "MASTER_ADDR": environment.main_address,
            "MASTER_PORT": str(environment.main_port),
            "NODE_RANK": str(environment.node_rank()),
            "WORLD_SIZE": str(trainer.world_size),
            "LOCAL_RANK": "0",
            PARENT_VARIABLE: str(os.getpid()),
        }
    )
    command = [sys.executable, *sys.orig_argv[1:]]
    children = [
        subprocess.Popen(command, env=os.environ | {"LOCAL_RANK": str(rank)})
        for rank in range(1, trainer.num_devices)
    ]
    # NCCL ends only when all ranks end it, which Lightning does at exit. Exit handlers run in
    # reverse, so this one waits after that.
    atexit.register(_wait_for, children)
    return children


def _watch(
    children: list[subprocess.Popen[bytes]],
    leaving: threading.Lock,
    on_loss: Callable[[MachineFailure], None],
) -> None:
    while not (failure := _first_loss(children)):
        if leaving.locked():
            return
        time.sleep(_POLL_SECONDS)
    time.sleep(_NOTICE_SECONDS)
    if leaving.acquire(blocking=False):  # NCCL would wait for its timeout
        _kill(children)
        with suppress(OSError):
            on_loss(failure)
            print(f"error: {failure}", file=sys.stderr, flush=True)
        os._exit(1)


def _first_loss(children: list[subprocess.Popen[bytes]]) -> MachineFailure | None:
    ended = ((rank, child.poll()) for rank, child in enumerate(children, start=1))
    return next((rank_lost(rank, status) for rank, status in ended if status), None)


def _wait_for(children: list[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _EXIT_SECONDS
    for child in children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(0, deadline - time.monotonic()))
    _kill(children)


def _kill(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.kill()
