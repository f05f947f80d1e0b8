"""Classes written as Lightning's users write them do what their options say, or are refused."""

import copy
import enum
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import DataLoader, random_split

from orthores import apply_policy
from orthores.config.components import construct, options_of, to_plain
from orthores.data import DigitsDataModule
from orthores.policies import Negative
from tests.commands import checkpoint_of, fit, refusal, weights_of
from tests.template import mine
from tests.template.test_own_classes import OWN, printed

HERE = __name__


def with_class(key, name):
    return [*OWN, f"--{key}={HERE}.{name}"]


def validates_as_trained(folder, result, capsys):
    text = printed(capsys, "validate", f"--ckpt_path={folder}/checkpoints/last.ckpt")
    return f"{result['val_mae']:.6f}" in text


class Resplit(mine.PlainWaves):
    def __init__(self, place: Path = Path("here"), batch_size: int = 16):
        super().__init__(batch_size)
        self.save_hyperparameters()

    def setup(self, stage):
        self.train, self.val = random_split(mine.waves(84, 0.1), [64, 20])

    def on_after_batch_transfer(self, batch, index):
        return [batch[0] + 0.01 * self.trainer.training, batch[1]]


def test_a_random_split_in_setup_is_the_same_in_every_command(tmp_path, capsys):
    result = fit(tmp_path, *with_class("data.name", "Resplit"), "--model.features=8")
    assert validates_as_trained(tmp_path, result, capsys)


class NoSuper(mine.Regress):
    def __init__(self, **options):
        super().__init__(**options)
        self.save_hyperparameters()
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def setup(self, stage):
        self.late = nn.Linear(1, 1).requires_grad_(False)

    def on_train_batch_start(self, batch, batch_idx):
        assert self.average.site.progress.step == self.global_step

    def on_validation_epoch_end(self):
        self.log("mine", 1.0)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = np.mean([1, 2])


def test_hooks_need_no_super_and_checkpoints_stay_loadable(tmp_path, capsys):
    switch = ["--model.policy=Switch", "--model.policy.epoch=1"]
    result = fit(tmp_path / "own", *with_class("task", "NoSuper"), *switch)
    assert checkpoint_of(tmp_path / "own")["mine"] == 1.5
    assert checkpoint_of(tmp_path / "own")["orthores"]["progress"]["epoch"] == 2
    assert validates_as_trained(tmp_path / "own", result, capsys)

    start = f"--init_from={tmp_path}/own/checkpoints/last.ckpt"
    fit(tmp_path / "next", *with_class("task", "NoSuper"), start)
    before, after = weights_of(tmp_path / "own"), weights_of(tmp_path / "next")
    assert after["average.embed.weight"].equal(before["net.embed.weight"])


class Thief(mine.Regress):
    def __init__(self, schedule: str = "cosine", **options):
        super().__init__(**options)


class OwnRule(mine.Regress):
    def __init__(self, **options):
        super().__init__(**options)
        apply_policy(self.net, Negative())


class OwnOptimizer(mine.Regress):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class KeepsBatch(mine.Waves):
    def __init__(self, batch_size: int = 4, **options):
        super().__init__(**options)


class OwnTrainLoader(mine.Waves):
    def train_dataloader(self):
        return DataLoader(self.dataset("train"), 5)


class Lazy(mine.Net):
    def __init__(self, features: int):
        super().__init__(features)
        self.embed = nn.LazyLinear(16)


class Hoarder(Callback):
    def state_dict(self):
        return {"kept": object()}


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("task", "Thief", "must pass schedule on"),
        ("task", "OwnRule", "changes the rule from Orthogonal"),
        ("task", "OwnOptimizer", "configure_optimizers must call super"),
        ("data.name", "KeepsBatch", "batch_size included"),
        ("data.name", "OwnTrainLoader", "gives other batches"),
        ("model.arch", "Lazy", "lazy layers"),
        ("trainer.callbacks", "Hoarder", "Hoarder.kept is a object"),
    ],
)
def test_what_would_make_the_label_false_is_refused(tmp_path, capsys, key, name, message):
    assert message in refusal(capsys, "fit", *with_class(key, name), "--run_dir", tmp_path)


class OwnValLoader(mine.Waves):
    def val_dataloader(self):
        return DataLoader(self.dataset("val"), 2)


def test_a_validation_loader_of_your_own_is_scored_whole_and_on_one_rank_only(tmp_path, capsys):
    command = with_class("data.name", "OwnValLoader")
    assert fit(tmp_path, *command)["val_samples"] == 21
    assert "gives other batches" in refusal(capsys, "describe", *command, "--trainer.devices=2")


class Frozen(mine.Net):
    def __init__(self, features: int, policy, pretrained: bool = False):
        super().__init__(features, 4 if pretrained else 16)
        self.embed = nn.Sequential(nn.BatchNorm1d(features).eval(), self.embed)


def test_a_network_keeps_its_modes_and_options_and_gets_its_policy(tmp_path, capsys):
    result = fit(tmp_path, *with_class("model.arch", "Frozen"), "--model.pretrained=true")
    assert not weights_of(tmp_path)["net.embed.0.running_mean"].any()
    assert result["sites"]["only"].startswith("Orthogonal")
    assert validates_as_trained(tmp_path, result, capsys)


class Kind(enum.Enum):
    one, two = 1, 2


def gets(
    table: dict[int, float] = {0: 1.0},  # noqa: B006
    kinds: list[Kind] | None = None,
    places: tuple[Path, ...] = (Path("a"),),
    untyped=Kind.one,
):
    return locals()


@pytest.mark.parametrize(
    "values", [gets(), gets({2: 0.5}, [Kind.two], (Path("b"), Path("c")), Kind.two)]
)
def test_arguments_come_back_from_plain_data_with_their_types(values):
    assert construct(gets, to_plain(values)) == values


class Indirect(DigitsDataModule):
    def __init__(self, *args, **options):
        DigitsDataModule.__init__(self, *args, **options)


def test_options_are_found_behind_an_explicit_call_of_the_base():
    assert options_of(Indirect).keys() == options_of(DigitsDataModule).keys()
