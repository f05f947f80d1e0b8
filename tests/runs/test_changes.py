"""A run goes on with other ranks, another device batch, more steps or a callback that logs."""

import json
import math
import shutil

import pytest
import torch
from lightning.pytorch import Callback

from orthores.training import ImageClassifier
from tests.commands import (
    RESNET,
    ROOT,
    VIT,
    fit,
    flags,
    refusal,
    result_of,
    srun,
    tables_of,
    weights_of,
)
from tests.runs.mishaps import FLAG

ONE_STEP = "--trainer.max_time=00:00:00:00"
CONSTANT = ["--schedule=MultiStep", "--data.augment.flip=true", "--model.policy=Stochastic"]


class Counting(Callback):
    only_logs = True

    def on_train_batch_end(self, trainer, module, *args):
        trainer.loggers[-1].log_metrics({"train/count": 1}, trainer.global_step)


@pytest.fixture
def seen(monkeypatch):
    """The images that this process trains on, by step."""
    steps, loss = {}, ImageClassifier.loss

    def recording(task, batch):
        steps.setdefault(task.global_step, []).append(batch[0])
        return loss(task, batch)

    monkeypatch.setattr(ImageClassifier, "loss", recording)
    return steps


def test_two_ranks_go_on_as_one_with_a_smaller_device_batch(tmp_path, seen, capsys):
    options = [*VIT, FLAG, "--optimizer=SGD", "--optimizer.lr=0.1", "--optimizer.momentum=0.9"]
    whole, moved = tmp_path / "whole", tmp_path / "moved"
    fit(whole, *options)
    expected = {step: torch.cat(seen.pop(step)) for step in range(8)}
    assert srun("fit", *options, "--run_dir", moved, MISHAP="step 3 SIGTERM") == [143, 143]
    result = fit(moved, *options, "--data.max_device_batch=4")

    assert {step: len(passes) for step, passes in seen.items()} == dict.fromkeys(range(3, 8), 4)
    assert all(torch.equal(torch.cat(passes), expected[step]) for step, passes in seen.items())
    torch.testing.assert_close(weights_of(moved), weights_of(whole), rtol=1e-4, atol=1e-6)
    assert [step for step, _ in tables_of(moved)["val/acc1"]] == [4, 8]
    (change,) = result["changes"]
    assert change.startswith("At step 3, the run went from 2 ranks with a device batch of 8 to 1")
    assert "no BatchNorm" in change and change in capsys.readouterr().out


def test_the_device_batch_may_change_at_every_step(tmp_path):
    options = [*RESNET, "--trainer.max_steps=6", "--trainer.val_check_interval=2"]
    for step, size in enumerate([4, 16, 8, 2, 16, 4], start=1):
        result = fit(tmp_path, *options, ONE_STEP, f"--data.max_device_batch={size}")
        assert (result["steps"], len(result["changes"])) == (step, step - 1)
    assert "BatchNorm normalises over 16 examples in place of 4" in result["changes"][0]
    assert [step for step, _ in tables_of(tmp_path)["val/acc1"]] == [2, 4, 6]
    assert fit(tmp_path, *options) == result and result["status"] == "done"


def test_a_change_that_would_validate_on_other_examples_is_refused(tmp_path, capsys):
    options = [*VIT, "--trainer.limit_val_batches=1"]
    fit(tmp_path, *options, ONE_STEP)
    message = refusal(capsys, "fit", *options, "--data.max_device_batch=4", "--run_dir", tmp_path)
    assert "plan.device_batch: 16 -> 4" in message and "other examples" in message


@pytest.mark.parametrize(
    "first",
    [
        ["--trainer.max_epochs=1"],
        ["--trainer.max_steps=6"],
        ["--trainer.max_steps=6", ONE_STEP],
    ],
    ids=["ended with an epoch", "ended within one", "unfinished"],
)
@pytest.mark.parametrize(
    "more", [[], ["--trainer.val_check_interval=3", "--data.max_device_batch=8"]]
)
def test_under_a_constant_rate_an_extended_run_is_the_longer_run(tmp_path, first, more):
    options = [*VIT, *CONSTANT, *more, "--trainer.max_epochs=3"]
    whole, extended = tmp_path / "whole", tmp_path / "extended"
    fit(whole, *options)
    fit(extended, *options, *first)
    result = fit(extended, *options, "--extend=true")
    torch.testing.assert_close(weights_of(extended), weights_of(whole), rtol=0, atol=0)
    curves, expected = tables_of(extended), tables_of(whole)
    assert curves["train/loss"] == expected["train/loss"]
    assert curves["val/loss"] == sorted({*curves["val/loss"], *expected["val/loss"]})
    assert (extended / "features.npy").read_bytes() == (whole / "features.npy").read_bytes()
    assert "to 12 steps. Its learning rates are those of" in result["changes"][0]


def test_an_extension_follows_the_longer_cosine_and_says_so(tmp_path, capsys):
    fit(tmp_path, *VIT)
    longer = [*VIT, "--trainer.max_epochs=4"]
    assert "add --extend true" in refusal(capsys, "fit", *longer, "--run_dir", tmp_path)
    for other in "--seed_everything=1", "--model.policy=Linear", "--trainer.max_epochs=1":
        command = ["fit", *longer, "--extend=true", other, "--run_dir", tmp_path]
        assert "other settings" in refusal(capsys, *command)

    fit(tmp_path, *longer, "--extend=true", ONE_STEP)
    assert not (tmp_path / "features.npy").exists()
    result = fit(tmp_path, *longer, "--extend=true")
    rates = [rate for _, rate in tables_of(tmp_path)["train/lr"]][8:]
    assert rates == pytest.approx([5e-4 * (1 + math.cos(math.pi * s / 16)) for s in range(8, 16)])
    (change,) = result["changes"]
    assert "from 8 to 16 steps. The learning rate moves from 0 to 0.0005" in change
    assert fit(tmp_path, *longer) == result
    assert "extend" not in (tmp_path / "config.yaml").read_text()


def test_an_extension_never_starts_another_run(tmp_path, capsys):
    command = ["fit", *VIT, "--extend=true", f"--trainer.default_root_dir={tmp_path}"]
    assert "name the run to lengthen with --run_dir" in refusal(capsys, *command)
    assert not list(tmp_path.iterdir())


def test_a_run_of_the_release_can_be_extended(tmp_path):
    folder = shutil.copytree(ROOT / "tests/samples/run_v1", tmp_path / "run")
    steps = result_of(folder)["total_steps"]
    longer = ["--trainer.max_epochs=9", f"--trainer.max_steps={steps + 1}", "--extend=true"]
    assert (
        fit(
            folder, f"--ckpt_path={folder}/checkpoints/last.ckpt", *longer, "--new_if_edited=false"
        )["steps"]
        == steps + 1
    )


def test_only_a_callback_that_logs_may_be_added(tmp_path, capsys):
    fit(tmp_path, *VIT, ONE_STEP)
    assert "only_logs = True" in refusal(capsys, "fit", *VIT, FLAG, "--run_dir", tmp_path)
    names = ["tests.runs.test_changes.Counting", "lightning.pytorch.callbacks.LearningRateMonitor"]
    result = fit(tmp_path, *VIT, *flags({"trainer.callbacks": [{"class_path": n} for n in names]}))
    assert result["changes"] == [
        f"At step 1, the callback {name}, which only logs, was added." for name in names
    ]
    assert [step for step, _ in tables_of(tmp_path)["train/count"]] == list(range(2, 9))
    assert len(json.loads((tmp_path / "launches.json").read_text())) == 2
