"""Devices, ranks and precision, settled before the Trainer exists because they name the run."""

import ctypes
import os
import platform
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.amp import GradScaler
from torch.optim import SGD, Adam, Optimizer

from orthores.compat import (
    build_ddp_on_default_stream,
    has_native_bf16,
    leave_signals_alone,
    skipping_on_device,
)
from orthores.errors import InputError, one_line
from orthores.runs.config import TrainerConfig
from orthores.runs.ranks import Launcher, find_launcher, in_interactive_session
from orthores.runs.sync_batch_norm import BatchNormSync

AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}

_SHORT_PRECISIONS = {32: "32-true", "bf16": "bf16-mixed", 16: "16-mixed"}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_POOLED_BLOCK = 32 * 2**20  # the most that glibc accepts
_LARGEST_WHEN_SHARDED = 2**20  # gathered weights would leave gaps as large as sharding saves
_STRATEGIES = (
    "auto",
    "ddp",
    "fsdp",
    "ddp_find_unused_parameters_true",
    "ddp_find_unused_parameters_false",
)

# Dense 16-bit TFLOP/s, by the whole name that the driver gives: a card's PCIe, laptop and MIG
# variants are slower. The figures are torchtitan's, and NVIDIA's for the A40 and the GeForce cards.
_PEAKS = {
    r"A100[- ](SXM4-\d+GB|PCIE-\d+GB|80GB PCIe)": 312,
    r"H100( 80GB HBM3)?|H200|GH200( \d+GB?)?( HBM3e?)?": 989,
    "H100 NVL": 835,
    "B200": 2250,
    "L40S": 362,
    "RTX A6000": 155,
    "A40": 150,
    "GeForce RTX 4090": 165,
    "GeForce RTX 3090": 71,
    "AMD Instinct MI300X": 1300,
}

_ANOTHER_BUILD = "install a build of torch that suits the GPU and its driver (see docs/doctor.md)"
_PROCESS = Path("/proc/self")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    world_size: int
    precision: str
    sync_batchnorm: bool
    trainer_options: dict[str, Any]
    is_first_rank: bool = True
    ranks_per_node: int = 1
    launcher: str | None = None  # srun or torchrun
    sharded: bool = False  # in training; scoring needs no optimizer, and holds the network whole


def resolve_hardware(trainer: TrainerConfig) -> Hardware:
    """From the `trainer` section and the launcher's environment variables."""
    if trainer.strategy not in _STRATEGIES:
        raise InputError(f"trainer.strategy must be one of {', '.join(_STRATEGIES)}")
    launcher = find_launcher()
    devices = launcher.ranks_per_node if trainer.devices is None else trainer.devices
    options: dict[str, Any] = {
        "accelerator": _usable_accelerator(trainer.accelerator, devices, launcher),
        "devices": devices,
        "num_nodes": launcher.nodes if trainer.num_nodes is None else trainer.num_nodes,
        "plugins": [launcher.environment],
    }
    try:
        trial = Trainer(**options, barebones=True)
    except (MisconfigurationException, ValueError, TypeError) as error:
        cause = one_line(error)
        raise InputError(f"trainer.devices or trainer.accelerator: {cause}") from error
    world_size = trial.num_devices * trial.num_nodes
    if launcher.name and (trial.num_devices, world_size) != (
        launcher.ranks_per_node,
        launcher.ranks,
    ):
        raise InputError(
            f"trainer.devices and trainer.num_nodes ask for {world_size} processes, "
            f"{trial.num_devices} on a node, but the launcher started {launcher.ranks}, "
            f"{launcher.ranks_per_node} on a node; leave both out to follow the launcher, and "
            f"have {launcher.name} start one process for each device"
        )
    device = trial.strategy.root_device
    can_sync = world_size > 1 and device.type == "cuda"
    if trainer.sync_batchnorm and world_size > 1 and not can_sync:
        warnings.warn("BatchNorm is synchronised on GPUs only; here it is per rank", stacklevel=2)
    precision = str(_SHORT_PRECISIONS.get(trainer.precision, trainer.precision))
    if precision == "16-mixed" and device.type == "cpu":  # Lightning would switch to bf16
        raise InputError("trainer.precision 16-mixed needs a GPU; use bf16-mixed or 32-true")
    return Hardware(
        device=device,
        world_size=world_size,
        precision=best_precision(device) if precision == "auto" else precision,
        sync_batchnorm=can_sync and trainer.sync_batchnorm is not False,
        trainer_options=options,
        is_first_rank=trial.is_global_zero,
        ranks_per_node=trial.num_devices,
        launcher=launcher.name,
        sharded=trainer.strategy == "fsdp" and world_size > 1,
    )


def _usable_accelerator(wanted: str, devices: object, launcher: Launcher) -> str:
    """`auto` falls back on the CPU, unless the command or the job has asked for GPUs."""
    if wanted not in ("auto", "gpu", "cuda"):
        return wanted
    if obstacle := gpu_obstacle():
        if wanted == "auto" and devices == 1 and "SLURM_GPUS_ON_NODE" not in os.environ:
            return "cpu"
        raise InputError(
            f"this machine's GPUs cannot be used: {obstacle}. To train without them, give "
            "--trainer.accelerator cpu"
        )
    visible, ranks = torch.cuda.device_count(), launcher.ranks_per_node
    if wanted == "cuda" and not visible:
        raise InputError(
            "trainer.accelerator is cuda, but this process sees no GPU; ask the job for one, or "
            "give --trainer.accelerator cpu"
        )
    if 0 < visible < ranks:
        advice = f"give torchrun --nproc-per-node {visible}"
        if launcher.name == "srun":
            advice = (
                f"each task must see all of its node's GPUs, so ask for --gpus-per-node={ranks}, "
                "without --gpus-per-task or --gpu-bind"
            )
        raise InputError(
            f"{launcher.name} started {ranks} processes on this node, but this one sees only "
            f"{visible} of the {ranks} GPUs that they need; {advice}"
        )
    return wanted


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper()


def best_precision(device: torch.device) -> str:
    """bf16 where the hardware computes in it. Emulated, it is slower than the alternatives."""
    if has_native_bf16(device):
        return "bf16-mixed"
    return "16-mixed" if device.type == "cuda" else "32-true"


def autocast(device_type: str, precision: str) -> torch.autocast:
    """As the Trainer's, for a step that is taken without one."""
    return torch.autocast(device_type, AUTOCAST.get(precision), enabled=precision in AUTOCAST)


def keep_freed_memory(sharded: bool = False) -> None:
    """glibc returns each step's activations to the system, and the next step faults them in
    again page by page. This has it keep them, as torch's GPU allocator does."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_WHEN_SHARDED if sharded else _LARGEST_POOLED_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


class LossScaler(GradScaler):
    """Lets a fused optimizer skip an overflowed step by itself, so the host need not ask.

    The stock scaler does so only if it may also leave the unscaling to the optimizer, and that
    rules out clipping.
    """

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        groups = optimizer.param_groups
        fused = isinstance(optimizer, Adam | SGD) and all(group.get("fused") for group in groups)
        # A fused SGD that skipped its first step would keep uninitialised momentum.
        has_momentum = not isinstance(optimizer, SGD) or all(
            parameter in optimizer.state
            for group in groups
            for parameter in group["params"]
            if group["momentum"] and parameter.grad is not None
        )
        if not (fused and has_momentum):
            return super().step(optimizer, *args, **kwargs)
        with skipping_on_device(optimizer):
            return super().step(optimizer, *args, **kwargs)


def trainer_on(hardware: Hardware, *, plugins: list[Any], **options: Any) -> Trainer:
    if hardware.ranks_per_node > 1 and not hardware.launcher and in_interactive_session():
        raise InputError(
            "trainer.devices: a notebook or a Python prompt cannot start several ranks; run the "
            f"command as a program, which in a notebook is `!{shlex.quote(sys.executable)} -m "
            "orthores` followed by the same words"
        )
    plugins = [*hardware.trainer_options["plugins"], *plugins]
    if hardware.sync_batchnorm:
        plugins.append(BatchNormSync())
    if options.get("strategy") == "fsdp":  # Lightning's own; a sharded run passes an object
        options["strategy"] = "auto"
    options |= hardware.trainer_options | {
        "plugins": plugins,
        "precision": hardware.precision,
        "sync_batchnorm": False,  # the plugin does it
        "enable_autolog_hparams": False,
    }
    try:
        trainer = Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"trainer: {one_line(error)}") from error
    leave_signals_alone(trainer)
    if isinstance(trainer.strategy, DDPStrategy):
        build_ddp_on_default_stream(trainer.strategy)
    if isinstance(trainer.precision_plugin, MixedPrecision) and trainer.precision_plugin.scaler:
        trainer.precision_plugin.scaler = LossScaler(hardware.device.type)
    return trainer


@contextmanager
def misconfiguration_as_input_error() -> Iterator[None]:
    try:
        yield
    except MisconfigurationException as error:
        raise InputError(f"trainer: {one_line(error)}") from error


def gpu_obstacle() -> str | None:
    """Why GPUs that are here cannot train. None if they can, or if there are none."""
    if not torch.cuda.device_count():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if hidden or not _driver_lists_gpus():
            return None
        if torch.version.cuda is None:
            return f"torch {torch.__version__} is built without CUDA; {_ANOTHER_BUILD}"
        return "none is visible to this process; check CUDA_VISIBLE_DEVICES, or ask the job for one"
    try:  # counting asks only the driver's management library, which works with any version
        major, minor = torch.cuda.get_device_capability(0)
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition(". ")[0].partition("\n")[0]
        return f"CUDA {torch.version.cuda} does not start ({cause}); {_ANOTHER_BUILD}"
    built_for = [int(n) for n in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if 10 * major + minor < min(built_for, default=0):
        return (
            f"torch {torch.__version__} has no kernels for compute capability {major}.{minor}; "
            f"{_ANOTHER_BUILD}"
        )
    return None


def _driver_lists_gpus() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*"))


def peak_flops(device: torch.device, dtype: torch.dtype) -> int | None:
    """A card's FLOP/s without sparsity, if it is listed and computes in 16 bits."""
    name = device_name(device).removeprefix("NVIDIA ")
    peaks = (peak * 10**12 for card, peak in _PEAKS.items() if re.fullmatch(card, name))
    return next(peaks, None) if dtype in AUTOCAST.values() else None


def reset_peak_memory(device: torch.device) -> None:
    """So that an earlier run in this process does not count."""
    if device.type == "cuda":
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats(device)
        return
    with suppress(OSError):  # only Linux can
        (_PROCESS / "clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int | None:
    """Bytes of tensors on a CUDA device, and otherwise the resident bytes of this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # Preferred to getrusage, whose peak on Linux starts at that of the parent process.
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", (_PROCESS / "status").read_text()):
            return 1024 * int(found[1])
    if sys.platform == "win32":
        return None
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
