"""Each way of starting `fit` gives the ranks that were meant, or advice.

The SLURM variables are those of a real SLURM 22.05 on one node.
"""

import dataclasses
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.utilities import rank_zero_only
from lightning_utilities.core.rank_zero import rank_zero_only as plain_rank_zero_only

from orthores.data import batch_loader
from orthores.data.plan import BatchLimits, make_plan
from orthores.errors import InputError
from orthores.runs import hardware as machine
from orthores.runs.hardware import resolve_hardware
from orthores.runs.progress import idle_hardware
from tests.commands import (
    ROOT,
    VIT,
    config_of,
    fit,
    python,
    refusal,
    slurm_task,
    srun,
)

SRUN = slurm_task(3, 8)
ALLOCATION = {
    f"SLURM_{name}": SRUN[f"SLURM_{name}"]
    for name in ("JOB_ID", "JOB_NAME", "NNODES", "NODELIST", "NTASKS", "SUBMIT_DIR")
}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "GROUP_RANK": "0", "RANK": "3", "LOCAL_RANK": "3"}
TORCHRUN |= {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}
WAYS = {
    "salloc, then srun": (SRUN, 8),
    "sbatch, then srun": (SRUN | {"SLURM_JOB_NAME": "job", "SLURM_NTASKS_PER_NODE": "8"}, 8),
    "srun with fewer tasks than its job": (slurm_task(3, 4) | {"SLURM_NTASKS_PER_NODE": "8"}, 4),
    "srun bash wrapper.sh": (SRUN | {"SLURM_JOB_NAME": "bash"}, 8),
    "torchrun under srun": (slurm_task(0, 1) | TORCHRUN, 8),
    "salloc's shell": (ALLOCATION, 1),
    "salloc's shell on the node": (
        slurm_task(0, 8) | {"SLURM_STEP_ID": "4294967290", "SLURM_STEP_NUM_TASKS": "1"},
        1,
    ),
    "a batch script": (ALLOCATION | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}, 1),
}


@pytest.fixture(scope="module")
def defaults():
    return config_of().trainer


@pytest.fixture
def resolve(monkeypatch, defaults):
    """The hardware under these variables, on a machine that shows so many GPUs."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for marker in rank_zero_only, plain_rank_zero_only:  # each Trainer sets their rank for good
        monkeypatch.setattr(marker, "rank", 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "sm_100"])
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(machine, "_driver_lists_gpus", lambda: False)

    def resolved(variables, visible=8, **options):
        os.environ.update(variables)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
        return resolve_hardware(dataclasses.replace(defaults, **options))

    return resolved


@pytest.mark.parametrize("way", WAYS)
def test_a_launcher_gives_each_rank_its_gpu(resolve, way):
    variables, ranks = WAYS[way]
    hardware = resolve(variables)
    assert (hardware.world_size, hardware.device.index) == (ranks, 3 if ranks > 1 else 0)
    hardware.trainer_options["plugins"][0].validate_settings(ranks, 1)
    assert any("put srun before" in note for note in idle_hardware(hardware)) == (ranks == 1)


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM is for Linux")
def test_a_command_typed_into_a_shell_from_srun_runs_alone(resolve):
    with subprocess.Popen(["sh"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdin.write(b"echo started\n")
        shell.stdin.flush()
        shell.stdout.readline()
        task = slurm_task(0, 8) | {"SLURM_JOB_NAME": "bash", "SLURM_TASK_PID": str(shell.pid)}
        assert resolve(task).world_size == 1


UNEVEN = {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_TASKS_PER_NODE": "5,3"}


@pytest.mark.parametrize(
    ("variables", "options", "advice"),
    [
        (SRUN, {"visible": 1}, "--gpus-per-node=8, without --gpus-per-task"),
        (SRUN, {"visible": 1, "devices": 1}, "--gpus-per-node=8, without --gpus-per-task"),
        (SRUN, {"devices": 2}, "leave both out"),
        (SRUN | UNEVEN, {}, "--ntasks-per-node"),
        (TORCHRUN, {"visible": 4}, "--nproc-per-node 4"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, {}, "use torchrun or srun"),
        ({}, {"visible": 0, "accelerator": "cuda"}, "sees no GPU"),
    ],
)
def test_a_launch_that_cannot_work_is_refused_with_advice(resolve, variables, options, advice):
    with pytest.raises(InputError, match=advice):
        resolve(variables, **options)


def _old_driver(device=None):
    raise RuntimeError("The NVIDIA driver on your system is too old (found 12020). Please update")


@pytest.mark.parametrize(
    ("capability", "cause"),
    [(_old_driver, "driver on your system is too old"), (lambda device: (7, 0), "capability 7.0")],
)
def test_unusable_gpus_are_named(resolve, monkeypatch, capability, cause):
    monkeypatch.setattr(torch.cuda, "get_device_capability", capability)
    hardware = resolve({})
    assert hardware.device.type == "cpu" and cause in idle_hardware(hardware)[0]
    for asking in {"accelerator": "cuda"}, {"devices": 2}:
        with pytest.raises(InputError, match=cause):
            resolve({}, **asking)


def test_idle_gpus_are_named(resolve):
    unused, exact = idle_hardware(resolve({}))
    assert "--trainer.devices 8 uses them all" in unused and "tensor cores" in exact
    assert "GPUs are unused" in idle_hardware(resolve({}, accelerator="cpu"))[0]
    assert idle_hardware(resolve({}, devices=8, precision="auto")) == []


@pytest.mark.parametrize(
    ("variables", "bound_to", "workers"),
    [
        ({}, 192, 23),
        (SRUN | {"SLURM_CPUS_PER_TASK": "24"}, 24, 23),
        (SRUN | {"SLURM_CPUS_PER_TASK": "24"}, 1, 0),
        (SRUN | {"SLURM_CPUS_ON_NODE": "32"}, 192, 3),
        ({"ORTHORES_CORES": "6"}, 192, 5),
    ],
)
def test_workers_follow_a_ranks_cores(resolve, monkeypatch, variables, bound_to, workers):
    monkeypatch.setattr(batch_loader, "usable_cores", lambda: bound_to)
    environment = resolve(variables, devices=8).trainer_options["plugins"][0]
    strategy = SimpleNamespace(cluster_environment=environment)
    assert batch_loader.spare_cores(SimpleNamespace(num_devices=8, strategy=strategy)) == workers


def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(128), raising=False)
    monkeypatch.setattr(batch_loader, "_CPU_QUOTA", tmp_path / "cpu.max")
    for quota, cores in ("800000 100000\n", 8), ("max 100000\n", 128):
        (tmp_path / "cpu.max").write_text(quota)
        assert batch_loader.usable_cores() == cores


def test_fit_begins_with_what_it_runs_on(tmp_path, capsys):
    fit(tmp_path, *VIT, "--data.max_device_batch=8", "--trainer.max_steps=1")
    assert capsys.readouterr().out.splitlines()[0] == (
        "Training on CPU, 1 rank, 32-true, batch 16 = 1 x 8 x 2 (ranks x examples x passes), "
        "not compiled."
    )


def test_a_notebook_is_refused_several_ranks_before_training(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    message = refusal(capsys, "fit", *VIT, "--trainer.devices=2", "--run_dir", tmp_path / "run")
    assert "-m orthores" in message and not (tmp_path / "run").exists()


def test_a_trial_run_and_a_time_limit_hold_for_two_ranks(tmp_path):
    command, log = ["fit", *VIT, "--run_dir", tmp_path / "run"], tmp_path / "log"
    assert srun(*command, "--trainer.fast_dev_run=2", log=log) == [0, 0]
    assert log.read_text().count("2 of 8 steps") == 1 and not (tmp_path / "run").exists()
    assert srun(*command, "--trainer.max_time=00:00:00:00", log=log) == [0, 0]
    assert log.read_text().count("1 of 8 steps") == 1


# Like NCCL, these ranks end only together, at exit. Each says when it has left `main`.
LIKE_NCCL = """
import atexit, os, subprocess
from torch import distributed
from orthores.cli import main

join, wait = distributed.init_process_group, subprocess.Popen.wait

def join_until_exit(*args, **kwargs):
    join(*args, **kwargs)
    atexit.register(distributed.barrier)

def announced_wait(process, timeout=None):
    if "fit" in process.args:
        print("waiting for a rank", flush=True)
    return wait(process, timeout)

distributed.init_process_group, subprocess.Popen.wait = join_until_exit, announced_wait
print("rank", (main(), os.environ["LOCAL_RANK"]), flush=True)
"""


def test_rank_0_waits_for_no_rank_before_all_have_ended_nccl(tmp_path):
    (tmp_path / "program.py").write_text(LIKE_NCCL)
    options = ["--trainer.devices=2", "--trainer.max_steps=1", "--run_dir", tmp_path / "run"]
    process = python(tmp_path / "program.py", "fit", *VIT, *options)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert output.index("rank (0, '0')") < output.index("waiting for a rank")


@pytest.mark.parametrize(("batch", "limit", "named"), [(11, 8, 10), (514, 256, 513)])
def test_a_batch_that_falls_into_tiny_passes_names_a_better_one(batch, limit, named, recwarn):
    def plan(size):
        return make_plan(
            train_size=1000, global_batch=size, limits=BatchLimits(), max_device_batch=limit
        )

    assert plan(named).device_batch >= limit / 2 and not recwarn
    assert plan(batch).device_batch <= 2  # as in the release
    assert f"a batch of {named} suits" in str(recwarn.pop().message)


def test_the_batch_script_asks_for_memory_and_hands_on_its_cores(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$SRUN_CPUS_PER_TASK"\n')
    (tmp_path / "srun").chmod(0o755)
    script = ROOT / "examples/fit.sbatch"
    job = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "12"}
    assert subprocess.check_output(["bash", script], env=job) == b"12\n"
    assert re.search(r"^#SBATCH --mem", script.read_text(), re.MULTILINE)
