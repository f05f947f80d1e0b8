"""`doctor`: check that this machine trains correctly, and measure how fast."""

import argparse
import platform
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from orthores.cli.arguments import Arguments
from orthores.cli.fit import read_words, shown_if_asked
from orthores.config.layers import read_files
from orthores.doctor.capacity import measure_capacity
from orthores.doctor.findings import Finding, verdict
from orthores.doctor.short_runs import check_runs
from orthores.doctor.speed import measure_speed
from orthores.doctor.update import check_update
from orthores.errors import InputError, one_line
from orthores.runs.configuring import as_flags, read_config
from orthores.runs.experiment import Experiment, build_experiment
from orthores.runs.hardware import device_name, gpu_obstacle, resolve_hardware
from orthores.runs.progress import say
from orthores.runs.ranks import find_launcher
from orthores.storage.files import write_json
from orthores.version import VERSION

_RECIPE = "configs/recipes/vit_cifar10.yaml"
_CPU_BATCH = 32
_IMAGES_A_FILE = 1024


def main(args: list[str]) -> int:
    options, fit_words = _parser().parse_known_args(args)
    if options.ranks is not None and options.ranks < 1:
        raise InputError(f"--ranks must be 1 or more, not {options.ranks}")
    if not options.out.absolute().parent.is_dir() or options.out.is_dir():
        raise InputError(f"--out {options.out}: must be a file in a folder that exists")
    launcher = find_launcher()
    if launcher.name:
        raise InputError(f"doctor starts its own ranks; have {launcher.name} start one process")
    findings = []
    with tempfile.TemporaryDirectory() as scratch:
        experiment = _experiment(options, fit_words, Path(scratch))
        machine = {
            "host": platform.node(),
            "device": device_name(experiment.hardware.device),
            "gpus": torch.cuda.device_count(),
            "threads": torch.get_num_threads(),
            "torch": torch.__version__,
            "orthores": VERSION,
        }
        say(", ".join(f"{name} {value}" for name, value in machine.items()))
        for finding in _examine(experiment, options, Path(scratch)):
            say(str(finding))
            findings.append(finding)
    passed, text = all(finding.status != "failed" for finding in findings), verdict(findings)
    report = {"format_version": 1, "passed": passed, "verdict": text, "machine": machine}
    write_json(options.out, report | {"findings": [asdict(finding) for finding in findings]})
    say(f"{text}\nWritten to {options.out}")
    return 0 if passed else 1


def _parser() -> Arguments:
    parser = Arguments(
        "doctor",
        "Check that this machine trains correctly, and measure how fast. It needs no data. Other "
        "options, such as --model.arch vit_b or --trainer.accelerator cpu, are those of fit.",
    )
    add = parser.add_argument
    add("--out", type=Path, default=Path("doctor.json"), help="the JSON file (%(default)s)")
    add("--config", default=_RECIPE, help="the image recipe to measure (%(default)s)")
    add("--ranks", type=int, help="ranks for the DDP check (default: one for each GPU)")
    add("--backend", default="inductor", help="torch.compile's backend (%(default)s)")
    add("--seconds", type=float, default=20.0, help="how long to measure speed (%(default)s)")
    return parser


def _experiment(options: argparse.Namespace, fit_words: list[str], scratch: Path) -> Experiment:
    """The recipe on one device, with noise in CIFAR-10's format as its data."""
    folder, random = scratch / "cifar-10-batches-bin", np.random.default_rng(0)
    folder.mkdir()
    for name in *(f"data_batch_{number}" for number in range(1, 6)), "test_batch":
        records = random.integers(256, size=(_IMAGES_A_FILE, 1 + 3 * 32 * 32), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(folder / f"{name}.bin")
    data = {"data.name": "cifar10", "data.root": scratch, "data.cache_dir": scratch / "cache"}
    given = [*read_files([options.config]), *read_words("doctor", fit_words), *as_flags(data)]
    config = shown_if_asked(read_config(given), fit_words)
    hardware = resolve_hardware(config.trainer)
    if hardware.world_size > 1:
        raise InputError("doctor measures one device; --ranks N sets those of its DDP check")
    if hardware.device.type == "cpu" and not config.sets("data.max_device_batch", by_flag=True):
        config = read_config([*given, *as_flags({"data.max_device_batch": _CPU_BATCH})])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not the full data set")
        return build_experiment(config)


def _examine(
    experiment: Experiment, options: argparse.Namespace, scratch: Path
) -> Iterator[Finding]:
    device, wanted = experiment.hardware.device, experiment.task.wants_compile
    on_gpu = device.type == "cuda"
    if experiment.config.trainer.accelerator == "auto" and (obstacle := gpu_obstacle()):
        yield Finding("the GPUs", "failed", obstacle)
    ranks = options.ranks or (torch.cuda.device_count() if on_gpu else 1)
    update = []
    for finding in _guarded("the update", lambda: check_update(device, options.backend)):
        update.append(finding)
        yield finding
    yield from _guarded("short runs", lambda: check_runs(device, ranks, scratch))

    # On a CPU, compiling two whole networks would take most of the time.
    compiles = all(finding.status == "ok" for finding in update) and (
        on_gpu if wanted == "auto" else wanted
    )
    backend = options.backend if compiles else None
    yield from _guarded("speed", lambda: measure_speed(experiment, backend, options.seconds))
    yield from _guarded("memory", lambda: measure_capacity(experiment))


def _guarded(name: str, check: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """A check that breaks is a finding too, and the others still run."""
    try:
        yield from check()
    except Exception as error:
        yield Finding(name, "failed", f"{type(error).__name__}: {one_line(error)}")
