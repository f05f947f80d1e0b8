"""Layers that are frozen and thawed train alike on one rank, on two and across a resume."""

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn

from orthores.training import ImageClassifier
from tests.commands import (
    RESNET,
    VIT,
    checkpoint_of,
    experiment_of,
    fit,
    srun,
    start,
    status_of,
    weights_of,
)

SGD = ["--optimizer=SGD", "--optimizer.lr=0.1", "--optimizer.momentum=0.9"]
MISHAP = "tests.runs.mishaps.Mishap"


class ThawsOnce(ImageClassifier):
    """At steps that a resumed run does not see again. `gain` is beside the network."""

    def __init__(self, **options):
        super().__init__(**options)
        self.net.blocks.requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(()), requires_grad=False)

    def forward(self, images):
        return self.gain * self.net(images)

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 2:
            self.requires_grad_(True)
        if self.global_step == 4:
            self.net.head.requires_grad_(False)


class Finetuning(BaseFinetuning):
    def freeze_before_training(self, task):
        self.freeze(task.net.blocks)

    def finetune_function(self, task, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(task.net.blocks[1], optimizer)
            self.make_trainable(task.net.blocks[0])


WAYS = {
    "task": [f"--task={__name__}.ThawsOnce", f"--trainer.callbacks={MISHAP}"],
    "callback": [f"--trainer.callbacks=[{MISHAP}, {__name__}.Finetuning]"],
}


@pytest.mark.parametrize("way", WAYS)
def test_ranks_and_resumes_make_no_difference(way, tmp_path):
    options, one = [*VIT, *SGD, *WAYS[way]], tmp_path / "one"
    fit(one, *options)
    first = experiment_of(*options).task.state_dict()
    assert not any(torch.equal(first[name], value) for name, value in weights_of(one).items())

    assert srun("fit", *options, "--run_dir", tmp_path / "two") == [0, 0]
    torch.testing.assert_close(weights_of(tmp_path / "two"), weights_of(one), rtol=0, atol=1e-5)

    stopped = tmp_path / "stopped"
    assert status_of(start("fit", *options, "--run_dir", stopped, MISHAP="step 5 SIGTERM")) == 143
    fit(stopped, *options)
    torch.testing.assert_close(weights_of(stopped), weights_of(one), rtol=0, atol=1e-6)
    if way == "callback":  # Lightning's tenth of the rate, along the schedule
        groups = checkpoint_of(stopped)["optimizer_states"][0]["param_groups"]
        assert [group["initial_lr"] for group in groups] == pytest.approx([0.1, 0.01, 0.1])


class ThawsWithinAStep(ThawsOnce):
    def loss(self, batch):
        self.requires_grad_(True)
        return super().loss(batch)


def test_a_thaw_that_ddp_cannot_follow_is_refused(tmp_path):
    options = [*VIT, f"--task={__name__}.ThawsWithinAStep", "--run_dir", tmp_path / "run"]
    assert srun("fit", *options, log=tmp_path / "log") == [2, 2]
    assert "was thawed within a step" in (tmp_path / "log").read_text()


class Freezes(ImageClassifier):
    def __init__(self, what: str, **options):
        super().__init__(**options)
        if what == "body":
            self.net.requires_grad_(False).head.requires_grad_(True)
        if what == "gains":
            for norm in (m for m in self.net.modules() if isinstance(m, nn.BatchNorm2d)):
                norm.requires_grad_(False)
        if what in ("nothing", "at first"):  # as from_pretrained leaves a body
            self.net.blocks.eval()
        self.what = what
        if what == "at first":
            self.net.blocks.requires_grad_(False)

    def on_train_epoch_start(self):
        if self.what == "at first":
            self.net.blocks.requires_grad_(True)
        if self.what == "statistics":
            self.net.eval()


@pytest.mark.parametrize(
    ("options", "batches"),
    [
        (["--task.what=nothing"], 8),
        (["--task.what=gains"], 8),
        (["--task.what=at first"], 8),
        (["--task.what=statistics"], 0),
        (["--task.what=body"], 0),
        (["--task.what=nothing", "--groups.body={match: [stem.*, blocks.*], lr: 0}"], 0),
    ],
)
def test_batch_norm_counts_batches_only_in_a_body_that_trains(options, batches, tmp_path):
    fit(tmp_path, *RESNET, f"--task={__name__}.Freezes", *options)
    counts = {int(v) for k, v in weights_of(tmp_path).items() if k.endswith("batches_tracked")}
    assert counts == {batches}
