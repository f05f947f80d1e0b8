"""A verdict says only what the runs support, in the page, verdict.json and Python alike."""

import itertools
import json
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from orthores import InputError, load_runs
from orthores.cli import main
from orthores.reports import draw_figure, write_report
from orthores.reports.discovery import read_comparison
from orthores.reports.style import BLUE, RED
from orthores.reports.verdict import verdicts
from orthores.storage.run_folder import RunFolder
from tests.commands import VIT, fit, last, output
from tests.reports.synthetic import vit_sites, write_manifest, write_run
from tests.reports.test_scores import scores

BASELINE = [70.1, 71.9, 69.4, 72.0]


def write_arm(folder, policy, values, **options):
    for seed, value in enumerate(values):
        status = "diverged" if value is None else "done"
        write_run(folder / f"{policy}{seed}", policy, seed, value or 0, status=status, **options)


def test_the_page_opens_with_the_sentences_of_verdict_json(tmp_path):
    arms = {"Linear": BASELINE, "Orthogonal": [72.2, 73.8, 71.5, 74.1]}
    arms |= {"ReZero": [60, 62, 59, 62], "LayerScale": [71, 71, 70, 72]}
    for policy, values in arms.items():
        write_arm(tmp_path, policy, values, sites=vit_sites(1))
    page = write_report(tmp_path)
    stored = json.loads((page.parent / "verdict.json").read_text())
    found = {entry["arm"]: entry for entry in stored}
    words = {arm: entry["verdict"] for arm, entry in found.items()}
    assert words == {"Orthogonal": "better", "ReZero": "worse", "LayerScale": "undecided"}
    interval = stats.ttest_rel(arms["Orthogonal"], BASELINE).confidence_interval(1 - 0.05 / 3)
    assert (found["Orthogonal"]["low"], found["Orthogonal"]["high"]) == pytest.approx(interval)
    assert list(load_runs(tmp_path).verdicts["verdict"]) == list(words.values())

    text = page.read_text()
    order = [found["ReZero"]["sentence"], "differences.pdf", "figure3.pdf", "scores.csv"]
    assert sorted(order, key=text.index) == order


def test_the_last_validation_stands_unless_another_is_asked_for(tmp_path, capsys):
    write_run(tmp_path / "run", score=93.31)
    last, best = (output(capsys, "table", tmp_path, *flag) for flag in ([], ["--summary=best"]))
    assert "93.31" in last and "best" not in last
    assert "94.31" in best and "best validation," in best


def test_a_longer_run_is_not_credited_to_the_rule(tmp_path):
    write_arm(tmp_path, "Linear", BASELINE)
    write_arm(tmp_path, "Orthogonal", [80, 82, 79, 82], settings={"trainer.max_epochs": 6})
    (verdict,) = verdicts(read_comparison(tmp_path))
    assert (verdict.verdict, verdict.difference) == ("not comparable", None)
    assert "trainer.max_epochs is 6, not 2" in verdict.sentence
    assert "Δ score mean" not in scores(tmp_path)["Orthogonal"]


def test_an_arm_does_not_win_by_losing_its_worst_seeds(tmp_path, capsys):
    write_arm(tmp_path, "Linear", BASELINE)
    write_arm(tmp_path, "Orthogonal", [75.1, 76.8, 74.5, None])
    (verdict,) = verdicts(read_comparison(tmp_path))
    assert verdict.low > 0 and verdict.verdict == "undecided"
    assert "1 of 4 diverged" in output(capsys, "table", tmp_path).splitlines()[-3]


@pytest.mark.parametrize(("is_shared", "speed"), [(False, "100.0"), (True, "")])
def test_a_run_that_shared_its_device_has_no_time(tmp_path, is_shared, speed):
    run = write_run(tmp_path / "run")
    RunFolder(run).add_launch(
        {"time": "2026-01-01T00:00:00+00:00", "hardware": {"is_shared": is_shared}}
    )
    assert scores(tmp_path)["Linear"]["Images/s mean"] == speed
    assert load_runs(tmp_path).results["seconds"].isna().all() == is_shared


def test_a_numeric_axis_of_the_grid_is_a_figures_x_axis(tmp_path):
    entries = []
    for depth in 2, 4, 12:
        for policy, gain in ("Linear", 0), ("Orthogonal", depth / 4):
            folder = f"depth={depth}/{policy}"
            write_run(tmp_path / folder, policy, score=50 + gain, settings={"model.depth": depth})
            entries.append((folder, f"depth={depth}", policy, 0))
    write_manifest(tmp_path, "t", entries)
    axes = draw_figure(tmp_path, "grid", against="model.depth").axes[0]
    drawn = [line.get_xydata().tolist() for line in axes.lines]
    assert [[2, 50.5], [4, 51], [12, 53]] in drawn


def test_equal_arms_with_missing_and_diverged_runs_seldom_get_a_verdict(tmp_path):
    """A run diverges where its score would have been worst, which biases the rest."""
    for policy in "Linear", "Orthogonal", "ReZero":
        write_arm(tmp_path, policy, [50] * 5)
    comparison, generator = read_comparison(tmp_path), np.random.default_rng(0)
    (group,) = comparison.groups
    whole, false, trials = [arm.runs for arm in group.arms], 0, 400
    for _ in range(trials):
        shared = generator.normal(70, 1, 5)
        for arm, runs in zip(group.arms, whole, strict=True):
            for run, noise in zip(runs, generator.normal(size=5), strict=True):
                run.result["val_acc1"] = shared[run.seed] + noise
                run.result["status"] = "diverged" if noise < -1.2 else "done"
            arm.runs = [run for run in runs if generator.random() > 0.1]
        false += any(one.verdict in ("better", "worse") for one in verdicts(comparison))
    assert 0 < false <= 0.05 * trials


def test_a_figure_that_cannot_be_saved_fails_the_report(tmp_path):
    write_run(tmp_path / "run", sites=vit_sites(1))
    (tmp_path / "report/figure3.pdf").mkdir(parents=True)
    with pytest.raises(InputError, match="cannot write the report"):
        write_report(tmp_path)


def test_a_trial_test_leaves_the_whole_one_in_place(tmp_path):
    fit(tmp_path / "run", *VIT, "--data.holdout=0.1")
    command = ["test", f"--ckpt_path={last(tmp_path / 'run')}"]
    assert main(command) == 0
    stored = {path: path.read_bytes() for path in tmp_path.glob("run/evaluations/*")}
    assert main([*command, "--trainer.fast_dev_run=true"]) == 0
    assert stored and stored == {p: p.read_bytes() for p in tmp_path.glob("run/evaluations/*")}


def test_a_short_run_has_enough_points_for_figure_3(tmp_path):
    size = ["--model.arch=vit_nano", "--model.width=24", "--model.depth=1", "--model.heads=2"]
    data = ["--data.name=digits", "--data.batch_size=64", "--data.num_workers=0"]
    fit(tmp_path / "run", *size, *data, "--trainer.max_epochs=2", "--trainer.accelerator=cpu")
    assert load_runs(tmp_path).stream["step"].nunique() >= 20


def test_a_table_and_a_figure_show_the_test_split(tmp_path, capsys):
    tested = {}
    for policy in "Linear", "Orthogonal":
        run = tmp_path / policy
        fit(run, *VIT, "--data.holdout=0.1", f"--model.policy={policy}")
        said = output(capsys, "test", f"--ckpt_path={last(run)}")
        tested[policy] = float(re.search(r"test_loss +(\S+)", said)[1])
    chosen = ["--split=test", "--score=loss"]
    output(capsys, "table", tmp_path, *chosen, f"--out={tmp_path}/table.csv")
    rows = pd.read_csv(tmp_path / "table.csv")
    assert list(rows.iloc[:, 1]) == pytest.approx(list(tested.values()), abs=1e-5)
    figure = draw_figure(tmp_path, "differences", split="test", score="loss")
    gap = tested["Orthogonal"] - tested["Linear"]
    assert figure.axes[0].lines[-1].get_xdata()[0] == pytest.approx(gap, abs=1e-5)


def test_seven_arms_keep_the_papers_colours_and_their_intervals_stand_apart(tmp_path):
    entries, policies = [], ["Linear", "Orthogonal", *(f"Rule{index}" for index in range(5))]
    for depth, (gain, policy), seed in itertools.product([2, 4], enumerate(policies), [0, 1]):
        folder, score = f"depth={depth}/{policy}/{seed}", 50 + gain * (1 + seed)
        write_run(tmp_path / folder, policy, seed, score, settings={"model.depth": depth})
        entries.append((folder, f"depth={depth}", policy, seed))
    write_manifest(tmp_path, "t", entries)
    figure = draw_figure(tmp_path, "grid", against="model.depth")
    colours = [line.get_color() for line in figure.legends[0].get_lines()]
    assert colours[:2] == [RED, BLUE] and len(set(colours)) == 7
    bars = [line for line in figure.axes[1].lines if list(line.get_xdata()) == [4, 4]]
    assert len({bar.get_transform().transform((4, 0))[0] for bar in bars}) == 6
    low, high = figure.axes[1].get_ylim()
    assert all(low < end < high for bar in bars for end in bar.get_ydata())
