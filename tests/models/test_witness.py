"""Stored weights carry what they computed, whatever the run did to them."""

import pytest

import orthores
from orthores.errors import InputError
from tests.commands import RESNET, ROOT, VIT, checkpoint_of, fit, last
from tests.language.samples import TINY

AVERAGE = "--trainer.callbacks=lightning.pytorch.callbacks.WeightAveraging"
RUNS = {
    "averaged": [*VIT, AVERAGE],
    "switched": [*VIT, "--model.policy=Switch", "--model.policy.epoch=1"],
    "random": [*VIT, "--model.policy=Stochastic", "--model.drop_path=0.5"],
    "batch norm": [*RESNET, AVERAGE],
    "bf16": [*TINY, "--data.val_tokens=64", "--trainer.precision=bf16-mixed"],
}


def halve_each_update(monkeypatch):
    forward = orthores.ResidualSite.forward
    monkeypatch.setattr(orthores.ResidualSite, "forward", lambda s, x, f: forward(s, x, f / 2))


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_loads_until_its_function_changes(name, tmp_path, monkeypatch):
    fit(tmp_path, *RUNS[name])
    assert checkpoint_of(tmp_path)["orthores"]["witness"]
    for path in (tmp_path / "checkpoints").glob("*.ckpt"):
        orthores.load(path)
    halve_each_update(monkeypatch)
    with pytest.raises(InputError, match="no longer the one"):
        orthores.load(last(tmp_path))


@pytest.mark.parametrize("stored", ["checkpoint_v3.ckpt", "export_v2"])
def test_a_stored_witness_holds(stored, monkeypatch):
    orthores.load(ROOT / "tests/samples" / stored)
    halve_each_update(monkeypatch)
    with pytest.raises(InputError, match="no longer the one"):
        orthores.load(ROOT / "tests/samples" / stored)
