"""`tune:` chooses each arm's values on a seed of its own, and compares the arms at them."""

import json
import sys

import numpy as np
import pytest
from scipy import stats

from orthores import load_runs
from orthores.cli import main, sweep
from orthores.config.identity import Settings
from orthores.config.layers import read_arguments
from orthores.reports.discovery import read_comparison
from orthores.reports.score_tables import score_table
from orthores.reports.tuning import tuning_contents
from orthores.scores import Score
from orthores.storage.files import checksum
from orthores.storage.imports import current_text
from orthores.studies import slurm
from orthores.studies.plan import CheckedRun
from tests.commands import refusal, result_of
from tests.reports.synthetic import amend, judge_by, write_run
from tests.studies.tiny import TINY, fit_in_this_process

STUDY = """
tune: {optimizer.lr: [0.001, 0.01, 0.1]}
arms:
  a: {model.width: 1}
  b: {model.width: 2}
seeds: [0, 1]
"""
# Top-1 by width and rate. At 0.1, the first arm scores best of all and then diverges.
SCORES = {1: {0.001: 40, 0.01: 60, 0.1: None, 1: None}, 2: {0.001: 30, 0.01: 50, 0.1: 70, 1: 20}}

CODE = {"orthores.seeds": checksum(current_text("orthores.seeds"))}


def settings_in(args):
    given = {a.key: json.loads(a.value) for a in read_arguments(args) if a.key != "run_dir"}
    return {"model.arch": "vit_nano", "data.name": "digits"} | given


def finish(run):
    settings = settings_in(run.args)
    score = SCORES[settings["model.width"]][settings["optimizer.lr"]]
    status = "diverged" if score is None else "done"
    write_run(run.folder, "Linear", run.seed, (score or 99) + run.seed % 2, status=status)
    amend(run.folder, settings=settings, own_code=CODE)


class Bench:
    """The real command, with runs whose scores are known."""

    def __init__(self, folder):
        self.study, self.out = folder / "study.yaml", folder / "out"
        self.study.write_text(STUDY)
        self.rounds, self.finish = [], finish

    def launch(self, runs, **_):
        self.rounds.append([run.name for run in runs])
        return next((stop for run in runs if (stop := self.finish(run))), 0)

    def sweep(self, *flags):
        self.rounds.clear()
        return main(["sweep", str(self.study), "--out", str(self.out), *flags])

    def scores(self):
        rows = score_table(read_comparison(self.out)).rows
        return [
            (row["Arm"], row["Tuned"].removesuffix(" (edge)"), row["n"], row["Score"].parts["mean"])
            for row in rows
        ]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    monkeypatch.setattr(
        sweep.Checker, "check", lambda _, args: CheckedRun(Settings(settings_in(args)))
    )
    monkeypatch.setattr(sweep, "run_locally", bench.launch)
    monkeypatch.setattr(sweep, "report_on", lambda folder: None)
    return bench


BEST = [("a", "optimizer.lr=0.01", 2, 60.5), ("b", "optimizer.lr=0.1", 2, 70.5)]
SEEDS = ["a/lr=0.01/seed_0", "b/lr=0.1/seed_0", "a/lr=0.01/seed_1", "b/lr=0.1/seed_1"]


def test_each_arm_is_compared_at_its_own_best(bench, capsys):
    assert bench.sweep() == 0
    trials = [f"{arm}/tuning/lr={lr}/seed_1000" for arm in "ab" for lr in (0.001, 0.01, 0.1)]
    assert bench.rounds == [trials, SEEDS]
    assert bench.scores() == BEST
    (warning,) = read_comparison(bench.out).all_warnings()
    assert "The best optimizer.lr of b, 0.1, is the largest of its list" in warning
    rows = score_table(read_comparison(bench.out)).rows
    assert [row["Tuned"].endswith("(edge)") for row in rows] == [False, True]
    printed = capsys.readouterr().out
    assert "0 of 10 runs finished" in printed and warning in printed
    assert bench.sweep() == 0 and not bench.rounds


def test_the_figure_shows_each_trial(bench):
    bench.sweep()
    plot, table = tuning_contents("", read_comparison(bench.out).groups[0])
    (axes,) = plot.figure.axes
    a, a_best, a_diverged, b, b_best = (line.get_xydata() for line in axes.lines)
    np.testing.assert_array_equal(a, [[0.001, 40], [0.01, 60], [0.1, np.nan]])
    np.testing.assert_array_equal(b, [[0.001, 30], [0.01, 50], [0.1, 70]])
    assert (a_best.tolist(), b_best.tolist(), a_diverged[0, 0]) == ([[0.01, 60]], [[0.1, 70]], 0.1)
    assert axes.get_xscale() == "log"
    assert [row["Chosen"] for row in table.rows] == ["", "yes", "", "", "", "yes"]


def test_a_lower_score_wins_if_the_task_says_so(bench):
    def finish_with_a_loss(run):
        finish(run)
        value = result_of(run.folder)["val_acc1_best5"]
        judge_by(run.folder, {Score("loss", "min"): (100 - value, value)})

    bench.finish = finish_with_a_loss
    bench.sweep()
    assert bench.rounds[1][:2] == ["a/lr=0.001/seed_0", "b/lr=0.001/seed_0"]  # the first of a tie
    assert "of b, 0.001, is the smallest" in read_comparison(bench.out).warnings[1]


@pytest.mark.parametrize("stop_at", ["b/tuning/lr=0.01/seed_1000", "b/lr=0.1/seed_0"])
def test_the_same_command_continues_either_stage(bench, stop_at):
    bench.finish = lambda run: 15 if run.name == stop_at else finish(run)
    assert bench.sweep() == 143
    comparison = read_comparison(bench.out)
    assert [len(arm.runs) for _, arm in comparison.arms()] == [2, 2]
    assert ("The tuning of b is not finished." in comparison.warnings) == ("tuning" in stop_at)
    assert list(tuning_contents("", comparison.groups[0]))
    bench.finish = finish
    assert bench.sweep() == 0
    assert stop_at in bench.rounds[0] and bench.scores() == BEST


def test_a_failed_trial_holds_back_only_its_arm(bench, capsys):
    bench.finish = lambda run: None if run.name.startswith("b/tuning/lr=0.1/") else finish(run)
    assert bench.sweep() == 1
    assert bench.rounds[1:] == [SEEDS[::2]]
    assert "b/tuning/lr=0.1/seed_1000: failed" in capsys.readouterr().err


def test_an_arm_that_always_diverges_gets_no_seeds(bench):
    bench.study.write_text(STUDY.replace("0.001, 0.01, 0.1", "0.1, 1"))
    assert bench.sweep() == 1
    assert bench.scores() == [("a", "", 0, None), BEST[1]]
    assert "No tuning run of a gave a score" in read_comparison(bench.out).warnings[0]


def test_a_longer_list_repeats_only_what_it_changes(bench):
    bench.study.write_text(STUDY.replace(", 0.1]", "]"))
    bench.sweep()
    bench.sweep("--seeds", "7")
    bench.study.write_text(STUDY.replace("0.1]", "0.1, 1]"))
    assert bench.sweep() == 0
    assert len(bench.rounds[0]) == 4 and bench.rounds[1] == SEEDS[1::2]
    assert [row[1:3] for row in bench.scores()] == [(BEST[0][1], 3), (BEST[1][1], 2)]
    (left_out,) = read_comparison(bench.out).warnings
    assert left_out.count("b/lr=0.01/seed_") == 3


def test_parts_add_up_and_unequal_lists_are_named(bench):
    bench.sweep("--only", "a")
    bench.study.write_text(STUDY.replace("0.1]", "0.1, 1]"))
    bench.sweep("--only", "b")
    assert bench.scores() == BEST
    assert read_comparison(bench.out).warnings == ["The arms were not tuned over the same values."]


def test_several_options_are_tuned_together_at_each_grid_point(bench):
    tune = "{optimizer: {lr: [0.001, 0.01]}, model.depth: [1, 2]}\ngrid: {model.heads: [1, 2]}"
    bench.study.write_text(STUDY.replace("{optimizer.lr: [0.001, 0.01, 0.1]}", tune))
    assert bench.sweep() == 0
    assert len(bench.rounds[0]) == 16 and bench.rounds[1][3] == "heads=2/b/lr=0.01/depth=1/seed_0"
    plot, _ = tuning_contents("", read_comparison(bench.out).groups[1])
    assert plot.figure.axes[1].lines[0].get_xydata().tolist() == [[1, 60], [2, 60]]


@pytest.mark.parametrize(
    ("old", "new", "flags", "message"),
    [
        ("[0.001, 0.01, 0.1]", "0.1", [], "two or more plain values"),
        ("0.001,", "1e-2,", [], "would share a folder"),
        ("optimizer.lr", "seed_everything", [], "sets each run's seed"),
        ("width: 2", "width: 2, optimizer.lr: 1", [], "would overrule the optimizer.lr of b"),
        ("", "", ["--optimizer.lr", "1"], "would overrule the tuned optimizer.lr"),
        ("", "", ["--seeds", "1000"], "its score would be biased"),
        ("seeds:", "tune_seed: 1\nseeds:", [], "the seed 1 chooses the tuned values"),
    ],
)
def test_unfair_or_false_tuning_is_refused(bench, capsys, old, new, flags, message):
    bench.study.write_text(STUDY.replace(old, new))
    assert message in refusal(capsys, "sweep", bench.study, "--out", bench.out, *flags)
    assert not bench.out.exists()


def test_a_dry_run_shows_both_stages(bench, capsys):
    assert bench.sweep("--dry_run") == 0
    printed = capsys.readouterr().out
    assert printed.count("--seed_everything 1000") == 6 and not bench.out.exists()
    assert "# then b at its best, with seeds [0, 1]" in printed


def test_both_stages_are_submitted_as_jobs(bench, monkeypatch):
    def submit(runs, executor, program, jobs):
        """Each job brings a prepared run into place."""
        for run in runs:
            finish(run)
            run.folder.rename(f"{run.folder}.prepared")
        code = "import os, sys; to = sys.argv[sys.argv.index('--run_dir') + 1]; "
        code += "os.rename(to + '.prepared', to)"
        return really_submit(runs, executor, [sys.executable, "-c", code], jobs)

    create, really_submit = slurm.create_executor, slurm._submit
    monkeypatch.setattr(slurm, "create_executor", lambda *args: create(*args, cluster="local"))
    monkeypatch.setattr(slurm, "_submit", submit)
    assert bench.sweep("--only", "a", "--seeds", "1", "--slurm") == 0
    assert bench.scores() == [("a", "optimizer.lr=0.01", 1, 61)] and not bench.rounds


def test_real_runs_are_tuned_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "run_locally", fit_in_this_process)
    (tmp_path / "study.yaml").write_text(
        "base: configs/quickstart.yaml\nsettings: {model.depth: 1, schedule.warmup_epochs: 0}\n"
        "tune: {optimizer.lr: [1e-6, 3e-2, 1e30]}\narms: {linear: {model.policy: Linear}}"
    )
    out = tmp_path / "out"
    assert main(["sweep", str(tmp_path / "study.yaml"), "--out", str(out), *TINY]) == 0
    trials = [result_of(folder) for folder in out.glob("linear/tuning/*/seed_1000")]
    assert sorted(trial["status"] for trial in trials) == ["diverged", "done", "done"]
    best = max((t for t in trials if t["status"] == "done"), key=lambda t: t["val_acc1_best5"])
    rate = best["settings"]["optimizer.lr"]
    found = load_runs(out).results[["seed", "status", "optimizer.lr"]]
    assert found.to_numpy().tolist() == [[0, "done", rate]]
    assert {"tuning.png", "tuning_runs.csv"} <= {path.name for path in (out / "report").iterdir()}


@pytest.mark.parametrize("others", [1, 4])
def test_intervals_are_corrected_for_the_number_of_comparisons(tmp_path, others):
    scores = np.random.default_rng(0).normal(50, 1, (1 + others, 5))
    for arm, policy in enumerate(["Linear", "M", "N", "O", "P"][: 1 + others]):
        for seed in range(5):
            write_run(tmp_path / f"{policy}{seed}", policy, seed, float(scores[arm, seed]))
    table = score_table(read_comparison(tmp_path))
    expected = stats.ttest_rel(scores[1], scores[0]).confidence_interval(1 - 0.05 / others)
    found = table.rows[1]["Δ score"].parts
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected))
    said = "4 comparisons with one baseline (Bonferroni). Each is a 98.75% interval"
    assert (said in table.caption) == (others == 4)


OWN_TUNE = """
arms:
  a: {model.width: 1, optimizer.lr: 0.001}
  b: {model.width: 2, tune: {optimizer.lr: [0.01, 0.1, 1]}}
seeds: [0, 1]
"""


def test_one_arm_may_be_tuned_and_another_not(bench):
    bench.study.write_text(OWN_TUNE)
    assert bench.sweep() == 0
    trials = [f"b/tuning/lr={lr}/seed_1000" for lr in (0.01, 0.1, 1)]
    assert bench.rounds == [[*trials, "a/seed_0", "a/seed_1"], [SEEDS[1], SEEDS[3]]]
    assert bench.scores() == [("a", "", 2, 40.5), BEST[1]]
    found = read_comparison(bench.out)
    assert [row["Trials"] for row in score_table(found).rows] == [0, 3]
    assert not found.all_warnings()
    assert bench.sweep() == 0 and not bench.rounds


def test_an_arms_own_options_are_tuned_together_with_the_studys(bench):
    bench.study.write_text(STUDY.replace("b: {", "b: {tune: {policy_lr_scale: [0.1, 1]}, "))
    assert bench.sweep() == 0
    assert bench.rounds[1][:2] == [SEEDS[0], "b/lr=0.1/policy_lr_scale=0.1/seed_0"]
    found = read_comparison(bench.out)
    assert [row["Trials"] for row in score_table(found).rows] == [3, 6]
    assert all("of its list" in warning for warning in found.all_warnings())
    assert len(list(tuning_contents("", found.groups[0]))) == 2


@pytest.mark.parametrize(
    ("old", "new", "flags", "message"),
    [
        ("width: 2,", "width: 2, optimizer.lr: 1,", [], "would overrule the optimizer.lr of b"),
        ("[0.01, 0.1, 1]", "0.1", [], "arms.b.tune.optimizer.lr: expected"),
        ("arms:", "grid:\n size:", [], "tune belongs to the study, an arm or a rung"),
        ("", "", ["--optimizer.lr=1"], "would overrule the tuned optimizer.lr"),
    ],
)
def test_an_arms_tune_is_checked_as_the_studys_is(bench, capsys, old, new, flags, message):
    bench.study.write_text(OWN_TUNE.replace(old, new))
    assert message in refusal(capsys, "sweep", bench.study, "--out", bench.out, *flags)


@pytest.mark.parametrize("study", [STUDY, OWN_TUNE])
def test_a_seed_that_left_the_file_leaves_the_report_but_one_from_a_flag_stays(bench, study):
    bench.study.write_text(study)
    assert bench.sweep() == bench.sweep("--seeds", "5") == 0
    bench.study.write_text(study.replace("[0, 1]", "[0]"))
    assert bench.sweep() == 0
    found = read_comparison(bench.out)
    assert [[run.seed for run in arm.runs] for _, arm in found.arms()] == [[0, 5]] * 2
    (left_out,) = (warning for warning in found.warnings if "no longer in the study" in warning)
    assert left_out.count("seed_1") == 2
