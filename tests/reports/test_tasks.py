"""Reports on tasks with scores of their own, and on options that the settings leave out."""

import csv
import json
import re

from orthores import load_runs
from orthores.reports.discovery import read_comparison
from orthores.reports.paper.option_figures import option_plots
from orthores.reports.paper.study_tables import study_tables
from orthores.reports.score_figures import curve_figure
from orthores.reports.score_tables import arm_table, other_scores_table, run_table, score_table
from orthores.reports.table import to_csv, to_latex, to_markdown
from orthores.scores import Score
from tests.commands import result_of
from tests.reports.synthetic import amend, judge_by, write_manifest, write_run

MAE, FIT = Score("mae", "min", decimals=3), Score("r2", "max", label="R²")
BY_STEP = {"trainer.max_epochs": None, "trainer.max_steps": 1000, "trainer.val_check_interval": 500}


def regression(folder, policy="Linear", mae=0.5, settings=()):
    settings = {"task": "mine.Regress"} | BY_STEP | dict(settings)
    run = write_run(folder, policy, settings=settings)
    return judge_by(run, {MAE: (mae, mae + 0.25), FIT: (0.9, 1 - mae)})


def rows_of(table):
    return list(csv.DictReader(to_csv(table).splitlines()))


def test_a_task_is_reported_in_its_own_words(tmp_path):
    regression(tmp_path / "l")
    regression(tmp_path / "o", "Orthogonal", mae=0.375)
    comparison = read_comparison(tmp_path, summary="best")
    tables = [make(comparison) for make in (score_table, other_scores_table, arm_table, run_table)]
    scores, others, arms, runs = (dict(zip(t.columns, t.texts[1], strict=True)) for t in tables)

    assert scores == {
        "Arm": "Orthogonal",
        "n": "1",
        "Measure": "mae ↓",
        "Score": "0.375",
        "Δ score": "−0.125",
        "Last validation": "0.625",
        "Δ last validation": "−0.125",
        "Tokens/s": "5000",
    }
    assert "best validation" in tables[0].caption
    assert "lower is better" in tables[0].caption and r"mae $\downarrow$" in to_latex(tables[0])
    assert (others["Measure"], others["Better"], others["Score"]) == ("R²", "higher", "0.9000")
    assert (arms["Task"], arms["Steps"], runs["Score"]) == ("mine.Regress", "1000", "0.375")
    assert not re.search("top-1|images|None", "".join(map(to_markdown, tables)), re.IGNORECASE)

    mae, fit = curve_figure("curves", comparison.groups[0]).figure.axes[2::2]
    assert mae.get_ylabel() == "Validation mae\nlower is better"
    assert fit.get_ylabel() == "Validation R²\nhigher is better"
    assert list(mae.lines[1].get_ydata()) == [0.375, 0.625]
    results = load_runs(tmp_path).results
    assert list(results["val_mae_best"]) == [0.5, 0.375]
    assert "tokens_per_second" in results and "val_acc1" not in results


def test_runs_of_two_tasks_share_a_report_but_no_number(tmp_path):
    write_run(tmp_path / "a")
    regression(tmp_path / "b", "Orthogonal")
    regression(tmp_path / "c", settings={"data.name": "waves"})
    comparison = read_comparison(tmp_path)
    rows = rows_of(score_table(comparison))
    assert [(r["Setting"], r["Score mean"], r["Images/s mean"]) for r in rows] == [
        ("vit_nano/digits/acc1", "50.0", "100.0"),
        ("vit_nano/digits/mae", "0.75", ""),
        ("vit_nano/waves", "0.75", ""),
    ]
    (main,) = study_tables(comparison)
    assert [row["Measure"] for row in main.rows] == ["top-1 (%) ↑", "mae ↓", "mae ↓"]


def test_a_score_of_the_same_name_but_another_direction_has_no_difference(tmp_path):
    regression(tmp_path / "a")
    judge_by(write_run(tmp_path / "b"), {Score("mae", "max"): (1, 2)})
    write_manifest(tmp_path, "t", [("a", "", "a", 0), ("b", "", "b", 0), ("c", "", "c", 0)])
    rows = score_table(read_comparison(tmp_path)).rows
    assert [row["Δ score"].text for row in rows] == [
        "baseline",
        "none: a has no mae",
        "none: no run of c has finished",
    ]


def test_loose_runs_of_other_tasks_are_never_averaged(tmp_path):
    write_run(tmp_path / "a", score=10)
    write_run(tmp_path / "b", seed=1, score=20, settings={"task": "mine.Distil"})
    rows = rows_of(score_table(read_comparison(tmp_path)))
    assert {row["Arm"]: row["Score mean"] for row in rows} == {
        "task=default": "10.0",
        "task=mine.Distil": "20.0",
    }


def test_option_plots_show_the_tasks_scores(tmp_path):
    for p in 0.0, 0.5, 1.0:
        regression(tmp_path / str(p), f"Stochastic(p={p})", 0.5 - p / 4, {"model.policy.p": p})
    _, table = option_plots("", read_comparison(tmp_path).groups[0])
    assert [(row["Measure"], row["r"].text) for row in table.rows] == [
        ("mae", "−1.000"),
        ("R²", "1.000"),
    ]


def test_an_option_at_its_default_is_shown_by_its_value(tmp_path):
    write_run(tmp_path / "a_released")
    amend(write_run(tmp_path / "b", seed=1), defaults={"model.pool": "cls"})
    write_run(tmp_path / "c", settings={"model.pool": "mean"})
    comparison = read_comparison(tmp_path)
    found = {row["Arm"]: row["n"] for row in score_table(comparison).rows}
    assert found == {"model.pool=cls": 2, "model.pool=mean": 1} and not comparison.warnings
    assert list(load_runs(tmp_path).results["model.pool"][1:3]) == ["cls", "mean"]

    write_manifest(tmp_path, "t", [("c", "", "c", 0), ("b", "", "b", 1)])
    manifest = json.loads((tmp_path / "sweep.json").read_text())
    for entry in manifest["runs"]:
        entry["settings"] = result_of(tmp_path / "a_released")["settings"]
    (tmp_path / "sweep.json").write_text(json.dumps(manifest))
    assert any("study asks for: model.pool" in w for w in read_comparison(tmp_path).all_warnings())
    manifest["runs"][0]["settings"]["model.pool"] = "mean"
    (tmp_path / "sweep.json").write_text(json.dumps(manifest))
    comparison = read_comparison(tmp_path)
    assert "model.pool is cls, not mean" in comparison.warnings[-1]
    assert arm_table(comparison).rows[1]["Other differences"] == "model.pool=cls"


def test_runs_with_other_defaults_are_not_seeds_of_one_arm(tmp_path):
    for seed, hidden in enumerate([64, 128]):
        amend(write_run(tmp_path / str(seed), seed=seed), defaults={"model.hidden": hidden})
    arms = {row["Arm"]: row["n"] for row in score_table(read_comparison(tmp_path)).rows}
    assert arms == {"model.hidden=64": 1, "model.hidden=128": 1}


def test_damaged_scores_leave_the_run_out(tmp_path):
    write_run(tmp_path / "a")
    amend(write_run(tmp_path / "b", seed=1), scores=[{"name": "mae", "mode": "up"}])
    (warning,) = read_comparison(tmp_path).warnings
    assert "b/result.json: is damaged" in warning
