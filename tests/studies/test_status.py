"""`status` tells live runs from dead ones, and needs no torch."""

import errno
import json
import os
import re
import subprocess
import sys
import time

from orthores.cli import main
from orthores.runs import logs
from orthores.storage.run_folder import RunFolder
from orthores.studies import slurm
from orthores.studies.status import read_statuses
from tests.commands import ROOT, VIT, output, refusal, result_of, start
from tests.reports.synthetic import amend, write_manifest, write_run
from tests.runs.mishaps import FLAG


def lines(capsys, folder):
    capsys.readouterr()
    assert main(["status", str(folder)]) == 0
    table = capsys.readouterr().out.partition("\n\n")[0]
    return [re.split(r"  +", line) for line in table.splitlines()[1:]]


def states(folder):
    return [status.state for status in read_statuses(folder)[0]]


def run_in(folder, status, **entries):
    return amend(write_run(folder, status=status), total_steps=1000, **entries)


def test_a_live_run_and_the_same_run_killed(tmp_path, capsys):
    run = tmp_path / "run"
    command = ["fit", *VIT, FLAG, "--trainer.log_every_n_steps=1", f"--run_dir={run}"]
    process = start(*command, MISHAP="step 7 wait")
    while process.is_alive() and not (run / "waiting").exists():
        time.sleep(0.02)
    try:
        ((name, state, at, score, left),) = lines(capsys, tmp_path)
    finally:
        process.kill()
        process.join()
    assert (name, state) == ("run", "running") and at in ("4/8", "5/8", "6/8", "7/8")
    assert score == f"{result_of(run)['val_acc1']:.2f} top-1 (%)"
    assert re.fullmatch(r"\d\d:\d\d", left)
    assert result_of(run)["status"] == "running"
    assert lines(capsys, run)[0][:3] == ["run", "killed", "4/8"]


def test_a_run_shows_its_step_and_pace_before_its_first_checkpoint(tmp_path, capsys, monkeypatch):
    folder = RunFolder(run_in(tmp_path / "run", "running", steps=0, val_acc1=None))
    folder.metrics.unlink()
    folder.add_launch({"time": "1970-01-01T00:00:00+00:00"})
    monkeypatch.setattr(logs, "_MAX_WAITING_SECONDS", 0)
    logs.TableLogger(folder, []).log_metrics({"train/loss": 1.0, "train/lr": 0.1}, 100)
    os.utime(folder.metrics, (60, 60))
    monkeypatch.setattr(RunFolder, "is_live", lambda _: True)
    assert lines(capsys, tmp_path) == [["run", "running", "100/1000", "-", "09:00"]]


def test_every_planned_run_has_a_line(tmp_path, capsys, monkeypatch):
    run_in(tmp_path / "done", "done")
    run_in(tmp_path / "stopped", "interrupted", steps=250, seconds=1800)
    run_in(tmp_path / "nan", "diverged", steps=10, val_acc1=None)
    (run_in(tmp_path / "cut", "done") / "result.json").write_text("{")
    (tmp_path / "submitted.job").write_text("7_0\n")
    monkeypatch.setattr(slurm, "_queue", lambda: {"7_0"})
    names = "done", "stopped", "nan", "cut", "submitted", "later"
    write_manifest(tmp_path, "t", [(name, "", name, 0) for name in names])
    assert lines(capsys, tmp_path) == [
        ["done", "done", "1000/1000", "50.00 top-1 (%)", "-"],
        ["stopped", "interrupted", "250/1000", "50.00 top-1 (%)", "1:30:00"],
        ["nan", "diverged", "10/1000", "-", "-"],
        ["cut", "damaged", "-", "-", "-"],
        ["submitted", "queued", "-", "-", "-"],
        ["later", "waiting", "-", "-", "-"],
    ]
    monkeypatch.setattr(slurm, "_queue", lambda: None)
    assert states(tmp_path)[-2:] == ["unknown", "waiting"]


def test_a_run_whose_lock_cannot_be_seen_is_not_guessed_at(tmp_path, monkeypatch):
    folder = RunFolder(run_in(tmp_path / "run", "running"))
    folder.launches.write_text(json.dumps([{"hardware": {"host": "another node"}}]))
    assert states(tmp_path) == ["unknown"]
    for path in folder.path.iterdir():
        os.utime(path, (0, 0))
    assert states(tmp_path) == ["killed"]

    def no_locks(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    (folder.path / ".lock").touch()
    monkeypatch.setattr(os, "lockf", no_locks)
    assert states(tmp_path) == ["unknown"]


def test_a_folder_without_runs_is_refused(tmp_path, capsys):
    assert "no runs" in refusal(capsys, "status", tmp_path)


def test_released_runs_are_shown_without_heavy_imports():
    code = (
        "import sys; from orthores.cli import main; main(sys.argv[1:]); "
        "print({'torch', 'numpy', 'pandas', 'matplotlib'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, "status", ROOT / "tests/samples"]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert printed.splitlines()[-3::2] == ["8 done, 1 waiting, 3 interrupted", "set()"]


def test_the_time_left_is_that_of_the_whole_sweep(tmp_path, capsys):
    run_in(tmp_path / "a/seed_0", "done", seconds=3600)
    run_in(tmp_path / "b/seed_0", "interrupted", steps=250, seconds=1800)
    write_manifest(tmp_path, "t", [(f"{a}/seed_{s}", "", a, s) for a in "ab" for s in (0, 1)])
    # An hour and a half for the stopped run, and one and two hours for the second seeds.
    assert "About 4:30:00 left in all" in output(capsys, "status", tmp_path)
