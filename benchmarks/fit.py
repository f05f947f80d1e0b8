"""What `fit` costs on top of the model's own step, and how it grows with the data and the run."""

import copy
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer

import orthores
from benchmarks.models import ours, step
from benchmarks.timing import Ratio, Row, compare, run_from_command_line
from orthores.cli import main
from orthores.policies import Orthogonal
from orthores.training import StreamMonitor

_CIFAR_TRAIN, _CIFAR_VAL = 50_000, 10_000


def _write_random_cifar(root: Path, train: int, val: int) -> None:
    random = np.random.default_rng(0)
    files = {f"data_batch_{i}.bin": train // 5 for i in range(1, 6)} | {"test_batch.bin": val}
    (root / "cifar-10-batches-bin").mkdir(parents=True)
    for name, count in files.items():
        records = random.integers(256, size=(count, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(root / "cifar-10-batches-bin" / name)


def stream_callback(device: torch.device) -> Iterator[Row]:
    """One probe against one step, spread over the default interval."""
    net, monitor = ours("vit_s", Orthogonal()), StreamMonitor()
    images = torch.randn(monitor.num_images, 3, 32, 32, device=device)
    probe = partial(
        orthores.measure_stream,
        net,
        images,
        statistics=monitor.statistics.values(),
        class_token_apart=True,
    )
    ratio = compare(probe, step(net, device, 64), device=device, rounds=10)
    shares = (1 + r / monitor.every_n_steps for r in (ratio.median, ratio.low, ratio.high))
    yield "vit_s at batch 64 with the stream callback: time over without", Ratio(*shares)


class Laps(Callback):
    """Splits a run's time into named laps, which a subclass keeps in its own `times`."""

    times: ClassVar[dict[str, list[float]]]
    mark: float

    def _lap(self, name: str, module: Any) -> None:
        torch.get_device_module(module.device).synchronize()
        self.times[name].append(time.perf_counter() - self.mark)
        self.mark = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self._lap("validation", module)


class BareLoop(Laps):
    """Takes a bare step on a copy of the model after each of the run's steps, and times both."""

    times: ClassVar[dict[str, list[float]]] = {}

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        net, plan = copy.deepcopy(module.net), trainer.datamodule.plan
        bf16 = trainer.precision == "bf16-mixed"
        self.work = step(net, module.device, plan.device_batch, compiled=module.compiled, bf16=bf16)
        self.optimizer = torch.optim.AdamW(net.parameters(), fused=True)
        self.times.update(fit=[], bare=[], validation=[], save=[])
        self.mark = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *args: Any) -> None:
        if trainer.global_step == len(self.times["fit"]):  # in the middle of a step's passes
            return
        self._lap("fit", module)
        for _ in range(trainer.accumulate_grad_batches):
            self.work()
        self.optimizer.step()
        self._lap("bare", module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._lap("save", module)


def whole_fit(device: torch.device) -> Iterator[Row]:
    """A short epoch of the ViT-S CIFAR recipe, with CIFAR's share of validation images."""
    batch, steps, warm_up = 1024 if device.type == "cuda" else 64, 25, 3
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        _write_random_cifar(Path(folder), steps * batch, steps * batch // 5)
        options = {
            "config": "configs/recipes/vit_cifar10.yaml",
            "data.root": folder,
            "data.cache_dir": f"{folder}/cache",
            "data.batch_size": batch,
            "model.compile": "true",
            "trainer.accelerator": device.type,
            "trainer.max_epochs": 1,
            "trainer.callbacks": "benchmarks.fit.BareLoop",
            "run_dir": f"{folder}/run",
        }
        if main(["fit", *(f"--{key}={value}" for key, value in options.items())]):
            raise SystemExit("fit failed")
    times = sys.modules["benchmarks.fit"].BareLoop.times  # not __main__'s copy of the class
    fit, bare = times["fit"][warm_up:], times["bare"][warm_up:]
    ratio = Ratio.of([b / f for b, f in zip(bare, fit, strict=True)])
    yield f"fit at batch {batch}, training steps: images/s over a bare loop", ratio
    bare_epoch = statistics.median(bare) * _CIFAR_TRAIN / batch
    validation = times["validation"][0] * _CIFAR_TRAIN / (steps * batch)
    epoch = bare_epoch / ratio.median + validation + times["save"][0]
    yield (
        "the same, scaled to a CIFAR epoch with validation and saving",
        f"{bare_epoch / epoch:.3f}x",
    )


# A child's peak memory starts at its parent's, so a small process starts the run and reports it.
_REPORT_PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "orthores", *sys.argv[1:]], stdout=sys.stderr, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _launch(arguments: list[str]) -> tuple[float, float]:
    """Wall clock in seconds, and peak memory in MiB."""
    start = time.perf_counter()
    peak = int(subprocess.check_output([sys.executable, "-c", _REPORT_PEAK, *arguments]))
    return time.perf_counter() - start, peak / (2**20 if sys.platform == "darwin" else 2**10)


def scaling(device: torch.device) -> Iterator[Row]:
    """A tiny model, so that the data and the logs are what grows."""
    tiny = ["--model.width=12", "--model.depth=1", "--model.patch_size=16", "--data.name=cifar10"]
    tiny += [f"--trainer.accelerator={device.type}", "--trainer.enable_progress_bar=false"]
    for factor in 1, 10:
        with tempfile.TemporaryDirectory() as folder:
            _write_random_cifar(Path(folder), factor * _CIFAR_TRAIN, _CIFAR_VAL)
            command = ["fit", *tiny, f"--data.root={folder}", f"--data.cache_dir={folder}/cache"]
            for launch, length in ("first", "max_steps=1"), ("later", "max_epochs=2"):
                run = Path(folder, launch)
                wall, peak = _launch([*command, f"--trainer.{length}", f"--run_dir={run}"])
                result = json.loads((run / "result.json").read_text())
                yield (
                    f"{factor * _CIFAR_TRAIN:,} images, {result['steps']:,} steps, {launch} launch",
                    f"{wall - result['seconds']:.1f} s outside training, peak {peak:,.0f} MiB",
                )


if __name__ == "__main__":
    run_from_command_line(stream_callback, whole_fit, scaling)
