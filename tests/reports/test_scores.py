import csv
import json
import re
import statistics

import pytest
from scipy import stats

from orthores.reports.discovery import read_comparison
from orthores.reports.paper.option_figures import pearson
from orthores.reports.paper.study_tables import study_tables
from orthores.reports.score_tables import score_table
from orthores.reports.table import Table, to_csv, to_latex
from tests.commands import experiment_of
from tests.reports.synthetic import write_manifest, write_run


def rows_of(table):
    return list(csv.DictReader(to_csv(table).splitlines()))


def scores(folder, **options):
    return {row["Arm"]: row for row in rows_of(score_table(read_comparison(folder, **options)))}


def published_in(folder):
    return scores(folder, summary="best5")["Orthogonal"].get("Published mean")


def test_means_and_paired_intervals_agree_with_scipy(tmp_path):
    linear, orthogonal = [70.1, 71.9, 69.4, 72.0], [71.0, 72.2, 70.9, 72.1]
    for seed in range(4):
        write_run(tmp_path / f"z{seed}", "Linear", seed, linear[seed])
        write_run(tmp_path / f"a{3 - seed}", "Orthogonal", seed, orthogonal[seed])
    row = scores(tmp_path)["Orthogonal"]
    interval = stats.ttest_rel(orthogonal, linear).confidence_interval(0.95)
    expected = {
        "n": 4,
        "Score mean": statistics.mean(orthogonal),
        "Score std": statistics.stdev(orthogonal),
        "Δ score mean": 0.7,
        "Δ score low": interval.low,
        "Δ score high": interval.high,
        "Images/s mean": 101.5,
    }
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected)


def test_missing_and_diverged_seeds_are_shown_and_one_pair_has_no_interval(tmp_path):
    for seed in range(4):
        write_run(tmp_path / f"l{seed}", "Linear", seed, 50 + seed)
    for seed, status in (1, "done"), (2, "diverged"), (3, "running"):
        write_run(tmp_path / f"o{seed}", "Orthogonal", seed, 60, status=status)
    row = scores(tmp_path)["Orthogonal"]
    assert (row["n"], row["Score mean"], row["Score std"]) == ("1", "60.0", "")
    assert (row["Δ score mean"], row["Δ score low"], row["Δ score pairs"]) == ("9.0", "", "1")
    assert row["Not counted"] == "seed 0 missing; seed 2 diverged; seed 3 running"


def test_pearson():
    # By hand: r = 3 / sqrt(5 * 5), and with two degrees of freedom p = 1 - |r|.
    assert pearson([0, 1, 2, 3], [1, 0, 3, 2]) == pytest.approx((0.6, 0.4))
    assert pearson([0, 1], [1, 2]) is None and pearson([0, 1, 2], [5, 5, 5]) is None


def test_arms_that_differ_in_more_than_the_policy_get_a_warning(tmp_path):
    write_run(tmp_path / "l")
    write_run(tmp_path / "o", "Orthogonal", settings={"optimizer.lr": 0.01})
    (warning,) = read_comparison(tmp_path).warnings
    assert "Orthogonal differs from Linear" in warning and "lr is 0.01, not 0.001" in warning

    entries = [("l", "", "a", 0), ("o", "", "b", 0)]
    write_manifest(tmp_path, "t", entries, varies=["model.policy", "optimizer.lr"])
    assert not read_comparison(tmp_path).warnings


def test_unequal_seeds_of_one_arm_have_no_mean(tmp_path):
    write_run(tmp_path / "0")
    write_run(tmp_path / "1", seed=1, settings={"trainer.max_epochs": 9})
    write_manifest(tmp_path, "t", [("0", "", "a", 0), ("1", "", "a", 1)])
    row = scores(tmp_path)["a"]
    assert row["Score mean"] == row["Images/s mean"] == ""
    assert row["Absent because"] == "its seeds differ in trainer.max_epochs"


def test_loose_runs_with_other_settings_are_never_averaged(tmp_path):
    for lr, base in (0.1, 10), (0.2, 20):
        for policy, gain in ("Linear", 0), ("Orthogonal", base / 10):
            write_run(
                tmp_path / f"{policy}{lr}", policy, 0, base + gain, settings={"optimizer.lr": lr}
            )
    write_run(tmp_path / "repeat", "Linear", 0, 99, settings={"optimizer.lr": 0.1})
    comparison = read_comparison(tmp_path)
    assert [r["Δ score mean"] for r in rows_of(score_table(comparison))] == ["", "1.0", "", "2.0"]
    assert ["repeats" in warning for warning in comparison.warnings] == [True]
    (table,) = study_tables(comparison)
    assert [(r["Learning rate"], r["Orthogonal mean"]) for r in rows_of(table)] == [
        ("0.1", "11.0"),
        ("0.2", "22.0"),
    ]


def test_models_by_data_sets(tmp_path):
    for score, (arch, data) in enumerate([("a", "x"), ("a", "y"), ("b", "x")]):
        write_run(
            tmp_path / f"{score}", score=score, settings={"model.arch": arch, "data.name": data}
        )
    (table,) = study_tables(read_comparison(tmp_path))
    found = [(row["Model"], row["x mean"], row["y mean"]) for row in rows_of(table)]
    assert found == [("a", "0.0", "1.0"), ("b", "2.0", "")]


@pytest.fixture(scope="module")
def recipe():
    return experiment_of(
        "--config=configs/recipes/vit_cifar10.yaml", open_data=False, weights=False
    ).settings


@pytest.mark.parametrize(
    ("change", "published"),
    [
        ({}, "90.61"),
        ({"plan.world_size": 8, "trainer.precision": "16-mixed"}, "90.61"),
        ({"optimizer.lr": 2e-3}, "87.38"),
        ({"optimizer.lr": 3e-3}, None),
        ({"trainer.max_epochs": 299}, None),
        ({"optimizer": "torch.optim.Adam"}, None),
        ({"model.policy.eps": 1e-5}, None),
        ({"model.policy": "mine.Orthogonal"}, None),
        ({"model.final_norm": False}, None),
        ({"model.width": 96}, None),
        ({"data.augment.mixup": 0.0}, None),
        ({"init_from": "best.ckpt"}, None),
        ({"an.option.added.later": 3}, None),
        ({"an.option.added.later": False}, None),
        ({"schedule.warmup_steps": 0}, None),
        ({"layer_decay": 0.0}, None),
        ({"task": "mine.Distil"}, None),
        ({"model.pool": "mean"}, None),
        ({"model.policy.added_later": False}, None),
    ],
)
def test_published_value_needs_the_papers_recipe(tmp_path, recipe, change, published):
    write_run(tmp_path / "run", "Orthogonal", settings=recipe.updated(change))
    assert published_in(tmp_path) == published
    assert "Published mean" not in scores(tmp_path)["Orthogonal"]  # which is the last validation


@pytest.mark.parametrize(
    ("ranks", "device_batch", "synchronised", "shown"),
    [(1, 128, False, True), (4, 32, True, True), (4, 32, False, False), (1, 64, False, False)],
)
def test_published_value_needs_batch_norm_over_the_whole_batch(
    tmp_path, ranks, device_batch, synchronised, shown
):
    settings = experiment_of(
        "--config=configs/recipes/resnetv2_cifar10.yaml", open_data=False, weights=False
    ).settings
    settings |= {"plan.world_size": ranks, "plan.device_batch": device_batch}
    settings["trainer.sync_batchnorm"] = synchronised
    write_run(tmp_path / "run", "Orthogonal", settings=settings)
    assert bool(published_in(tmp_path)) == shown


def test_published_value_needs_the_whole_data_set(tmp_path, recipe):
    path = write_run(tmp_path / "run", "Orthogonal", settings=recipe) / "result.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"data_complete": False}))
    assert "Published mean" not in scores(tmp_path)["Orthogonal"]


def test_loose_runs_on_other_images_are_never_averaged(tmp_path):
    for seed, (images, base) in enumerate([("flowers", 10), ("pets", 80)]):
        for policy, gain in ("Linear", 0), ("Orthogonal", 1):
            settings = {"data.name": "folder", "data.fingerprint": images}
            write_run(tmp_path / images / policy, policy, seed, base + gain, settings=settings)
    rows = rows_of(score_table(read_comparison(tmp_path)))
    assert [row["Score mean"] for row in rows] == ["10.0", "11.0", "80.0", "81.0"]
    assert rows[2]["Setting"] == "data.fingerprint=pets"


def test_runs_are_alike_when_fit_finds_them_alike(tmp_path):
    limit = "trainer.limit_train_batches"
    write_run(tmp_path / "old", settings={limit: 1.0})
    write_run(tmp_path / "new", seed=1, settings={limit: 1.0, "model.pretrained": False})
    write_run(tmp_path / "one_batch", seed=2, settings={limit: 1})
    found = {arm: row["n"] for arm, row in scores(tmp_path).items()}
    assert found == {f"{limit}=1": "1", f"{limit}=1.0": "2"}


def test_a_long_latex_table_continues_with_every_row():
    text = to_latex(Table("runs", "Runs", "All.", [{"Seed": seed} for seed in range(90)]))
    floats = text.split(r"\begin{table}")[1:]
    assert [part.count("Runs, continued") for part in floats] == [0, 1, 1]
    assert all("Seed \\\\" in part for part in floats)
    assert re.findall(r"(\d+) \\\\", text) == [str(seed) for seed in range(90)]


def test_a_table_by_rate_names_the_arms_if_their_rules_differ_too(tmp_path):
    write_run(tmp_path / "l")
    write_run(tmp_path / "o", "Orthogonal", settings={"optimizer.lr": 0.01})
    entries = [("l", "", "a", 0), ("o", "", "b", 0)]
    write_manifest(tmp_path, "t", entries, varies=["model.policy", "optimizer.lr"])
    (table,) = study_tables(read_comparison(tmp_path))
    assert table.columns == ["Learning rate", "a", "b"]


def test_greek_names_reach_latex_as_commands():
    text = to_latex(Table("arms", "Arms", "All.", [{"Arm": "ε≥0"}]))
    assert text.isascii() and r"$\varepsilon$$\ge$0" in text
