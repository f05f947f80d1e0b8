import json
import os
import re
import signal
import time

import pytest
from filelock import FileLock

from orthores import load_runs
from orthores.cli import main
from orthores.reports.discovery import read_comparison
from orthores.reports.verdict import verdicts
from orthores.storage.run_folder import RunFolder
from tests.commands import start, status_of
from tests.studies.tiny import TINY, fit_in_this_process

STUDY = """
base: configs/quickstart.yaml
settings: {model.depth: 1, schedule.warmup_epochs: 0}
arms:
  linear: {model.policy: Linear}
  orthogonal: {model.policy: Orthogonal}
"""


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.yaml").write_text(STUDY)
    return tmp_path / "study.yaml"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "my sweep"


@pytest.fixture
def launched(monkeypatch):
    """The names of the runs that sweeps start. They train in this process, and get no report."""
    names = []

    def launch(runs, **_):
        names.extend(run.name for run in runs)
        return fit_in_this_process(runs)

    monkeypatch.setattr("orthores.cli.sweep.run_locally", launch)
    monkeypatch.setattr("orthores.cli.sweep.report_on", lambda folder: None)
    return names


@pytest.fixture
def sweep(study, out):
    return lambda *flags: main(["sweep", *TINY, str(study), "--out", str(out), *flags])


def result(folder):
    return json.loads((folder / "result.json").read_text())


def test_done_runs_are_skipped_and_changed_ones_refused(sweep, launched, study, out, capsys):
    assert sweep("--only", "lin*") == 0
    assert sweep("--only", "orthogonal") == 0
    assert list(load_runs(out).results["status"]) == ["done", "done"]
    assert sweep("--stream.num_images", "8") == 0  # changes no result
    assert launched == ["linear/seed_0", "orthogonal/seed_0"]

    before = (out / "sweep.json").read_bytes()
    for flags in ["--dry_run"], []:
        assert sweep("--optimizer.lr", "0.5", *flags) == 2
        assert "optimizer.lr: 0.001 -> 0.5" in capsys.readouterr().err
    assert (out / "sweep.json").read_bytes() == before and len(launched) == 2

    study.write_text(STUDY.replace("  orthogonal: {model.policy: Orthogonal}", ""))
    assert sweep() == 0
    with pytest.warns(UserWarning, match="no longer in the study.*orthogonal/seed_0"):
        assert list(load_runs(out).results["arm"]) == ["linear"]


def test_runs_come_seed_by_seed(sweep, capsys):
    assert sweep("--seeds", "5", "2", "--dry_run") == 0
    *names, total = [line for line in capsys.readouterr().out.splitlines() if line.startswith("#")]
    assert names == [f"# {a}/seed_{s}: new" for s in (5, 2) for a in ("linear", "orthogonal")]
    assert total.startswith("# Left to train: 16 steps in 4 runs, and ")


def test_a_warning_about_a_run_names_its_arm_once(sweep, study, recwarn):
    slow = "{model.policy: Orthogonal, schedule.warmup_epochs: 99}"
    tuned = "tune: {optimizer.lr: [1e-3, 2e-3]}"
    study.write_text(STUDY.replace("{model.policy: Orthogonal}", slow) + tuned)
    assert sweep("--dry_run") == 0
    warned = [str(warning.message) for warning in recwarn if "warm-up" in str(warning.message)]
    assert warned == ["orthogonal: the run ends within its warm-up of 99 epochs"]


def test_a_dry_run_counts_the_flops_that_the_runs_then_take(sweep, launched, out, capsys):
    assert sweep("--dry_run", "--time_steps=4") == 0
    said = capsys.readouterr().out
    assert re.search(r"About [\d.e-]+ hours", said) and not out.exists()
    assert sweep() == 0
    flops = sum(result(path.parent)["flops"] for path in out.glob("*/*/result.json"))
    assert f"{flops:.2e} FLOPs" in said


@pytest.mark.parametrize(
    "flags", [["--init_from=gone"], ["--data.name=folder", "--data.root=gone"]]
)
def test_a_dry_run_finds_what_is_missing(sweep, capsys, flags):
    assert sweep("--dry_run", *flags) == 2
    assert "gone" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extra", "flags", "message"),
    [
        ("  last: {model.policy: Ortogonal}", [], "last: model.policy: unknown policy"),
        ("  again: {model.policy: Linear}", [], "linear and again come to the same settings"),
        ("", ["--model.policy", "Linear"], "would overrule what linear stands for"),
        ("grid: {optimizer.lr: [0.1, 0.2]}", ["--optimizer.lr=1"], "would overrule what"),
        ("grid: {trainer.max_steps: [1, 2]}", ["--budget.flops=1e9"], "would overrule what"),
        (
            "grid: {budget.flops: [1e9, 2e9], size: {s: {trainer.max_steps: 1}}}",
            [],
            "s would overrule the grid value",
        ),
        (
            "grid: {optimizer.eps: [1e-6], kind: {sgd: {optimizer: SGD}}}",
            [],
            "has no optimizer.eps, so eps=1e-06 would be a false name",
        ),
        ("", ["--seed_everything", "1"], "--seeds"),
        ("", ["--only", "other"], "matches none of linear, orthogonal"),
        ("", ["--jobs", "0"], "1 or more"),
        ("", ["--dry"], "not an option of sweep"),
        ("", ["--slurm", "gpu"], "KEY=VALUE"),
        ("", ["--slurm", "nodes=2"], "one node"),
    ],
)
def test_nothing_starts_unless_all_is_well(
    sweep, launched, study, out, capsys, extra, flags, message
):
    study.write_text(STUDY + extra)
    assert sweep(*flags) == 2
    assert message in capsys.readouterr().err
    assert not launched and not out.exists()


def test_overruling_a_named_value_is_refused(sweep, study, capsys):
    study.write_text(STUDY + "grid: {size: {small: {model.width: 6}, large: {model.width: 9}}}")
    assert sweep("--dry_run") == 2
    assert "--model.width would overrule what small stands for" in capsys.readouterr().err


def test_one_sweep_at_a_time(sweep, launched, out, capsys):
    out.mkdir()
    with FileLock(out / ".sweep.lock"):
        assert sweep() == 2
    assert "another sweep" in capsys.readouterr().err and not launched


def test_a_diverged_run_is_listed_and_not_repeated(sweep, launched, study, capsys):
    study.write_text(STUDY + "  wild: {optimizer.lr: 1e30}")
    for _ in range(2):
        assert sweep("--only", "wild") == 1
        assert "wild/seed_0: diverged" in capsys.readouterr().err
    assert launched == ["wild/seed_0"]


def test_a_config_edited_during_the_sweep_is_noticed(
    sweep, launched, study, out, monkeypatch, capsys
):
    base = study.with_name("base.yaml")
    base.write_text("optimizer.lr: 0.1")
    study.write_text(STUDY.replace("configs/quickstart.yaml", "base.yaml"))

    def launch(runs, **_):
        base.write_text("optimizer.lr: 0.2")
        return fit_in_this_process(runs)

    monkeypatch.setattr("orthores.cli.sweep.run_locally", launch)
    assert sweep("--only", "linear") == 2
    assert "optimizer.lr: 0.2 -> 0.1" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="not the run the study asks for: optimizer.lr"):
        assert list(load_runs(out).results["status"]) == ["mismatched"]


def test_the_runs_of_a_killed_sweep_save_and_stop(study, out):
    endless = [*TINY, "--trainer.max_epochs", "1000", "--only", "linear"]
    run = RunFolder(out / "linear" / "seed_0")
    process = start("sweep", study, "--out", out, *endless)
    while not run.last.exists():
        assert process.is_alive()
        time.sleep(0.02)
    process.kill()
    while run.is_live():
        time.sleep(0.02)
    assert run.read_result().status == "interrupted"


def test_a_signal_saves_and_the_same_command_continues(study, out, capsys):
    longer = [*TINY, "--trainer.max_epochs", "12", "--trainer.limit_train_batches", "20"]
    args = ["sweep", str(study), "--out", str(out), "--only", "linear", *longer]
    run = out / "linear" / "seed_0"
    process = start(*args)
    while not (run / "checkpoints" / "last.ckpt").exists():
        assert process.is_alive()
        time.sleep(0.02)
    os.kill(process.pid, signal.SIGTERM)
    assert status_of(process) == 128 + signal.SIGTERM
    stopped = result(run)
    assert stopped["status"] == "interrupted" and 0 < stopped["steps"] < 240

    assert main(args) == 0
    printed = capsys.readouterr().out
    assert f"start linear/seed_0, from step {stopped['steps']}" in printed
    assert printed.splitlines()[-2:] == [
        f"Report:      {out / 'report' / 'index.html'}",
        f"TensorBoard: tensorboard --logdir '{out}'",
    ]
    assert (result(run)["status"], result(run)["steps"]) == ("done", 240)
    assert (out / "report" / "figure3.png").stat().st_size > 0


def test_parts_of_other_overrides_are_not_compared(sweep, launched, out):
    assert sweep("--only", "orthogonal", "--optimizer.lr", "0.02") == 0
    assert sweep("--only", "linear") == 0
    (verdict,) = verdicts(read_comparison(out))
    assert verdict.difference is None and "optimizer.lr is 0.02" in verdict.reason


@pytest.mark.parametrize(
    ("text", "culprit"),
    [
        ("grid: {size: {big: {model.policy: ReZero}}}\narms: {a: {model.policy: Linear}}", "big"),
        (
            "settings: {model.policy: ReZero}\n"
            "arms: {a: {base: configs/policies/linear.yaml, optimizer.lr: 0.1}}",
            "settings",
        ),
    ],
)
def test_an_arm_that_loses_its_rule_is_refused(sweep, study, capsys, text, culprit):
    study.write_text(text)
    assert sweep("--dry_run") == 2
    assert f"{culprit} would overrule the model.policy of the arm a" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rung", "arm", "flags", "cause"),
    [
        (
            "budget.tokens: 1e4",
            "trainer.max_steps: 400",
            [],
            "s would overrule the trainer.max_steps",
        ),
        ("budget.tokens: 1e4", "budget.flops: 1e9", [], "s would overrule the budget.flops"),
        ("", "trainer.max_steps: 400", ["--budget.tokens=1e4"], "--budget.tokens would overrule"),
        ("schedule.warmup_steps: 2", "schedule.warmup_epochs: 1", [], "warmup_epochs of a"),
        (
            "",
            "schedule.warmup_steps: 2",
            ["--schedule.warmup_epochs=0"],
            "warmup_steps of a",
        ),
        ("budget.tokens: null", "trainer.max_steps: 400, schedule.warmup_steps: 2", [], None),
    ],
)
def test_an_arm_that_loses_its_length_is_refused(study, capsys, rung, arm, flags, cause):
    axes = f"ladder: {{s: {{{rung}}}}}\narms: {{a: {{{arm}}}}}"
    study.write_text(f"base: configs/quickstart_text.yaml\n{axes}")
    assert main(["sweep", str(study), "--dry_run", *flags]) == (2 if cause else 0)
    assert (cause or "") in capsys.readouterr().err


def test_damaged_bookkeeping_is_written_again(sweep, launched, out):
    assert sweep("--only", "linear") == 0
    before = result(out / "linear/seed_0")["val_loss"]
    for name in "sweep.json", "linear/seed_0/result.json":
        (out / name).write_text("")
    with pytest.warns(UserWarning, match="damaged"):
        assert sweep("--only", "linear") == 0
    assert list(load_runs(out).results["val_loss"]) == [before]


def test_another_device_batch_keeps_earlier_runs_and_is_named(sweep, launched, out):
    assert sweep("--only", "linear") == 0
    assert sweep("--only", "linear", "--data.max_device_batch", "16") == 0
    comparison = read_comparison(out)
    assert launched == ["linear/seed_0"] and comparison.groups[0].arms[0].done
    assert "ran with another plan.device_batch" in comparison.all_warnings()[-1]


def test_losses_under_two_tokenizers_are_not_tuned_between(sweep, study, capsys):
    tune = "tune: {data.tokenizer: [bytes, characters]}\narms: {a: {model.policy: Linear}}"
    study.write_text(f"base: configs/quickstart_text.yaml\n{tune}")
    assert main(["sweep", str(study), "--dry_run"]) == 2
    assert "so the scores could not be compared" in capsys.readouterr().err


def test_a_huge_ladder_is_counted_before_it_is_built(sweep, study, capsys):
    names = ", ".join(f"n{index}: {{}}" for index in range(2000))
    study.write_text(f"arms: {{{names}}}\nladder: {{{names}}}")
    assert sweep("--dry_run") == 2
    assert "4,000,000 runs is more than the limit" in capsys.readouterr().err
