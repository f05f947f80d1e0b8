"""What a machine does to a run ends in one message, whose advice works."""

import os
import shlex
import sys
from types import SimpleNamespace

import pytest
from torch import nn

from orthores.cli import main
from orthores.runs.failures import explained_failure
from orthores.training import ImageClassifier
from tests.commands import VIT, fit, python, refusal, result_of, start, status_of
from tests.runs.mishaps import FLAG


@pytest.mark.parametrize("passes", [[], ["--trainer.accumulate_grad_batches=2"]])
def test_the_advice_after_running_out_of_memory_works(tmp_path, monkeypatch, capsys, passes):
    command = ["fit", *VIT, FLAG, *passes, f"--trainer.default_root_dir={tmp_path}"]
    monkeypatch.setenv("MISHAP", "step 6 no_memory")
    assert main(command) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("error: out of memory")
    assert main([*command, *shlex.split(message.partition(", add ")[2])]) == 0
    (folder,) = tmp_path.iterdir()
    assert result_of(folder)["changes"][0].startswith("At step 4")


@pytest.mark.parametrize(
    ("text", "is_the_loaders"),
    [
        ("It is possible that dataloader's workers are out of shared memory.", True),
        ("unable to allocate shared memory(shm) for file </torch_1_2_3>: No space left", True),
        ("out of resource: shared memory, Required: 131072, Hardware limit: 101376.", False),
        ("NCCL error: Error while creating shared memory segment /dev/shm/nccl-a1", False),
    ],
)
def test_only_the_loaders_shared_memory_is_blamed_on_them(tmp_path, text, is_the_loaders):
    plan = SimpleNamespace(device_batch=2)
    failure = explained_failure(RuntimeError(text), plan, tmp_path, passes_given=False)
    assert "loading workers" in str(failure) if is_the_loaders else failure is None


def test_a_killed_worker(tmp_path):
    command, log = ["fit", *VIT, FLAG, "--data.num_workers=1"], tmp_path / "log"
    process = start(*command, "--run_dir", tmp_path / "run", MISHAP="step 2 kill_worker", log=log)
    assert status_of(process) == 1
    assert "error: a data loading worker was killed" in log.read_text()
    assert "Traceback" not in log.read_text()


def test_a_killed_rank(tmp_path):
    command = ["train.py", "fit", *VIT, FLAG, "--trainer.devices=2", "--run_dir", tmp_path]
    process = python(*command, MISHAP="step 6 SIGKILL 1")
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 1 and "Traceback" not in output, output
    assert output.count("error:") == 1 and "rank 1 was killed by SIGKILL" in output
    assert (result_of(tmp_path)["status"], result_of(tmp_path)["steps"]) == ("failed", 4)


def test_batch_norm_on_one_example_names_a_batch_that_works(tmp_path, monkeypatch, capsys):
    norm = nn.BatchNorm1d(10, affine=False)
    monkeypatch.setattr(
        ImageClassifier, "forward", lambda task, x: norm.train(task.training)(task.net(x))
    )
    options = [*VIT, "--data.max_device_batch=8", "--trainer.max_steps=1"]
    with pytest.warns(UserWarning, match="11 passes of 1"):
        message = refusal(capsys, "fit", *options, "--data.batch_size=11", "--run_dir", tmp_path)
    assert "data.batch_size: 11" in message and "use 10" in message
    assert fit(tmp_path, *options, "--data.batch_size=10")["status"] == "done"


def test_output_that_nobody_reads_is_no_error(monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as output, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stdout", output)
        assert main(["describe", *VIT]) == 141
    assert capsys.readouterr().err == ""
