"""What a run remembers of itself, in result.json, in launches.json and in each checkpoint."""

import os
import platform
import subprocess
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from orthores.data.batch_loader import SHARED_VARIABLE
from orthores.errors import one_line
from orthores.residual.site import site_rules
from orthores.runs.dependencies import Dependencies
from orthores.runs.experiment import Experiment
from orthores.runs.hardware import AUTOCAST, peak_flops, peak_memory, reset_peak_memory
from orthores.storage.checkpoint import Checkpoint
from orthores.storage.run_folder import RunFolder
from orthores.storage.source import Origin, Source, write_source
from orthores.training.monitor import TrainingMonitor, stability_of
from orthores.training.task import training_flops
from orthores.version import VERSION

_PACKAGES = ("torch", "torchvision", "lightning", "torchmetrics", "timm", "numpy", "pillow")


class RunRecord:
    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        monitor: TrainingMonitor,
        dependencies: Dependencies,
    ) -> None:
        self.experiment, self.folder, self._monitor = experiment, folder, monitor
        self._dependencies = dependencies
        self.origin = Origin(
            settings=experiment.settings,
            own_code=dependencies.source.digests,
            sources=[dependencies.source.id],
            input_files=dependencies.input_files,
            basis=dependencies.basis,
        )
        self.validations: list[dict[str, float]] = []
        self.saved_step = 0
        self._example_flops: int | None = None
        self._peak_memory: int | None = None
        self._earlier_seconds = 0.0
        self._started: float | None = None

    @property
    def source(self) -> Source:
        """That of this launch."""
        return self._dependencies.source

    def note_late_imports(self) -> None:
        before = self.source.id
        if not self._dependencies.add_late_imports() or self.origin.sources[-1] != before:
            return
        self.origin.sources[-1] = self.source.id
        if len(self.origin.sources) == 1:
            self.origin.own_code = self.source.digests
        if self.experiment.hardware.is_first_rank:
            write_source(self.folder.source, self.source)
            self.folder.amend_launch(source=self.source.id)

    def count_flops(self) -> list[str]:
        """Once the task is on its devices. Returns a sentence if they cannot be counted."""
        task, hardware = self.experiment.task, self.experiment.hardware
        try:
            self._example_flops = flops = training_flops(
                task, self.experiment.summary.example_batch
            )
        except Exception as error:  # only the stream's logging needs `inputs` to suit the network
            return [f"The FLOPs cannot be counted: {one_line(error)}"]
        task.step_flops = flops * self.experiment.plan.global_batch // hardware.world_size
        dtype = AUTOCAST.get(hardware.precision, torch.float32)
        if flops and (peak := peak_flops(hardware.device, dtype)):
            examples = hardware.world_size * peak / flops
            self._monitor.peak_speed = examples * self._monitor.units_per_example
        return []

    def start_clock(self) -> None:
        self._started = time.monotonic()
        reset_peak_memory(self.experiment.hardware.device)

    @property
    def seconds(self) -> float:
        """Wall clock over all launches, less the work that a kill undid."""
        return self._earlier_seconds + (time.monotonic() - self._started if self._started else 0)

    @property
    def peak_memory_bytes(self) -> int | None:
        """The largest over all launches."""
        now = peak_memory(self.experiment.hardware.device) if self._started else None
        return max(filter(None, (now, self._peak_memory)), default=None)

    def add_validation(self, step: int, values: dict[str, float]) -> bool:
        """Returns whether it is the best so far."""
        score = self.experiment.task.scores[0]
        earlier = [validation[score.name] for validation in self.validations]
        self.validations.append({"step": step, **values})
        return all(score.beats(values[score.name], other) for other in earlier)

    def for_checkpoint(self) -> dict[str, Any]:
        return {
            "config": self.experiment.stored_config,
            "validations": self.validations,
            "seconds": self.seconds,
            "peak_memory_bytes": self.peak_memory_bytes,
            **self.origin.as_entries(),
        }

    def continue_from(
        self, checkpoint: Checkpoint, origin: Origin, edits: Mapping[str, Any]
    ) -> None:
        """`edits` are those since the checkpoint's `origin`, which the user has accepted."""
        stored, self.saved_step = checkpoint.entry, checkpoint.step
        self.validations, self._earlier_seconds = list(stored["validations"]), stored["seconds"]
        self._peak_memory = stored["peak_memory_bytes"]
        if not edits:  # the earlier launch may have imported more than this one has so far
            earlier = origin.read_sources(self.folder.source)[0][-1]
            self._dependencies.source = Source.of(earlier.files | self.source.files)
        self.origin = replace(origin, settings=self.experiment.settings)
        if stored["finished"]:  # no step is left for this launch's code to train
            if edits:
                self.origin.accept(self.source, edits)
            return
        if origin.sources[-1] != self.source.id:
            self.origin.sources.append(self.source.id)
        if edits:
            self.origin.basis |= self._dependencies.basis
            self.origin.note_edits(edits, f"At step {self.saved_step}, the run went on")

    def as_result(self, status: str, error: str | None = None, **more: Any) -> dict[str, Any]:
        experiment, validations = self.experiment, self.validations
        task, unit = experiment.task, experiment.data.unit
        result: dict[str, Any] = {
            "status": status,
            "error": error,
            "steps": self.saved_step,
            "val_samples": validations[-1]["samples"] if validations else None,
            "val_epochs": len(validations),
        }
        for score in task.scores:
            result |= score.summarise([v[score.name] for v in validations if score.name in v])
        examples = more.get("steps", self.saved_step) * experiment.plan.global_batch
        result |= {
            "seconds": round(self.seconds, 2),
            f"{unit}_per_second": self._monitor.speed,
            "seconds_per_step": self._monitor.seconds_per_step,
            "peak_memory_bytes": self.peak_memory_bytes,
            **stability_of(self._monitor),
            "parameters": sum(parameter.numel() for parameter in task.net.parameters()),
            "flops": self._example_flops and self._example_flops * examples,
            "unit": unit,
            "units_per_step": experiment.plan.global_batch * experiment.data.units_per_example,
            "scores": [score.description() for score in task.scores],
            "label": experiment.label,
            "total_steps": experiment.length.steps,
            "steps_per_epoch": experiment.length.steps_per_epoch,
            "data_complete": experiment.summary.is_complete,
            "sites": site_rules(task.net),
            **self.origin.as_entries(),
            **more,
        }
        return result


def record_launch(record: RunRecord, *, compiled: bool) -> None:
    """Add this start to the list, so that a run resumed under other code or hardware shows it."""
    hardware = record.experiment.hardware
    device, on_gpu = hardware.device, hardware.device.type == "cuda"
    launch = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "from_step": record.saved_step,
        "command": record.experiment.config.provenance.command,
        "working_folder": str(Path.cwd()),
        "source": record.source.id,
        "git": {"working_folder": _commit(Path.cwd()), "orthores": _commit(Path(__file__).parent)},
        "versions": {
            "python": platform.python_version(),
            "orthores": VERSION,
            **{package: metadata.version(package) for package in _PACKAGES},
        },
        "hardware": {
            "host": platform.node(),
            "system": platform.platform(),
            "device": torch.cuda.get_device_name(device) if on_gpu else _cpu_name(),
            "gpu": str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None,
            "is_shared": SHARED_VARIABLE in os.environ,
            "world_size": hardware.world_size,
            "cpu_cores": os.cpu_count(),
            "threads": torch.get_num_threads(),
        },
        "precision": hardware.precision,
        "compiled": compiled,
    }
    record.folder.add_launch(launch)


def _commit(folder: Path) -> str | None:
    """The commit, ending in -dirty if tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        found = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.strip() or None


def _cpu_name() -> str:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
