"""validate, test, predict, export and describe."""

import csv
import json
import os
import shutil

import numpy as np
import pytest
import torch
from sklearn import metrics

import orthores
from orthores.cli import main
from orthores.data import create_datamodule
from tests.commands import (
    ROOT,
    SHORT,
    VIT,
    assert_same_run,
    checkpoint_of,
    fit,
    flags,
    refusal,
    result_of,
    start,
    status_of,
    tables_of,
)
from tests.data.layouts import write_tiny_dataset
from tests.language.samples import printed
from tests.runs.mishaps import FLAG


def output(capsys, *args):
    capsys.readouterr()
    assert main([str(arg) for arg in args]) == 0
    return capsys.readouterr().out


def scores(capsys, *args):
    rows = [line.split() for line in output(capsys, *args).splitlines()[1:]]
    return {name: float(value) for name, value in rows}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored") / "run"
    options = ["--model.policy=Switch", "--model.policy.epoch=1", "--data.holdout=0.2"]
    fit(folder, *VIT, *options, "--optimizer.lr=0.02", "--data.val_subset=101")
    return folder


@pytest.fixture
def last(run):
    return f"--ckpt_path={run}/checkpoints/last.ckpt"


def test_validate_repeats_the_runs_own_figures(run, last, capsys):
    found, result = scores(capsys, "validate", last, "--data.batch_size=7"), result_of(run)
    assert found == pytest.approx({name: result[name] for name in found}, abs=1e-4)


def test_test_scores_the_official_split_as_scikit_learn_does(run, last, capsys):
    data = create_datamodule("digits", batch_size=1000)
    data.setup("validate")
    images, labels = data.on_after_batch_transfer(next(iter(data.val_dataloader())))
    probabilities = orthores.load(run / "checkpoints/last.ckpt")(images).softmax(-1).detach()
    expected = {
        "test_samples": len(labels),
        "test_loss": metrics.log_loss(labels, probabilities),
        "test_acc1": 100 * metrics.top_k_accuracy_score(labels, probabilities, k=1),
        "test_acc5": 100 * metrics.top_k_accuracy_score(labels, probabilities, k=5),
    }
    assert scores(capsys, "test", last, "--data.val_subset=null") == pytest.approx(
        expected, abs=1e-4
    )


def test_stored_features_are_what_the_head_reads(run):
    logits = orthores.load(run / "checkpoints/last.ckpt").head(
        torch.from_numpy(np.load(run / "features.npy"))
    )
    data = create_datamodule("digits", batch_size=1000, holdout=0.2, val_subset=101)
    data.setup("fit")
    labels = next(iter(data.val_dataloader())).labels
    loss = torch.nn.functional.cross_entropy(logits, labels).item()
    assert loss == pytest.approx(result_of(run)["val_loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("flag", "line"),
    [
        ("--model.policy=Linear", "model.policy: "),
        ("--model.heads=4", "model.heads: 2 -> 4"),
        ("--data.image_size=16", "data.image_size: 8 -> 16"),
    ],
)
def test_flags_that_contradict_the_checkpoint_are_refused(last, capsys, flag, line):
    assert line in refusal(capsys, "validate", last, flag)


class _Runs:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("command", ["validate", "test", "predict"])
def test_a_bad_checkpoint_is_one_clear_line(run, tmp_path, capsys, command):
    assert "--ckpt_path" in refusal(capsys, command)
    newer = checkpoint_of(run)
    newer["orthores"]["format_version"] = 99
    path = tmp_path / "file.ckpt"
    for content, cause in (newer, "99 is newer"), ({"x": _Runs(tmp_path / "ran")}, "pickled"):
        torch.save(content, path)
        message = refusal(capsys, command, "--ckpt_path", path)
        assert str(path) in message and cause in message and "\n" not in message
    assert not (tmp_path / "ran").exists()


def test_predict_names_classes_as_validation_scores_them(tmp_path, monkeypatch, capsys):
    write_tiny_dataset("folder", tmp_path / "images")
    monkeypatch.chdir(tmp_path)
    data = {"name": "folder", "root": "images", "image_size": 8, "subset": None, "val_subset": None}
    result = fit(tmp_path / "run", *VIT, *flags({"data": data}), "--data.batch_size=4")
    monkeypatch.chdir(tmp_path / "run")  # the checkpoint alone finds the data
    assert result["val_acc5"] == 100  # there are fewer than five classes
    last = "--ckpt_path=checkpoints/last.ckpt"
    assert scores(capsys, "validate", last)["val_loss"] == pytest.approx(
        result["val_loss"], abs=1e-5
    )

    text = output(capsys, "predict", last, tmp_path / "images/val", "--batch_size=3")
    rows = list(csv.DictReader(text.splitlines(), delimiter="\t"))
    true = [float(row["probability"]) for row in rows if f"/{row['class']}/" in row["image"]]
    assert len(true) == result["val_samples"]
    assert -np.log(true).mean() == pytest.approx(result["val_loss"], abs=1e-3)
    assert len(output(capsys, "predict", last, "--top_k=1").splitlines()) == 1 + len(true)

    output(capsys, "export", last, "--out=exported")
    assert output(capsys, "predict", "--ckpt_path=exported", tmp_path / "images/val") == text


def test_check_data_names_an_unreadable_file(tmp_path, capsys):
    write_tiny_dataset("folder", tmp_path / "images")
    command = ["check-data", "--config=configs/recipes/vit_folder.yaml", f"--out={tmp_path}/out"]
    command += [f"--data.root={tmp_path}/images", "--data.batch_size=4"]
    output(capsys, *command)
    assert list((tmp_path / "out").glob("*.png"))
    broken = next(path for path in (tmp_path / "images/val").rglob("*") if path.is_file())
    broken.write_bytes(b"")
    assert main(command) == 2
    assert broken.name in capsys.readouterr().out


def test_describe_needs_no_data(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    recipe = "--config=configs/recipes/vit_cifar10.yaml"
    text = output(capsys, "describe", recipe, "--trainer.devices=2", "--trainer.accelerator=cpu")
    for expected in "10,685,962", "64.00", "1024 = 2 devices x 256 examples x 2", "14,400 in 300":
        assert expected in text
    assert "29.85" in output(capsys, "describe", "--model.arch=resnetv2_101")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_timm_model_trains_and_resumes(tmp_path, capsys, name):
    options = flags(SHORT | {"model.arch": f"timm/{name}", "data.image_size": 32})
    options += [FLAG, "--model.policy=Stochastic"]
    result = fit(tmp_path / "unbroken", *options)
    folder = tmp_path / "broken"
    assert status_of(start("fit", *options, "--run_dir", folder, MISHAP="step 5 SIGTERM")) == 143
    fit(folder, *options)
    assert_same_run(folder, tmp_path / "unbroken")
    assert {f"cos/{site}" for site in result["sites"]} < tables_of(folder).keys()
    found = scores(capsys, "validate", "--ckpt_path", folder / "checkpoints/last.ckpt")
    assert found["val_loss"] == pytest.approx(result["val_loss"], abs=1e-5)


def test_a_run_stored_in_format_1_scores_and_continues(tmp_path, capsys):
    sample = ROOT / "tests/samples/run_v1"
    folder = shutil.copytree(sample, tmp_path / (sample / "NAME").read_text().strip())
    stored, last = result_of(folder), folder / "checkpoints/last.ckpt"
    found = scores(capsys, "validate", "--ckpt_path", folder / "checkpoints/best.ckpt")
    assert found["val_loss"] == pytest.approx(stored["val_loss"], abs=1e-4)
    output(capsys, "fit", "--ckpt_path", last, "--new_if_edited=false")
    assert (stored["status"], result_of(folder)["status"]) == ("interrupted", "done")
    assert [step for step, _ in tables_of(folder)["train/loss"]] == list(range(1, 9))
    assert len(json.loads((folder / "launches.json").read_text())) == 2
    again = orthores.fit(folder / "config.yaml", {"trainer.default_root_dir": tmp_path})
    assert again.folder == folder


def test_flags_draw_no_training_images_into_validation(last, capsys):
    said = output(capsys, "validate", last, "--data.split_seed=1")
    assert "left out of val: " in said and 0 < printed(said, "val_samples") < 101
    assert scores(capsys, "validate", last, "--data.val_subset=50")["val_samples"] == 50
    assert scores(capsys, "test", last, "--data.split_seed=1")["test_samples"] == 101


def test_a_holdout_is_still_scored_after_the_test_split_changed(tmp_path, capsys):
    write_tiny_dataset("folder", tmp_path / "images")
    data = {"name": "folder", "root": f"{tmp_path}/images", "image_size": 8, "holdout": 0.3}
    result = fit(tmp_path / "run", *VIT, *flags({"data": data}), "--data.batch_size=4")
    next((tmp_path / "images/val").rglob("*.png")).unlink()
    found = scores(capsys, "validate", f"--ckpt_path={tmp_path}/run/checkpoints/last.ckpt")
    assert found["val_loss"] == pytest.approx(result["val_loss"], abs=1e-5)


def test_validate_draws_no_bar_into_a_log(last, capsys):
    assert main(["validate", last]) == 0
    assert "batch" not in capsys.readouterr().err
