"""Stored samples of the formats that language runs, tuning and `save_rule` write."""

import json
import shutil

import pytest
import torch

import orthores
from orthores.cli import main
from orthores.huggingface import load_rule
from orthores.policies import Fade, LayerScale, Linear
from orthores.reports.discovery import read_comparison
from orthores.reports.score_tables import score_table
from orthores.storage.evaluations import read_evaluation
from tests.commands import ROOT, fit, tables_of

SAMPLES = ROOT / "tests/samples"
TEXT = SAMPLES / "text_v1"
EXPECTED = json.loads((TEXT / "expected.json").read_text())


@pytest.mark.parametrize("stored", ["export", "run/checkpoints/last.ckpt"])
def test_a_stored_language_model_gives_its_logits_and_knows_its_alphabet(stored, capsys):
    logits = orthores.load(TEXT / stored)(torch.arange(8)[None])[0, -1]
    assert logits.tolist() == pytest.approx(EXPECTED["logits"], abs=1e-5)
    assert main(["generate", f"--ckpt_path={TEXT / stored}", "--prompt=naïve 日本"]) == 0
    assert capsys.readouterr().out.startswith("naïve 日本")


def test_a_stored_language_run_with_two_optimizers_continues(tmp_path):
    folder = shutil.copytree(TEXT / "run", tmp_path / EXPECTED["folder"])
    command = [f"--config={folder}/config.yaml", f"--data.root={TEXT}/text.txt"]
    result = fit(folder, *command, "--new_if_edited=false")
    assert json.loads((folder / "launches.json").read_text())[-1]["from_step"] == 6
    losses = [loss for _, loss in tables_of(folder)["train/loss"]]
    assert losses == pytest.approx(EXPECTED["losses"], rel=1e-3)  # Muon computes in bfloat16
    assert result["val_loss"] == pytest.approx(EXPECTED["val_loss"], rel=1e-3)
    found = orthores.fit(
        folder / "config.yaml",
        {"data.root": TEXT / "text.txt", "trainer.default_root_dir": tmp_path},
    )
    assert found.folder == folder


@pytest.mark.parametrize("stored", ["rule_v1", "rule_v2"])
def test_a_stored_rule_has_its_parameters_and_its_step(stored):
    sizes = {"vocab_size": 5, "context": 4, "width": 4, "depth": 1, "heads": 1}
    net = orthores.create_model("gpt_nano", policy=Linear(), **sizes)
    sites = orthores.find_sites(load_rule(net, SAMPLES / stored))
    assert sites[0].policy == LayerScale(inner=Fade(steps=12))
    assert torch.cat([site.update.gain for site in sites]).tolist() == list(range(8))
    assert sites[0].update.inner.gate == 3 / 12


def test_a_stored_tuned_sweep_keeps_its_choice():
    (row,) = score_table(read_comparison(SAMPLES / "tuned_sweep_v1")).rows
    assert (row["Arm"], row["Tuned"], row["n"]) == ("linear", "optimizer.lr=0.01 (edge)", 1)
    assert row["Score"].parts["mean"] == pytest.approx(100 * 6 / 60)  # the last validation


def test_an_evaluation_opens_whole():
    stored = read_evaluation(SAMPLES / "evaluation_v1.json")
    (finding,) = stored["findings"]
    assert (stored["command"], stored["checkpoint"], stored["run_steps"]) == (["test"], "last", 2)
    assert [score.name for score in finding.scores] == ["acc1", "acc5", "loss"]
    assert finding.values == {"samples": 8, "loss": 2.2616255283355713, "acc1": 12.5, "acc5": 62.5}


@pytest.mark.parametrize("name", ["plain", "normed"])
def test_a_stored_peri_norm_keeps_its_function_and_its_run(name, tmp_path):
    """The plain one did not norm its embedding, and its GPT started from Xavier's weights."""
    sample = TEXT.parent / "peri_norm_v1"
    folder = shutil.copytree(sample / name, tmp_path / name)
    logits = orthores.load(folder / "checkpoints/last.ckpt")(torch.arange(8)[None])[0, -1, :6]
    expected = json.loads((sample / "expected.json").read_text())[name]
    assert logits.tolist() == pytest.approx(expected, abs=1e-6)
    command = [f"--config={folder}/config.yaml", f"--data.root={TEXT}/text.txt"]
    longer = fit(
        folder, *command, "--new_if_edited=false", "--extend=true", "--trainer.max_steps=4"
    )
    assert json.loads((folder / "launches.json").read_text())[-1]["from_step"] == 3
    assert longer["settings"]["model.init"] == ("xavier" if name == "plain" else "default")
