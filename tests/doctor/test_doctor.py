"""`doctor` passes a sound machine, and fails one that computes a wrong number."""

import json
import subprocess
from subprocess import CompletedProcess

import pytest
import torch

from orthores.cli import main
from orthores.doctor.capacity import largest_that
from orthores.doctor.short_runs import check_runs
from orthores.doctor.update import check_update
from orthores.residual import projection
from orthores.training import ImageClassifier
from tests.commands import LOOPBACK
from tests.compiling import plant_zero_gradients

CPU = torch.device("cpu")
QUICK = ["--backend=aot_eager", "--seconds=0", "--trainer.accelerator=cpu"]
QUICK += ["--model.width=16", "--model.depth=1", "--model.heads=2", "--data.max_device_batch=4"]


@pytest.fixture(autouse=True)
def _no_graph_from_another_test():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def examine(folder, *args):
    status = main(["doctor", *QUICK, *args, f"--out={folder}/doctor.json"])
    report = json.loads((folder / "doctor.json").read_text())
    assert report["passed"] == (status == 0)
    return status, {finding["name"]: finding for finding in report["findings"]}


def test_a_sound_machine_passes(tmp_path, capsys, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    status, findings = examine(tmp_path, "--ranks=2")
    assert status == 0, findings
    assert [f["status"] for f in findings.values()] == ["ok"] * 7 + ["measured"] * 4
    assert findings["a continued run"]["values"]["error"] == 0
    for name in "2 ranks", "2 sharded ranks":
        assert findings[name]["values"]["error"] < 1e-4
        assert "the 2 were compiled" in findings[name]["text"]
    assert findings["the largest device batch"]["values"]["device_batch"] > 100
    assert "Every check that ran has passed." in capsys.readouterr().out


def test_planted_zero_gradients_fail(tmp_path, capsys, monkeypatch):
    plant_zero_gradients(monkeypatch)
    status, findings = examine(tmp_path)
    failed = [name for name, finding in findings.items() if finding["status"] == "failed"]
    assert status == 1
    assert failed == ["update in 32-true, compiled", "update in bf16-mixed, compiled"]
    assert "Do not rely on this machine" in capsys.readouterr().out


def test_ranks_that_had_to_give_up_compiling_fail(tmp_path, monkeypatch):
    said = "warning: training without torch.compile, under which torch 2.11 gets the step wrong: x"
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: CompletedProcess([], 0, "", said))
    *_, finding = check_runs(CPU, 2, tmp_path)
    assert (finding.status, finding.text) == (
        "failed",
        "compiled, torch 2.11 gets the step wrong: x",
    )


def test_an_update_that_gives_nan_fails(monkeypatch):
    monkeypatch.setattr(projection, "gated_update", lambda x, f, *args: (x + f) * torch.nan)
    finding = next(check_update(CPU, "aot_eager"))
    assert (finding.status, finding.values["error"]) == ("failed", None)


def test_a_resume_that_loses_the_momentum_fails(tmp_path, monkeypatch):
    def forgetful(task, checkpoint):
        checkpoint["optimizer_states"][0]["state"].clear()

    monkeypatch.setattr(ImageClassifier, "on_load_checkpoint", forgetful)
    assert next(check_runs(CPU, 1, tmp_path)).status == "failed"


@pytest.mark.parametrize("limit", [1, 2, 3, 100, 1000, 10**6])
def test_the_search_for_a_batch_ends_just_below_the_limit(limit):
    found = largest_that(lambda size: size <= limit)
    assert found == 0 if limit == 1 else 8 / 9 * min(limit, 2**15) <= found <= limit
