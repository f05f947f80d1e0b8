"""Named test sets, features and transfer, each as one entry of a study."""

import csv
import json
import statistics

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from scipy import stats

import orthores
from orthores.cli import main
from orthores.formats.images.cifar import CIFAR10_CLASSES
from orthores.reports.discovery import read_comparison
from orthores.reports.held_out import class_table, held_out_table
from orthores.reports.table import to_csv
from orthores.reports.verdict import verdicts
from tests.commands import last, refusal, result_of, weights_of
from tests.studies.tiny import fit_in_this_process

ARMS, SEEDS = ("linear", "orthogonal"), (0, 1)
STUDY = {
    "settings": {
        "model": {"width": 12, "depth": 1, "heads": 1, "patch_size": 16},
        "data": {"name": "cifar10", "root": "data", "holdout": 0.25, "batch_size": 20},
        "data.num_workers": 0,
        "optimizer.lr": 0.01,
        "stream.enabled": False,
        "trainer": {"max_epochs": 2, "precision": 32, "accelerator": "cpu"},
    },
    "arms": {arm: {"model.policy": arm.capitalize()} for arm in ARMS},
    "seeds": list(SEEDS),
}
FOG = {"data.name": "cifar10_c", "data.corruption": "fog", "data.severity": 4}
SNOW = {"data.name": "cifar10_c", "data.corruption": "snow"}


def images(labels, seed):
    noise = np.random.default_rng(seed).normal(0, 40, (len(labels), 32, 32, 3))
    colours = np.random.default_rng(0).uniform(80, 170, (10, 1, 1, 3))
    return (colours[labels] + noise).clip(0, 255).astype(np.uint8)


def sweep(name, *flags, **entries):
    with open(f"{name}.yaml", "w") as file:  # noqa: PTH123
        yaml.safe_dump(STUDY | entries, file, sort_keys=False)
    return ["sweep", f"{name}.yaml", f"--out={name}", *flags]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("after_training")
    for seed, (split, count) in enumerate({"train": 80, "test": 30}.items()):
        labels = np.arange(count) % 10
        for index, pixels in enumerate(images(labels, seed)):
            folder = home / "data/cifar10" / split / CIFAR10_CLASSES[labels[index]]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{index}.png")
    (corrupted := home / "data/CIFAR-10-C").mkdir()
    labels = np.tile(np.arange(20, dtype=np.uint8)[::-1] % 10, 5)
    np.save(corrupted / "labels.npy", labels)
    for seed, name in enumerate(["fog", "snow"], 2):
        np.save(corrupted / f"{name}.npy", images(labels, seed))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr("orthores.cli.sweep.run_locally", fit_in_this_process)
        patch.setattr("orthores.cli.sweep.report_on", lambda folder: None)
        assert (
            main(sweep("first", test={"fog": FOG, "snow": SNOW}, features={"split": "test"})) == 0
        )
        yield home


def rows_of(table):
    rows = csv.DictReader(to_csv(table).splitlines())
    return {(row["Set"], row["Measure"].rstrip(" ↑↓"), row["Arm"]): row for row in rows}


def loss_on(home, arm, seed, name, rows):
    net = orthores.load(last(home / f"first/{arm}/seed_{seed}"))
    pixels = np.load(home / f"data/CIFAR-10-C/{name}.npy")[rows] / 255
    pixels = (pixels - net.preprocessing["mean"]) / net.preprocessing["std"]
    labels = torch.tensor(np.load(home / "data/CIFAR-10-C/labels.npy")[rows]).long()
    logits = net(torch.tensor(pixels).float().permute(0, 3, 1, 2))
    return torch.nn.functional.cross_entropy(logits, labels).item()


def test_each_named_set_and_their_mean_are_paired(home):
    rows = rows_of(held_out_table(read_comparison(home / "first")))
    losses = {
        name: np.array([[loss_on(home, arm, seed, name, part) for seed in SEEDS] for arm in ARMS])
        for name, part in {"fog": slice(60, 80), "snow": slice(None)}.items()
    }
    losses["mean"] = (losses["fog"] + losses["snow"]) / 2
    for name, (linear, orthogonal) in losses.items():
        row = rows[name, "loss", "orthogonal"]
        assert float(row["Score mean"]) == pytest.approx(orthogonal.mean(), abs=1e-5)
        interval = stats.ttest_rel(orthogonal, linear).confidence_interval()
        found = float(row["Δ score low"]), float(row["Δ score high"])
        assert found == pytest.approx(interval, abs=1e-4)


def test_the_arms_are_paired_on_the_scores_of_features(home):
    comparison = read_comparison(home / "first")
    rows = rows_of(held_out_table(comparison)) | rows_of(class_table(comparison))
    measures = {measure for name, measure, _ in rows if name == "features/test"}
    assert measures == {
        "top-1 (%)",
        "k-NN top-1 (%)",
        "linear probe top-1 (%)",
        "calibration error",
    }

    def of_class(arm, seed, label):
        (path,) = home.glob(f"first/{arm}/seed_{seed}/evaluations/*.npz")
        saved = np.load(path)
        return 100 * (saved["logits"][saved["labels"] == label].argmax(1) == label).mean()

    for label, name in enumerate(CIFAR10_CLASSES):
        gaps = [of_class("orthogonal", s, label) - of_class("linear", s, label) for s in SEEDS]
        row = rows["features/test/classes", f"class '{name}' (%)", "orthogonal"]
        assert float(row["Δ score mean"]) == pytest.approx(statistics.mean(gaps), abs=1e-4)


def test_a_name_follows_the_study_and_never_an_earlier_meaning(home):
    def sets():
        rows = rows_of(held_out_table(read_comparison(home / "first")))
        return {key[0]: row["Score mean"] for key, row in rows.items() if key[1] == "loss"}

    before = sets()
    assert main(sweep("first", test={"fog": SNOW})) == 0
    after = sets()
    assert after["fog"] == before["snow"] != before["fog"] and "mean" not in after
    assert main(sweep("first", test={"fog": FOG, "snow": SNOW})) == 0
    assert sets() == before


def test_each_run_starts_from_its_own_arm_and_seed(home):
    grid, flags = {"data.subset": [40]}, ["--optimizer.lr=1e-12", "--trainer.max_epochs=1"]
    assert main(sweep("second", *flags, start_from="first", grid=grid)) == 0
    for run in (f"{arm}/seed_{seed}" for arm in ARMS for seed in SEEDS):
        later = home / "second/subset=40" / run
        torch.testing.assert_close(weights_of(later), weights_of(home / "first" / run))
    comparison = read_comparison(home / "second")
    (verdict,) = verdicts(comparison)
    assert verdict.difference is not None and not comparison.all_warnings()


def test_a_tuned_transfer_gives_its_seeds_their_own_starts(home):
    tune = {"optimizer.weight_decay": [0.0, 0.1]}
    command = sweep("tuned", "--only=linear", "--seeds", "1", start_from="first", tune=tune)
    assert main([*command, "--trainer.max_epochs=1"]) == 0
    listed = json.loads((home / "tuned/sweep.json").read_text())
    for entry, seed in (listed["tuning"][0]["runs"][0], 0), (listed["runs"][0], 1):
        start = result_of(home / "tuned" / entry["folder"])["init_from"]["path"]
        assert start == f"first/linear/seed_{seed}/checkpoints/last.ckpt"


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"start_from": "nowhere"}, "not a sweep's folder"),
        ({"start_from": "first", "seeds": [0, 7]}, "no seed 7 of linear"),
        ({"start_from": "first", "arms": {"other": {}}}, "which has linear, orthogonal"),
        ({"start_from": "first", "grid": {"init_from": ["a.ckpt"]}}, "init_from too"),
        ({"test": {"a": FOG, "b": dict(FOG)}}, "count twice"),
        ({"test": {"mean": FOG}}, "name a set"),
        ({"test": {"fog": FOG, "data.root": "data"}}, "options go into each set"),
        ({"test": {"all": {"data.name": "cifar10_c"}}}, "gaussian_noise.npy"),
        ({"test": {"fog": FOG | {"data.severity": 6}}}, "from 1 to 5"),
        ({"features": {"split": "train"}}, "gets no scores"),
    ],
)
def test_a_study_that_could_not_be_finished_is_refused_before_it_trains(
    home, capsys, entries, cause
):
    assert cause in refusal(capsys, *sweep("refused", **entries))
    assert not (home / "refused").exists()
