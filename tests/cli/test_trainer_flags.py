"""Lightning's everyday flags, in a run that counts in optimizer steps."""

import json
import re

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from orthores.cli import main
from orthores.training import ImageClassifier
from tests.commands import (
    VIT,
    assert_same_run,
    checkpoint_of,
    config_of,
    events_of,
    fit,
    flags,
    python,
    refusal,
    result_of,
    srun,
    start,
    status_of,
    tables_of,
)
from tests.runs.mishaps import FLAG

IN_STEPS = [FLAG, *VIT, "--config=configs/optimizers/muon.yaml"] + flags(  # noqa: RUF005
    {
        "trainer.max_epochs": None,
        "trainer.max_steps": 14,
        "trainer.val_check_interval": 3,
        "data.max_device_batch": 4,
        "layer_decay": 0.5,
        "schedule": {"class_path": "WarmupStableDecay", "warmup_steps": 2},
        "model.policy": {"class_path": "Switch", "step": 7, "restart": True, "after": "ReZero"},
    }
)


def test_a_run_in_steps_survives_every_interruption(tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    fit(whole, *IN_STEPS)
    curves = tables_of(whole)
    assert [step for step, _ in curves["val/acc1"]] == [3, 6, 9, 12, 14]
    assert [rate for _, rate in curves["train/lr"]][7:9] == [5e-4, 1e-3]  # the second warm-up
    assert any(tag.startswith("lr/hidden") for tag in curves)
    for mishap, saved in [
        ("step 3 SIGTERM", 3),  # just before a validation
        ("step 4 SIGTERM", 4),  # at an epoch's end without one
        ("validation 6 SIGKILL", 4),
        ("step 7 SIGTERM", 7),  # at the switch
        ("step 10 SIGKILL", 9),
        ("validation 12 SIGTERM", 12),  # a validation at an epoch's end
    ]:
        assert status_of(start("fit", *IN_STEPS, "--run_dir", broken, MISHAP=mishap)) in (143, -9)
        assert result_of(broken)["steps"] == saved, mishap
    fit(broken, *IN_STEPS)
    assert_same_run(broken, whole)


def test_two_ranks_validate_by_step_and_stop_on_a_stream_statistic(tmp_path):
    stop = {"monitor": "cos/blocks.0.mlp", "min_delta": 9, "patience": 2}
    callbacks = flags({"trainer.callbacks": [{"class_path": "EarlyStopping", "init_args": stop}]})
    assert srun("fit", *IN_STEPS, *callbacks, "--run_dir", tmp_path) == [0, 0]
    assert (result_of(tmp_path)["steps"], result_of(tmp_path)["val_epochs"]) == (9, 3)


@pytest.mark.parametrize(
    "monitor", ["train/loss", "train/grad_norm", "grad_norm/block1", "x_norm/blocks.1.mlp"]
)
def test_a_model_checkpoint_monitors_any_logged_value(tmp_path, monitor):
    keep = {"class_path": "ModelCheckpoint", "init_args": {"monitor": monitor, "filename": "kept"}}
    fit(tmp_path, *VIT, "--stream.every_n_steps=4", *flags({"trainer.callbacks": [keep]}))
    points = [point for point in tables_of(tmp_path)[monitor] if point[0] in (4, 8)]
    assert (
        checkpoint_of(tmp_path, "extra/kept")["global_step"] == min(points, key=lambda p: p[1])[0]
    )


def test_max_time_saves_and_the_same_run_goes_on(tmp_path):
    fit(tmp_path / "whole", *VIT)
    for step, limit in (1, "00:00:00:00"), (2, {"seconds": 0}):
        result = fit(tmp_path / "run", *VIT, *flags({"trainer.max_time": limit}))
        assert (result["status"], result["steps"]) == ("interrupted", step)
    fit(tmp_path / "run", *VIT, "--trainer.max_time=00:01:00:00")
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_overfit_batches_repeats_the_same_batches(tmp_path, monkeypatch):
    seen, loss = [], ImageClassifier.loss
    monkeypatch.setattr(ImageClassifier, "loss", lambda task, b: seen.append(b[0]) or loss(task, b))
    assert fit(tmp_path, *VIT, "--trainer.overfit_batches=2")["steps"] == 4
    torch.testing.assert_close(seen[:2], seen[2:], rtol=0, atol=0)
    assert not torch.equal(seen[0], seen[1])


def test_a_trial_run_leaves_nothing_and_the_profiler_prints(tmp_path):
    options = ["--trainer.fast_dev_run=true", "--trainer.profiler=simple", f"--run_dir={tmp_path}"]
    process = python(
        "train.py", "fit", *VIT, "--model.policy=Switch", "--model.policy.epoch=1", *options
    )
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0 and "1 of 8 steps" in output, output
    assert "run_training_batch" in output and not list(tmp_path.iterdir())


def test_a_schedule_may_need_an_argument(tmp_path, capsys):
    options = [*VIT, "--schedule=tests.template.mine.Halving"]
    assert "every" in refusal(capsys, "fit", *options)
    fit(tmp_path, *options, "--schedule.every=4")
    assert [rate for _, rate in tables_of(tmp_path)["train/lr"]] == [1e-3] * 4 + [5e-4] * 4


def test_loggers_get_the_hyperparameters(tmp_path, monkeypatch):
    given = {}
    monkeypatch.setattr(CSVLogger, "log_hyperparams", lambda logger, params: given.update(params))
    fit(
        tmp_path / "run",
        *VIT,
        "--trainer.logger=CSVLogger",
        f"--trainer.logger.save_dir={tmp_path}",
    )
    assert (given["model.width"], given["model.pool"], given["optimizer.lr"]) == (16, "token", 1e-3)
    pages = [v for e in events_of(tmp_path / "run") for v in e.summary.value if "hparams" in v.tag]
    assert any(b"model.width" in page.metadata.plugin_data.content for page in pages)


def test_a_continued_run_keeps_its_wandb_id(tmp_path):
    pytest.importorskip("wandb")
    logger = {
        "class_path": "WandbLogger",
        "init_args": {"offline": True, "save_dir": str(tmp_path)},
    }
    command = ["fit", *VIT, FLAG, *flags({"trainer.logger": logger}), "--run_dir", tmp_path / "run"]
    quiet = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    assert status_of(start(*command, MISHAP="step 5 SIGTERM", **quiet)) == 143
    assert status_of(start(*command, **quiet)) == 0
    # A second folder within the same second gets a number after the id.
    ids = [path.name.split("-")[3] for path in tmp_path.glob("wandb/offline-run-*")]
    assert ids == [checkpoint_of(tmp_path / "run")["orthores"]["wandb_id"]] * 2


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_flag_in_the_help_is_accepted(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    text = capsys.readouterr().out
    listed = set(re.findall(r"^  (?:-\w \w+, )?--([\w.]+)", text, re.MULTILINE))
    assert len(listed) > 70 and not re.search(r"Timer|BatchSizeFinder|SparseAdam", text)
    values, given = config_of().as_plain(), {}
    for key in listed - {"help", "config", "print_config"}:
        if not key.endswith(".help"):
            given[key] = values
            for part in key.split("."):
                given[key] = given[key].get(part)
    words = [f"--{key}={v if isinstance(v, str) else json.dumps(v)}" for key, v in given.items()]
    assert config_of(*words).as_plain() == values
