"""What release 1 offered, as recorded from it in samples/release_1.json, still holds."""

import importlib
import json
from functools import partial

import pytest
import torch
import yaml
from lightning import Trainer

from orthores.cli import main
from orthores.cli.parsing import parse_config
from orthores.config.layers import flatten
from orthores.data import create_datamodule
from orthores.policies import Linear
from orthores.runs.experiment import build_experiment
from orthores.training import MultiStep, ViTClassifier
from tests.commands import ROOT, fit, tables_of

RELEASE = json.loads((ROOT / "tests/samples/release_1.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def folder_of(args, config):
    open_data = config["data.name"] == "digits"
    return build_experiment(
        parse_config("fit", args), open_data=open_data, weights=False
    ).folder.path.name


@pytest.mark.parametrize("command", RELEASE["commands"])
def test_a_command_prints_its_config_and_finds_its_run(command, tmp_path, capsys):
    then, args = RELEASE["commands"][command], [*command.split(), "--trainer.accelerator=cpu"]
    config = RELEASE["defaults"] | then["changed"]
    config = {key: value for key, value in config.items() if key not in then["dropped"]}
    with pytest.raises(SystemExit):
        main(["fit", *args, "--print_config"])
    now = {a.key: a.value for a in flatten(yaml.safe_load(capsys.readouterr().out), "")}
    assert {key: now.get(key, "gone") for key in config} == config
    assert folder_of(args, config) == then["folder"]

    if "policies/" not in command:  # as does the config that the release printed and stored
        (tmp_path / "stored.yaml").write_text(yaml.safe_dump(config))
        assert folder_of([f"--config={tmp_path}/stored.yaml"], config) == then["folder"]


@pytest.mark.parametrize("name", RELEASE["training"])
def test_a_command_trains_to_the_same_numbers(name, tmp_path):
    then = RELEASE["training"][name]
    result = fit(tmp_path, *then["args"])
    losses = [loss for _, loss in tables_of(tmp_path)["train/loss"]]
    assert losses == pytest.approx(then["losses"], rel=1e-4)
    assert result["val_loss"] == pytest.approx(then["val_loss"], rel=1e-4)
    assert result["val_acc5"] == then["val_acc5"]
    assert set(then["result_keys"]) <= result.keys()


@pytest.mark.parametrize("name", RELEASE["public"])
def test_public_names_stay(name):
    module = importlib.import_module(name)
    assert set(RELEASE["public"][name]) <= set(module.__all__)
    assert all(hasattr(module, offered) for offered in module.__all__)


def test_a_subclass_may_score_its_own_logits_and_set_the_released_attributes():
    class SaysThree(ViTClassifier):
        def validation_step(self, batch, batch_idx):
            self.scores.update(torch.eye(10)[3].expand(len(batch[1]), 10), batch[1])

    sizes = {"num_classes": 10, "image_size": 8, "width": 12, "depth": 1}
    module = SaysThree("vit_nano", optimizer=partial(torch.optim.SGD, lr=1.0), **sizes)
    module.policy, module.schedule = Linear(), MultiStep(milestones=[1], decay=0.25)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(accelerator="cpu", max_epochs=2, limit_train_batches=1, **quiet)
    trainer.fit(module, data := create_datamodule("digits"))

    labels = torch.cat([labels for _, labels in data.val_dataloader()])
    assert module.last_scores["acc1"] == pytest.approx(100 * (labels == 3).double().mean().item())
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.25
    assert module.policy == Linear() and module.family == "vit"
