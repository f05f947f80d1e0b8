"""A user's network, data and task get all that ours get."""

import pytest
import torch
import yaml

import orthores
from orthores.cli import main
from orthores.data import create_datamodule
from tests.commands import (
    assert_same_run,
    checkpoint_of,
    fit,
    flags,
    refusal,
    result_of,
    srun,
    start,
    status_of,
    tables_of,
)
from tests.runs.mishaps import FLAG
from tests.studies.tiny import fit_in_this_process

MINE = "tests.template.mine"
CHOICE = {"task": f"{MINE}.Regress", "model.arch": f"{MINE}.Net", "data.name": f"{MINE}.Waves"}
SHORT = {"data.batch_size": 16, "trainer.max_epochs": 3, "trainer.accelerator": "cpu"}
OWN = flags(CHOICE | SHORT | {"optimizer.lr": 0.05, "stream.every_n_steps": 5})


def errors_of(folder, split, **options):
    inputs, targets = create_datamodule(f"{MINE}.Waves", **options).fixed_batch(99, split)
    return orthores.load(folder / "checkpoints/last.ckpt")(inputs).detach() - targets


def printed(capsys, *args):
    capsys.readouterr()
    assert main([str(arg) for arg in args]) == 0
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "run"
    options = {"model.hidden": 8, "model.shape": [2, 2], "model.note": "a", "task.margin": 0.5}
    fit(folder, *OWN, *flags(options), "--data.noise=0.3")
    return folder


def test_scores_are_the_tasks_and_the_first_decides(run):
    result, errors = result_of(run), errors_of(run, "val", noise=0.3).abs()
    assert result["val_mae"] == pytest.approx(errors.mean().item())
    assert result["val_close"] == pytest.approx((errors < 0.5).float().mean().item())
    step, lowest = min(tables_of(run)["val/mae"], key=lambda point: point[1])
    assert (checkpoint_of(run, "best")["global_step"], result["val_mae_best"]) == (step, lowest)
    assert result["val_close_best"] == max(value for _, value in tables_of(run)["val/close"])
    assert [step for step, _ in tables_of(run)["cos/only"]] == [0, 5, 10, 12]


def test_the_other_commands_take_it(run, tmp_path, capsys):
    last = f"--ckpt_path={run}/checkpoints/last.ckpt"
    text = printed(capsys, "test", last)
    assert f"test_mae     {errors_of(run, 'test', noise=0.3).abs().mean():.6f}" in text
    assert "model.hidden: 8 -> 9" in refusal(capsys, "validate", last, "--model.hidden=9")
    text += printed(capsys, "describe", f"--config={run}/config.yaml")
    assert "judged by mae (lower is better)" in text
    text += printed(capsys, "check-data", f"--config={run}/config.yaml")
    text += printed(capsys, "fit", f"--config={run}/config.yaml", f"--run_dir={run}")
    text += printed(capsys, "report", run, f"--out={tmp_path}/report")
    assert "already ended" in text and "top-1" not in text.lower() and "image" not in text.lower()

    printed(capsys, "export", last, f"--out={tmp_path}/export")
    x, trained = torch.randn(3, 8), orthores.load(run / "checkpoints/last.ckpt")
    assert torch.equal(orthores.load(tmp_path / "export")(x), trained(x))
    assert orthores.site_rules(trained)["only"].startswith("Orthogonal")


def test_help_lists_the_constructors_arguments(capsys):
    with pytest.raises(SystemExit):
        main(["fit", *OWN, "--help"])
    text = capsys.readouterr().out
    assert all(word in text for word in ("--model.hidden", "--task.margin", "the targets stray"))
    assert not any(w in text for w in ("--model.heads", "--data.augment", "--model.activation"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.hiden=3", "did you mean model.hidden"),
        ("--model.hidden=wide", "model.hidden: expected a whole number, not 'wide'"),
        ("--model.hidden=null", "cannot be null"),
        ("--model.features=3", "model.features is 3, but the data gives 8"),
        ("--model.label_smoothing=0.1", f"not an option of {MINE}.Regress"),
        ("--model.arch=vit_nano", "num_classes is needed by ViT"),
        ("--model.arch=os.system", "not a subclass of Module"),
        ("--task=null", "name a Task with --task"),
        ("--task=nowhere.Task", "cannot import nowhere.Task"),
        (f"--task={MINE}.Averaging", "one value for each example"),
    ],
)
def test_a_mistake_is_named(tmp_path, capsys, flag, message):
    assert message in refusal(capsys, "fit", *OWN, flag, "--run_dir", tmp_path)


def test_a_data_set_must_pass_its_options_on(capsys):
    choice = flags(CHOICE | {"data.name": f"{MINE}.Forgetful"})
    assert "must take **options" in refusal(capsys, "describe", *choice)


def test_a_files_options_for_other_classes_are_left_out_aloud(capsys):
    with pytest.warns(UserWarning, match="quickstart.yaml: model.label_smoothing is left out"):
        assert "Regress" in printed(capsys, "describe", "--config=configs/quickstart.yaml", *OWN)


def test_only_options_off_their_default_name_a_run(tmp_path):
    command = ["fit", *OWN, "--trainer.max_steps=1", f"--trainer.default_root_dir={tmp_path}"]
    counts = []
    for extra in ["hidden=16"], ["bias=true"], ["bias=false"], ["limit=null"]:
        assert main([*command, *(f"--model.{option}" for option in extra)]) == 0
        counts.append(len(list(tmp_path.iterdir())))
    assert counts == [1, 1, 2, 3]


def test_other_data_under_the_same_options_is_another_run(run, monkeypatch, capsys):
    monkeypatch.setattr(torch.Tensor, "sin", torch.Tensor.cos)
    message = refusal(capsys, "fit", f"--config={run}/config.yaml", f"--run_dir={run}")
    assert "before a change to its data" in message


@pytest.mark.parametrize("size", [21, 17])  # the second leaves one rank without a last batch
def test_two_ranks_count_each_example_once_and_resume(tmp_path, size):
    options = [*OWN, FLAG, f"--task={MINE}.Squared", f"--data.size={size}"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert srun("fit", *options, "--run_dir", whole) == [0, 0]
    assert result_of(whole)["val_samples"] == size
    expected = errors_of(whole, "val", size=size).square().mean().item()
    assert result_of(whole)["val_loss"] == pytest.approx(expected)
    if size == 21:
        assert srun("fit", *options, "--run_dir", broken, MISHAP="step 6 SIGTERM 1") == [143, 143]
        assert srun("fit", *options, "--run_dir", broken) == [0, 0]
        assert_same_run(broken, whole)


def test_a_plain_datamodule_trains_and_says_what_it_gives_up(tmp_path, capsys):
    options = [*OWN, FLAG, f"--data.name={MINE}.PlainWaves", "--model.features=8"]
    assert status_of(start("fit", *options, "--run_dir", tmp_path, MISHAP="step 6 SIGTERM")) == 143
    result = fit(tmp_path, *options)
    assert capsys.readouterr().out.count("is a plain LightningDataModule") == 1
    assert [step for step, _ in tables_of(tmp_path)["val/mae"]] == [4, 8, 12]
    text = printed(capsys, "validate", f"--ckpt_path={tmp_path}/checkpoints/last.ckpt")
    assert f"{result['val_mae']:.6f}" in text
    assert srun("fit", *options, "--run_dir", tmp_path / "two") == [0, 0]
    assert result_of(tmp_path / "two")["steps"] == result_of(tmp_path / "two")["total_steps"] == 6


def test_a_study_varies_its_options(tmp_path, monkeypatch):
    monkeypatch.setattr("orthores.cli.sweep.run_locally", fit_in_this_process)
    monkeypatch.setattr("orthores.cli.sweep.report_on", lambda folder: None)
    study = {"settings": CHOICE | SHORT, "grid": {"model.hidden": [16, 4]}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    assert main(["sweep", f"{tmp_path}/study.yaml", f"--out={tmp_path}/out"]) == 0
    results = orthores.load_runs(tmp_path / "out").results
    assert list(results["model.hidden"]) == [16, 4] and results["val_mae"].nunique() == 2
