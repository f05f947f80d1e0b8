"""Spikes that are planted in the loss, clipped steps, and each block's gradient."""

import itertools
import math
import random

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger

from orthores.policies import Linear
from orthores.reports.discovery import read_comparison
from orthores.reports.stability import sensitivity_contents, stability_table
from orthores.training import ImageClassifier, TrainingMonitor
from orthores.training.monitor import _Stability
from tests.commands import VIT, board_of, output, result_of, start, status_of
from tests.reports.synthetic import amend, write_manifest, write_run
from tests.runs.mishaps import FLAG
from tests.tiny import images, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def spikes_in(losses):
    counted = _Stability()
    for step, loss in enumerate(losses, 1):
        counted.add_loss(step, loss)
    return counted.loss_spikes


def noisy_fall(steps):
    noise = random.Random(0)
    return [2 + 3 * math.exp(-step / 50) + noise.gauss(0, 0.05) for step in range(steps)]


@pytest.mark.parametrize(
    ("rises", "expected"),
    [
        ({}, 0),
        ({2: 66}, 1),
        (dict.fromkeys(range(400, 500, 10), 3), 10),
        ({400: 66, 410: 1}, 2),  # the large one does not hide the small one
        ({400: 5, 401: 9, 402: 2}, 1),
        (dict.fromkeys(range(400, 900), 1) | {800: 4}, 2),  # a lasting rise becomes the level
        ({400: -1.5}, 0),
    ],
)
def test_planted_spikes_are_counted(rises, expected):
    assert spikes_in([loss + rises.get(i, 0) for i, loss in enumerate(noisy_fall(900))]) == expected


@pytest.mark.parametrize(("deviations", "expected"), [(5.9, 0), (6.1, 1)])
def test_a_spike_is_six_deviations_above_the_last_128_steps(deviations, expected):
    assert spikes_in([1000] + [9, 11] * 64 + [10 + deviations]) == expected


def test_rounding_in_a_constant_loss_is_no_spike():
    assert spikes_in([1.0] * 200 + [1 + 1e-6, 1.0, 2.0]) == 1


def test_each_blocks_gradient_is_taken_before_clipping(tmp_path):
    net, norms = tiny_model("vit_nano", Linear()), []
    parts = {"embedding": ("patch", "pos", "cls"), "block0": "blocks.0", "block1": "blocks.1"}
    parts["head"] = "norm", "head"

    def keep(*args):
        squares = {name: p.grad.square().sum().item() for name, p in net.named_parameters()}
        norms.append(
            {
                k: math.sqrt(sum(s for n, s in squares.items() if n.startswith(v)))
                for k, v in parts.items()
            }
        )

    points = {}
    logger = CSVLogger(tmp_path)
    logger.log_metrics = lambda values, step: points.setdefault(step, {}).update(values)
    callbacks = [LambdaCallback(on_after_backward=keep), TrainingMonitor()]
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = Trainer(
        max_epochs=1,
        gradient_clip_val=0.01,
        log_every_n_steps=3,
        logger=logger,
        callbacks=callbacks,
        **quiet,
    )
    task = ImageClassifier(net=net, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
    trainer.fit(task, torch.utils.data.DataLoader([(image, 1) for image in images(5)]))
    assert [step for step, values in points.items() if "grad_norm/head" in values] == [1, 3, 5]
    for step in 1, 3, 5:
        assert {k: points[step][f"grad_norm/{k}"] for k in parts} == pytest.approx(norms[step - 1])
    assert [points[step]["train/clipped_steps"] for step in (3, 5)] == [3, 5]


class Spiking(ImageClassifier):
    def loss(self, batch):
        return super().loss(batch) + 60 * (self.global_step + 1 in (3, 6, 7))


def test_spikes_are_counted_across_a_kill_and_reach_every_output(tmp_path, capsys):
    options = *VIT, FLAG, f"--task={__name__}.Spiking", "--trainer.gradient_clip_val=1e-3"
    command = "fit", *options, "--trainer.log_every_n_steps=100", f"--run_dir={tmp_path}"
    assert status_of(start(*command, MISHAP="step 6 SIGKILL")) == -9
    assert "The training loss spiked 2 times" in output(capsys, *command)
    result = result_of(tmp_path)
    assert (result["loss_spikes"], result["clipped_steps"]) == (2, 8)
    assert board_of(tmp_path)["train/loss_spikes"] == [(4, 1), (8, 2)]
    (row,) = stability_table(read_comparison(tmp_path)).rows
    assert (row["Loss spikes"].parts["mean"], row["Clipped steps (%)"].parts["mean"]) == (2, 100)


def test_sensitivity_is_the_mean_loss_above_the_best(tmp_path):
    # A run that diverged or got worse counts at its first training loss, which is 1.98.
    losses = {"Linear": [1.5, 1.0, None], "Orthogonal": [1.2, 1.1, 7.0]}
    entries = []
    for (policy, finals), seed in itertools.product(losses.items(), (0, 1)):
        for rate, loss in zip((0.01, 0.1, 1), finals, strict=True):
            name, status = f"{policy}/{rate}/{seed}", "done" if loss else "diverged"
            run = write_run(
                tmp_path / name, policy, seed, status=status, settings={"optimizer.lr": rate}
            )
            amend(run, val_loss=loss and loss + (rate == 0.01) * seed * 0.3, loss_spikes=0)
            entries.append((name, f"lr={rate}", policy, seed))
    write_manifest(tmp_path, "Rates", entries, varies=("model.policy", "optimizer.lr"))
    table, figure = sensitivity_contents(read_comparison(tmp_path))
    found = {row["Arm"]: row["Sensitivity"].parts["mean"] for row in table.rows}
    assert found == pytest.approx({"Linear": 1.63 / 3, "Orthogonal": 1.13 / 3})
    assert figure.figure.axes[0].lines[0].get_ydata() == pytest.approx([1.65, 1.0, 1.98])


def test_sensitivity_names_an_arm_by_its_setting_and_not_by_each_option(tmp_path):
    entries = []
    for width, rate in itertools.product((8, 16), (0.01, 0.1, 1)):
        name, settings = f"{width}/{rate}", {"optimizer.lr": rate, "model.width": width}
        amend(write_run(tmp_path / name, settings=settings), val_loss=1.0, loss_spikes=0)
        entries.append((name, f"size_{width}", f"lr={rate}", 0))
    write_manifest(tmp_path, "Rates", entries, varies=("model.width", "optimizer.lr"))
    comparison = read_comparison(tmp_path)
    for group in comparison.groups:  # as when the rates are one arm's trials
        for arm in group.arms:
            arm.name = "plain"
    table, _ = sensitivity_contents(comparison)
    assert [row["Arm"] for row in table.rows] == ["size_8/plain", "size_16/plain"]
