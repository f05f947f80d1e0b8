"""The last release, as samples/ records it: its numbers, its names and what it stored."""

import importlib
import inspect
import json
import re
import shutil

import pytest

import orthores
from orthores.cli import main
from orthores.config.layers import read_files
from orthores.runs.configuring import read_policy
from orthores.storage.evaluations import read_evaluation
from tests.commands import ROOT, fit, last, output, refusal, result_of, tables_of, weights_of
from tests.data.layouts import write_tiny_dataset
from tests.studies.tiny import fit_in_this_process

SAMPLES = ROOT / "tests/samples"
PINNED = json.loads((SAMPLES / "pinned.json").read_text())
OFFERED = json.loads((SAMPLES / "offered.json").read_text())
FINISHED = "runs/vit_nano-digits-rezero-seed0-7f58ecf7"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("name", PINNED)
def test_a_recipe_trains_to_its_pinned_numbers(name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    then, run = PINNED[name], tmp_path / "run"
    root = then["data"] and write_tiny_dataset(then["data"], tmp_path / "data")
    args = re.split(r" (?=--)", then["args"].replace("DATA", str(root)))
    fit(run, "--stream.every_n_steps=100", *args, "--trainer.accelerator=cpu")
    curves = tables_of(run)
    for tag, values in then["curves"].items():
        assert [value for _, value in curves[tag]] == pytest.approx(values, rel=1e-4), tag
    norms = [tensor.norm().item() for tensor in weights_of(run).values() if tensor.ndim > 1]
    assert norms == pytest.approx(then["weight_norms"], rel=1e-4)


def parameters_of(offered):
    if not (inspect.isclass(offered) or inspect.isfunction(offered)):
        return []
    if inspect.isfunction(offered):
        return list(inspect.signature(offered).parameters)
    names = []
    for base in offered.__mro__:  # `**options` go on to the base class
        parameters = inspect.signature(base.__init__).parameters.values()
        names += [one.name for one in parameters if one.name not in names]
        if all(one.kind is not one.VAR_KEYWORD for one in parameters):
            break
    return names


@pytest.mark.parametrize("name", OFFERED["arguments"])
def test_public_names_and_their_arguments_stay(name):
    module, then = importlib.import_module(name), OFFERED["arguments"][name]
    assert then.keys() <= set(module.__all__)
    for offered, arguments in then.items():
        now = parameters_of(getattr(module, offered))
        assert [argument for argument in now if argument in arguments] == arguments, offered


@pytest.mark.parametrize("command", OFFERED["flags"])
def test_flags_stay(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    now = re.findall(r"^  (--[\w.-]+)", capsys.readouterr().out, re.M)
    assert set(OFFERED["flags"][command]) <= set(now)


@pytest.mark.parametrize("overlay", OFFERED["rule_parameters"])
def test_stored_weights_fit_their_rule(overlay):
    policy = read_policy(read_files([overlay]))
    net = orthores.create_model("vit_nano", num_classes=2, image_size=8, policy=policy)
    tensors = orthores.find_sites(net)[-1].state_dict()
    assert {k: list(t.shape) for k, t in tensors.items()} == OFFERED["rule_parameters"][overlay]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The working folder of a user who has just upgraded."""
    monkeypatch.chdir(folder := shutil.copytree(SAMPLES / "release_3", tmp_path / "work"))
    return folder


def test_a_finished_run_is_found_by_its_settings_and_scores_as_before(stored, capsys):
    run, command = stored / FINISHED, ["fit", "--config=tiny.yaml", "--model.policy=ReZero"]
    (path,) = run.glob("evaluations/*.json")
    before, (tested,) = result_of(run), read_evaluation(path)["findings"]
    # The stored test was of the images that validated, which only `validate` scores now.
    validated = output(capsys, "validate", f"--ckpt_path={run}/checkpoints/best.ckpt")
    assert f"{tested.values['loss']:.6f}"[:-1] in validated
    validated = output(capsys, "validate", f"--ckpt_path={last(run)}")
    assert f"{before['val_loss']:.4f}" in validated

    said = output(capsys, *command, "--new_if_edited=false")
    assert "already ended" in said and FINISHED in said
    assert result_of(run)["val_loss"] == before["val_loss"]
    assert "already ended" in output(capsys, *command)


def test_a_stopped_run_goes_on_to_the_numbers_of_an_unbroken_one(stored, capsys):
    command = ["fit", "--config=tiny.yaml", "--model.policy=Stochastic", "--run_dir=interrupted"]
    assert "--new_if_edited false" in refusal(capsys, *command)
    assert "Continuing from step 1" in output(capsys, *command, "--new_if_edited=false")
    assert result_of(stored / "interrupted")["val_loss"] == pytest.approx(2.678766, abs=1e-5)


def test_a_tuned_sweep_trains_nothing_again(stored, capsys, monkeypatch):
    monkeypatch.setattr("orthores.cli.sweep.run_locally", fit_in_this_process)
    monkeypatch.setattr("orthores.cli.sweep.report_on", lambda folder: None)
    before = {path: result_of(path.parent) for path in stored.glob("tuned/**/result.json")}
    command = ["sweep", "tuned.yaml", "--out=tuned"]
    assert "--new_if_edited false" in refusal(capsys, *command)
    assert "3 of 3 runs finished" in output(capsys, *command, "--new_if_edited=false")
    assert set(stored.glob("tuned/**/result.json")) == before.keys()
    assert all(result_of(p.parent)["val_loss"] == old["val_loss"] for p, old in before.items())
    assert "3 of 3 runs finished" in output(capsys, *command)
