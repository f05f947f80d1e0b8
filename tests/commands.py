"""Running the real command line, in this process or another, and reading what it leaves."""

import csv
import json
import multiprocessing
import os
import socket
import subprocess
import sys
from contextlib import chdir
from multiprocessing import forkserver
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from orthores.cli import main
from orthores.config.layers import read_arguments
from orthores.runs.configuring import read_config
from orthores.runs.experiment import build_experiment

ROOT = Path(__file__).parents[1]
LOOPBACK = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def flags(options):
    return [
        f"--{key}={value if isinstance(value, str | Path) else json.dumps(value)}"
        for key, value in options.items()
    ]


# Two epochs of four steps.
SHORT = {
    "data.subset": 64,
    "data.val_subset": 21,
    "data.batch_size": 16,
    "trainer.max_epochs": 2,
    "trainer.accelerator": "cpu",
    "stream.every_n_steps": 3,
    "stream.num_images": 4,
}
VIT = flags(SHORT | {"model.width": 16, "model.depth": 2, "model.heads": 2, "model.patch_size": 4})
RESNET = flags(SHORT | {"model.arch": "resnetv2_18", "model.width": 4, "model.depth": [1, 1]})


def fit(folder, *args):
    assert main(["fit", *map(str, args), f"--run_dir={folder}"]) == 0
    return result_of(folder)


def refusal(capsys, *args):
    """The message with which a command is refused."""
    capsys.readouterr()
    assert main([str(arg) for arg in args]) == 2
    error = capsys.readouterr().err
    assert error.startswith("error: ")
    return error.strip()


def output(capsys, *args):
    capsys.readouterr()
    assert main([str(arg) for arg in args]) == 0
    return capsys.readouterr().out


def last(folder):
    return folder / "checkpoints" / "last.ckpt"


def result_of(folder):
    return json.loads((folder / "result.json").read_text())


def checkpoint_of(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.ckpt", weights_only=True)


def weights_of(folder, name="last"):
    return checkpoint_of(folder, name)["state_dict"]


def tables_of(folder):
    """{tag: [(step, value)]} from both tables."""
    curves = {}
    for name in "metrics.csv", "stream.csv":
        for row in csv.DictReader((folder / name).read_text().splitlines()):
            tag = row.get("tag") or f"{row['statistic']}/{row['site']}"
            curves.setdefault(tag, []).append((int(row["step"]), float(row["value"])))
    return curves


def events_of(folder):
    for path in sorted(folder.glob("events.out.tfevents.*")):
        yield from LegacyEventFileLoader(str(path)).Load()


def board_of(folder):
    """Every scalar in the event files, without TensorBoard's purging of repeated steps."""
    curves = {}
    for event in events_of(folder):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                curves.setdefault(value.tag, []).append((event.step, value.simple_value))
    return {tag: sorted(points) for tag, points in curves.items()}


def marks_of(folder):
    """The transition marks as TensorBoard's own loader shows them: steps and values by tag."""
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(point.step, point.tensor_proto.float_val[0]) for point in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
        if tag.startswith("transition/")
    }


def assert_same_run(folder, reference):
    speed = f"{result_of(reference)['unit']}_per_second"
    for name in "last", "best":
        expected = weights_of(reference, name)
        torch.testing.assert_close(weights_of(folder, name), expected, rtol=0, atol=0)
    for read in tables_of, board_of:
        curves, expected = read(folder), read(reference)
        for timed in f"train/{speed}", "progress/seconds":
            assert [s for s, _ in curves.pop(timed)] == [s for s, _ in expected.pop(timed)]
        assert curves == expected
    timed = dict.fromkeys(["seconds", speed, "seconds_per_step", "peak_memory_bytes"])
    timed |= dict.fromkeys(["checksum", "files"])  # they cover the times too
    code = dict.fromkeys(["own_code", "sources"])  # other tests leave files on sys.path
    assert result_of(folder) | timed | code == result_of(reference) | timed | code
    began, expected = (result_of(run)["own_code"] for run in (folder, reference))
    assert began | expected == expected | began
    ours, theirs = (
        [p.read_bytes() for p in run.glob("features.npy")] for run in (folder, reference)
    )
    assert ours == theirs


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _child(args, variables, log):
    os.environ.update(variables)
    multiprocessing.set_start_method("fork", force=True)  # or each worker would import anew
    if log:
        sys.stdout = sys.stderr = log.open("a", buffering=1)
    sys.exit(main(args))


def forked(function, *args):
    """A real process, forked from one that has already paid for the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    with chdir(ROOT):  # where it finds that module
        forkserver.ensure_running()
    process = context.Process(target=function, args=args)
    process.start()
    return process


def start(*args, log=None, **variables):
    variables = {"ORTHORES_CACHE": os.environ["ORTHORES_CACHE"], **variables}
    return forked(_child, [str(arg) for arg in args], variables, log)


def status_of(process):
    process.join(300)
    status = process.exitcode  # None after a hang
    process.kill()
    return status


def slurm_task(rank, tasks):
    """What SLURM 22.05 sets for a task of `srun`, here inside `salloc`."""
    variables = {
        "JOB_ID": 3,
        "JOB_NAME": "interactive",
        "SUBMIT_DIR": ROOT,
        "STEP_ID": 0,
        "NODEID": 0,
        **dict.fromkeys(["NODELIST", "STEP_NODELIST"], "localhost"),
        **dict.fromkeys(["NNODES", "STEP_NUM_NODES"], 1),
        **dict.fromkeys(["NTASKS", "STEP_NUM_TASKS", "CPUS_ON_NODE"], tasks),
        **dict.fromkeys(["TASKS_PER_NODE", "STEP_TASKS_PER_NODE"], tasks),
        **dict.fromkeys(["PROCID", "LOCALID"], rank),
    }
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


def srun(*args, tasks=2, **options):
    """The exit statuses of ranks started with the variables that srun sets."""
    job = LOOPBACK | {"MASTER_PORT": str(free_port())} | options
    ranks = [start(*args, **slurm_task(rank, tasks) | job) for rank in range(tasks)]
    return [status_of(rank) for rank in ranks]


def python(*args, **variables):
    return subprocess.Popen(
        [sys.executable, *map(str, args)],
        cwd=ROOT,
        env=os.environ | LOOPBACK | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def config_of(*args):
    return read_config(read_arguments([str(arg) for arg in args]))


def experiment_of(*args, **options):
    return build_experiment(config_of(*args), **options)
