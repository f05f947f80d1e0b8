"""`ladder:` tunes each rung, and reports against compute."""

import csv
import math
from collections import Counter

import pytest

from orthores import load_runs
from orthores.reports import draw_figure, write_report
from orthores.scores import Score
from tests.commands import output, refusal
from tests.reports.synthetic import amend, judge_by, write_run
from tests.studies.test_tune import CODE, bench, settings_in  # noqa: F401

STUDY = """
ladder: {s: {model.width: 1}, m: {model.width: 4}, l: {model.width: 16}, xl: {model.width: 64}}
tune: {optimizer.lr: [0.001, 0.002, 0.004, 0.008, 0.016]}
arms:
  a: {model.depth: 1}
  b: {model.depth: 2}
seeds: [0, 1]
"""


def best_rate(width, depth):
    return 0.008 * width**-0.5 if depth == 1 else 0.003


def finish(run):
    """The second arm is worth 1.5 times the compute, and its steps take twice the time."""
    settings = settings_in(run.args)
    width, depth = settings["model.width"], settings["model.depth"]
    miss = math.log(settings["optimizer.lr"] / best_rate(width, depth))
    loss = 1 + (width**2 * (1.5 if depth == 2 else 1)) ** -0.1 + 1e-4 * (miss**2 + run.seed % 2)
    judge_by(write_run(run.folder, "Linear", run.seed), {Score("loss", "min"): (9, loss)})
    costs = {"flops": 10**9 * width**2, "seconds_per_step": depth * width**2, "parameters": width}
    amend(run.folder, settings=settings, own_code=CODE, units_per_step=64, **costs)


@pytest.fixture
def ladder(bench):  # noqa: F811
    bench.study.write_text(STUDY)
    bench.finish = finish
    return bench


def test_each_rung_runs_at_its_own_best(ladder):
    assert ladder.sweep() == 0
    trials, seeds = ladder.rounds
    rates = {"s/a": 0.008, "m/a": 0.004, "l/a": 0.002, "xl/a": 0.001}
    rates |= {f"{rung}/b": 0.004 for rung in ("s", "m", "l", "xl")}
    assert len(trials) == 40
    assert set(seeds) == {
        f"{arm}/lr={lr}/seed_{seed}" for arm, lr in rates.items() for seed in (0, 1)
    }
    assert ladder.sweep() == 0 and not ladder.rounds


def test_a_rung_may_try_a_shorter_list_and_an_arms_own_list_still_holds(ladder):
    study = STUDY.replace("width: 4}", "width: 4, tune: {optimizer.lr: [0.002, 0.004, 0.008]}}")
    own = "depth: 2, tune: {optimizer.lr: [0.001, 0.003]}}"
    ladder.study.write_text(study.replace("depth: 2}", own))
    assert ladder.sweep() == 0
    trials, seeds = ladder.rounds
    tried = Counter(name.partition("/tuning/")[0] for name in trials)
    assert tried == {
        "s/a": 5,
        "m/a": 3,
        "l/a": 5,
        "xl/a": 5,
        "s/b": 2,
        "m/b": 2,
        "l/b": 2,
        "xl/b": 2,
    }
    assert {"m/a/lr=0.004/seed_0", "xl/a/lr=0.001/seed_0"} <= set(seeds)


def test_the_report_and_the_papers_table_and_figures(ladder, capsys, monkeypatch):
    monkeypatch.setattr("orthores.reports.report._group_contents", lambda *_: ())  # for speed
    ladder.sweep()
    report = write_report(ladder.out).parent
    (row,) = csv.DictReader((report / "ladder.csv").read_text().splitlines())
    assert float(row["Advantage in FLOPs ratio"]) == pytest.approx(1.5, rel=0.01)
    assert float(row["Advantage in time ratio"]) == pytest.approx(0.75, rel=0.01)
    assert (report / "ladder.png").is_file() and (report / "ladder_values.png").is_file()
    assert "$C^{-0.100}$" in (report / "ladder.tex").read_text()
    assert "Last epoch" not in (report / "scores.tex").read_text()
    assert load_runs(ladder.out).results.query("group == 'm'")["flops"].eq(16 * 10**9).all()

    shown = output(
        capsys, "table", ladder.out, "--settings", "s", "l", "--columns", "score", "flops"
    )
    assert "| Arm | s | s FLOPs | l | l FLOPs |" in shown and "| a | 2.000" in shown
    assert r"Arm & s & s FLOPs & l & l FLOPs \\" in (ladder.out / "figures/table.tex").read_text()

    points, law = draw_figure(ladder.out, "ladder", arms=["b"]).axes[0].lines
    assert len(points.get_xdata()) == 8 and law.get_xdata()[[0, -1]] == pytest.approx([1e9, 4096e9])
    assert law.get_ydata()[0] == pytest.approx(1 + 1.5**-0.1, abs=1e-3)
    assert draw_figure(ladder.out, "tuning", setting="s").axes[0].get_xlabel() == "Learning rate"
    (axes,) = draw_figure(ladder.out, "loss", setting="s", against="tokens").axes
    assert (axes.get_xlabel(), axes.lines[0].get_xydata()[-1].tolist()) == ("Tokens", [64_000, 1])


@pytest.mark.parametrize("seeds", [["0"], ["0", "1"]])
def test_a_tables_caption_promises_a_spread_only_if_there_is_one(ladder, capsys, seeds):
    ladder.study.write_text(STUDY.replace("seeds: [0, 1]", f"seeds: [{', '.join(seeds)}]"))
    ladder.sweep("--only=s/*")
    caption = output(capsys, "table", ladder.out).partition("| Arm")[0]
    assert ("±" in caption, "interval" in caption) == (len(seeds) > 1,) * 2
    assert "±" not in output(capsys, "table", ladder.out, "--columns", "difference")
    assert "loss" not in output(capsys, "table", ladder.out, "--columns", "flops")


def test_two_rungs_are_too_few_to_tell(ladder, monkeypatch):
    monkeypatch.setattr("orthores.reports.report._group_contents", lambda *_: ())
    ladder.sweep("--only=[sm]/*")
    assert "too few to tell" in (write_report(ladder.out).parent / "ladder.csv").read_text()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("seeds:", "tune_up_to: m\nseeds:", "give the costly rungs a shorter list"),
        ("ladder: {", "grid: {rung: {a: {}}}\nladder: {", "no grid axis named rung"),
        ("width: 4}", "width: 4, tune: {model.heads: [1, 2]}}", "only replace a list"),
        ("width: 4}", f"width: 4, tune: {{optimizer.lr: {[*range(1, 5001)]}}}}}", "than the limit"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_ladder_is_refused(ladder, capsys, old, new, cause):
    ladder.study.write_text(STUDY.replace(old, new))
    assert cause in refusal(capsys, "sweep", ladder.study, "--out", ladder.out)
