"""Short real runs: one that is stopped and continued, and compiled ones on several ranks."""

import io
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path

import torch
from torch import Tensor

from orthores.doctor.findings import Finding
from orthores.runs.configuring import as_flags
from orthores.runs.fit import fit
from orthores.storage.checkpoint import read_checkpoint
from orthores.storage.run_folder import RunFolder

_RANK_SECONDS = 900  # only to end a hang: ranks may be slow to start and to compile
_EXAMPLES_A_RANK = 16
_VIT = {"model.arch": "vit_nano", "model.width": 32, "model.depth": 2, "model.heads": 2}
_RESNET = {"model.arch": "resnetv2_18", "model.width": 16, "model.depth": [1, 1]}
_STOP_AFTER_A_STEP = {"trainer.max_time": "00:00:00:00"}


def check_runs(device: torch.device, ranks: int, scratch: Path) -> Iterator[Finding]:
    """An error is the distance from the unbroken run's weights, over the way that those went."""
    on_gpu = device.type == "cuda"  # only there is BatchNorm shared between ranks
    options = (_RESNET if on_gpu else _VIT) | {
        "trainer.accelerator": device.type,
        "data.batch_size": _EXAMPLES_A_RANK * ranks,
        "trainer.max_steps": 8,
        "trainer.limit_train_batches": 4,
        "trainer.enable_progress_bar": False,
        "optimizer": "SGD",  # Adam would hide a gradient of the wrong size
        "optimizer.lr": 0.02,
        "optimizer.momentum": 0.9,
    }

    def weights_after(name: str, more: Mapping[str, str] = {}) -> Tensor:
        with redirect_stdout(io.StringIO()):
            result = fit(options={**options, **more, "run_dir": scratch / name})
        if result.status == "diverged":
            raise RuntimeError(f"the run diverged: {result.error}")
        return _weights(result.folder)

    whole, early = weights_after("whole"), weights_after("broken", _STOP_AFTER_A_STEP)
    tolerance = 1e-4 if device.type == "cpu" else 5e-2  # cuDNN convolves in TF32

    def compared(name: str, weights: Tensor, against: str) -> Finding:
        error = ((weights - whole).norm() / (whole - early).norm()).item()
        return Finding.of_error(name, error, tolerance, f"of the weights against {against}")

    yield compared("a continued run", weights_after("broken"), "an unbroken one")
    if ranks == 1:
        yield Finding("several ranks", "skipped", "there is one device; --ranks 2 tries CPU ranks")
        return
    for name, strategy in (f"{ranks} ranks", "auto"), (f"{ranks} sharded ranks", "fsdp"):
        folder = RunFolder(scratch / strategy)
        ranked = {"trainer.devices": ranks, "trainer.strategy": strategy, "model.compile": True}
        flags = as_flags({**options, **ranked, "run_dir": folder.path})
        if failure := _fit_as_program([assignment.flag for assignment in flags]):
            yield Finding(name, "failed", failure)
        else:
            mode = "compiled" if folder.read_launches()[0]["compiled"] else "eager"
            yield compared(name, _weights(folder.path), f"one eager rank; the {ranks} were {mode}")


def _fit_as_program(words: list[str]) -> str | None:
    """Returns what went wrong."""
    command = [sys.executable, "-m", "orthores", "fit", *words]
    try:
        ended = subprocess.run(command, capture_output=True, text=True, timeout=_RANK_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no end after {_RANK_SECONDS} s; NCCL_DEBUG=INFO shows how the ranks connect"
    if wrong := re.search(r"torch \S+ gets the step wrong.*", ended.stderr):  # it went on eagerly
        return f"compiled, {wrong[0]}"
    last_line = ended.stderr.strip().rpartition("\n")[2]
    return f"status {ended.returncode}: {last_line}" if ended.returncode else None


def _weights(folder: Path) -> Tensor:
    """Without BatchNorm's averages, which move far enough to hide a wrong gradient."""
    weights = read_checkpoint(RunFolder(folder).last).weights
    tensors = [tensor for name, tensor in weights.items() if ".running_" not in name]
    return torch.cat([t.flatten().double() for t in tensors if t.is_floating_point()])
