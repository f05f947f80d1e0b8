"""A user's classes train as their command says, and a repeated command finds the right run."""

import enum
import os
import signal
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from orthores.cli import main
from orthores.training import Schedule
from tests.commands import (
    VIT,
    assert_same_run,
    config_of,
    experiment_of,
    fit,
    refusal,
    result_of,
    tables_of,
    weights_of,
)
from tests.template import mine
from tests.template.test_own_classes import OWN

HERE = __name__


def rates_of(folder):
    return [rate for _, rate in tables_of(folder)["train/lr"]]


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class Opaque:
    def __init__(self, x, y):
        self.x, self.y = x, y


class Records(mine.Waves):
    kind = Pair

    def __init__(self, root: str = "", **options):
        super().__init__(**options)
        self.root = root

    def dataset(self, split):
        return [self.kind(x, y) for x, y in zip(*torch.load(self.root), strict=True)]

    @staticmethod
    def collate(examples):
        return torch.stack([e.x for e in examples]), torch.stack([e.y for e in examples])


class OpaqueRecords(Records):
    kind = Opaque


@dataclass
class Rows(IterableDataset):
    path: str

    def __iter__(self):
        return zip(*torch.load(self.path), strict=True)


class Streamed(mine.PlainWaves):
    def __init__(self, root: str = "", batch_size: int = 16):
        super().__init__(batch_size)
        self.root = root

    def train_dataloader(self):
        return DataLoader(Rows(self.root), self.batch_size)


def over_file(name, path, seed=0):
    torch.manual_seed(seed)
    torch.save(mine.waves(64, 0.1).tensors, path)
    return [*OWN, f"--data.name={HERE}.{name}", f"--data.root={path}", "--model.features=8"]


@pytest.mark.parametrize("name", ["Records", "OpaqueRecords", "Streamed"])
def test_other_data_under_another_root_is_another_run(name, tmp_path):
    def settings(file, seed):
        command = over_file(name, tmp_path / file, seed)
        return experiment_of(*command, "--trainer.limit_train_batches=4").settings

    assert settings("a.pt", 0) == settings("a.pt", 0) != settings("b.pt", 1)
    assert (settings("a.pt", 0) == settings("moved.pt", 0)) == (name == "Records")


def test_a_stream_shorter_than_its_epoch_is_refused(tmp_path, capsys):
    command = [*over_file("Streamed", tmp_path / "a.pt"), "--trainer.limit_train_batches=10"]
    message = refusal(capsys, "fit", *command, f"--run_dir={tmp_path}/run")
    assert "ended after 4 of an epoch's 10 steps" in message


class Shape(enum.Enum):
    flat = 1
    halved = 2


class Shaped(Schedule):
    def __init__(self, inner: Schedule, shape: Shape = Shape.flat):
        self.inner, self.shape = inner, shape

    def rate(self, step, **run):
        return self.inner.rate(step, **run) / self.shape.value


class Scaled(torch.optim.SGD):
    def __init__(self, params, lr: float = 1.0, shape: Shape = Shape.flat):
        super().__init__(params, lr / shape.value)


def test_a_schedule_and_an_optimizer_get_their_arguments_as_annotated(tmp_path):
    inner = "{class_path: tests.template.mine.Halving, init_args: {every: 4}}"
    schedule = [f"--schedule={HERE}.Shaped", f"--schedule.inner={inner}", "--schedule.shape=halved"]
    optimizer = [f"--optimizer={HERE}.Scaled", "--optimizer.lr=0.04", "--optimizer.shape=halved"]
    fit(tmp_path, *OWN, *schedule, *optimizer)
    assert rates_of(tmp_path) == pytest.approx([0.01] * 4 + [0.005] * 4 + [0.0025] * 4)


class Manual(mine.Regress):
    def __init__(self, **options):
        super().__init__(**options)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(loss := self.loss(batch))
        self.optimizers().step()
        return loss


def test_manual_optimization_follows_the_schedule(tmp_path):
    fit(tmp_path / "usual", *OWN, "--schedule.warmup_steps=4")
    fit(tmp_path / "manual", *OWN, "--schedule.warmup_steps=4", f"--task={HERE}.Manual")
    assert rates_of(tmp_path / "manual") == rates_of(tmp_path / "usual")
    torch.testing.assert_close(weights_of(tmp_path / "manual"), weights_of(tmp_path / "usual"))


class Noisy(mine.Waves):
    def on_after_batch_transfer(self, batch, index):
        return [batch[0] + self.trainer.training * torch.randn_like(batch[0]), batch[1]]


class Annealed(mine.Regress):
    stop_at, ends, fails = None, 0, False

    def __init__(self, **options):
        super().__init__(**options)
        self.register_buffer("epochs", torch.zeros(()))

    def on_train_epoch_start(self):
        self.weight = torch.rand(()) * 0.5**self.current_epoch
        self.epochs += 1

    def loss(self, batch):
        return super().loss(batch) * self.weight * self.epochs

    def on_train_batch_end(self, *args):
        if self.global_step == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_train_end(self):
        assert not self.fails
        Annealed.ends += 1


def test_hooks_that_draw_or_set_state_resume_exactly(tmp_path, monkeypatch):
    command = [*OWN, f"--task={HERE}.Annealed", f"--data.name={HERE}.Noisy"]
    fit(tmp_path / "whole", *command)
    for step in 4, 6:  # at an epoch's end, and within one
        monkeypatch.setattr(Annealed, "stop_at", step)
        assert main(["fit", *command, f"--run_dir={tmp_path}/broken"]) == 143
    fit(tmp_path / "broken", *command)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_failed_last_hook_runs_when_the_command_is_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr(Annealed, "ends", 0)
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(Annealed, "fails", True)
        fit(tmp_path, *OWN, f"--task={HERE}.Annealed")
    assert result_of(tmp_path)["status"] == "failed"
    assert fit(tmp_path, *OWN, f"--task={HERE}.Annealed")["status"] == "done"
    assert Annealed.ends == 1


class CosineHead(mine.Net):
    def get_classifier(self):
        return self.head

    def forward(self, x):
        x = self.embed(x)
        return nn.functional.cosine_similarity(self.site(x, self.branch(x)), self.head.weight)


def test_a_head_that_is_never_called_gives_no_features(tmp_path):
    assert fit(tmp_path, *OWN, f"--model.arch={HERE}.CosineHead")["status"] == "done"
    assert not (tmp_path / "features.npy").exists()


def test_an_added_option_keeps_its_run_unless_it_is_set(tmp_path, monkeypatch, capsys):
    class Net(mine.Net):
        def __init__(self, features: int, depth: int = 1, drop_path: float = 0.0):
            super().__init__(features)

    class Halving(mine.Halving):
        def __init__(self, every: int, decay: bool = True):
            super().__init__(every)

    command = [*OWN, "--schedule=tests.template.mine.Halving", "--schedule.every=4"]
    before, result = experiment_of(*command).settings, fit(tmp_path, *command)
    for added in Net, Halving:
        added.__module__, added.__qualname__ = mine.__name__, added.__name__
        monkeypatch.setattr(mine, added.__name__, added)
    after = experiment_of(*command).settings
    assert after["schedule.decay"] is True and after.digest == before.digest
    assert fit(tmp_path, *command) == result
    message = refusal(capsys, "fit", *command, "--schedule.decay=false", f"--run_dir={tmp_path}")
    assert "schedule.decay: its default -> false" in message


class Taught(mine.Regress):
    def __init__(self, teacher: str, **options):
        super().__init__(**options)


def test_a_finished_run_names_a_changed_input_and_an_option_that_comes_too_late(tmp_path, capsys):
    (teacher := tmp_path / "teacher").write_text("first")
    command = [*OWN, f"--task={HERE}.Taught", f"--task.teacher={teacher}"]
    fit(tmp_path / "run", *command)
    with pytest.warns(UserWarning, match="stream.statistics has no effect"):
        fit(tmp_path / "run", *command, "--stream.statistics=[orthores.statistics.update_cos]")
    teacher.write_text("second")
    message = refusal(capsys, "fit", *command, f"--run_dir={tmp_path}/run")
    assert f"began before a change to {teacher}" in message


@pytest.mark.parametrize(
    ("flags", "steps"),
    [(["warmup_epochs=1"], None), (["warmup_epochs=1", "warmup_steps=7"], 7), ([], 50)],
)
def test_the_last_warm_up_wins_in_either_unit(flags, steps):
    command = ["--config=configs/quickstart_text.yaml", *(f"--schedule.{flag}" for flag in flags)]
    assert config_of(*command).schedule.options["warmup_steps"] == steps


def test_an_empty_mapping_says_that_it_removes_nothing():
    with pytest.warns(UserWarning, match="changes nothing"):
        config_of(*VIT, "--config=configs/optimizers/muon.yaml", "--groups={}")
