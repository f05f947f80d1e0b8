"""A run that is stopped or killed and started again equals an unbroken one, bit for bit."""

import json
import shutil
import time

import pytest
import torch

from orthores.cli import main
from tests.commands import (
    RESNET,
    VIT,
    assert_same_run,
    checkpoint_of,
    fit,
    flags,
    refusal,
    result_of,
    start,
    status_of,
    tables_of,
    weights_of,
)
from tests.runs.mishaps import FLAG

# Four epochs of four steps, with every source of randomness and of state.
EVERYTHING = [
    FLAG,
    *flags(
        {
            "trainer.max_epochs": 4,
            "data.max_device_batch": 8,
            "data.augment": {"crop": "pad", "crop_padding": 1, "randaugment_ops": 2, "mixup": 0.8},
            "model.drop_path": 0.1,
            "model.policy": {"class_path": "Switch", "epoch": 2, "restart": True},
            "model.policy.before": "Stochastic",
            "model.policy.after": {"class_path": "Noisy", "inner": "Unified"},
        }
    ),
]


@pytest.mark.parametrize(("model", "workers"), [(VIT, 0), (RESNET, 2)], ids=["vit", "resnet"])
def test_a_run_survives_every_interruption(tmp_path, model, workers):
    reference, folder = tmp_path / "unbroken", tmp_path / "broken"
    fit(reference, *model, *EVERYTHING)
    command = ["fit", *model, *EVERYTHING, f"--data.num_workers={workers}", f"--run_dir={folder}"]
    for mishap, status, saved_step in [
        ("step 2 SIGKILL", -9, 0),
        ("step 3 SIGTERM", 143, 3),
        ("step 4 SIGUSR1", 138, 4),  # at an epoch's last batch, whose validation must not be lost
        ("step 7 kill_in_save", -9, 4),
        ("validation 8 SIGINT", 130, 8),  # just before the switch
        ("step 9 SIGTERM", 143, 9),  # just after it
        ("validation 12 SIGKILL", -9, 9),
        ("end 16 SIGKILL", -9, 16),
    ]:
        assert status_of(start(*command, MISHAP=mishap)) == status, mishap
        result = result_of(folder)
        assert result["steps"] == saved_step, mishap
        assert result["status"] == ("interrupted" if status > 0 else "running")
    assert main(command) == 0
    assert_same_run(folder, reference)
    assert [step for step, _ in tables_of(folder)["train/loss"]] == list(range(1, 17))
    assert not list(folder.rglob("*.partial"))
    launches = json.loads((folder / "launches.json").read_text())
    assert [launch["from_step"] for launch in launches] == [0, 0, 3, 4, 4, 8, 9, 9, 16]


def test_kills_at_arbitrary_moments_between_timed_saves(tmp_path):
    options = [*VIT, "--trainer.max_steps=30", "--trainer.max_epochs=9", "--data.augment.flip=true"]
    fit(tmp_path / "unbroken", *options)
    folder = tmp_path / "broken"
    command = ["fit", *options, "--checkpoint.every_minutes=0", f"--run_dir={folder}"]
    for step, delay in (2, 0.0), (9, 0.007), (15, 0.023), (21, 0.011):
        process = start(*command)
        while process.is_alive() and not (
            (folder / "result.json").exists() and result_of(folder)["steps"] >= step
        ):
            time.sleep(0.002)
        time.sleep(delay)
        process.kill()
        process.join()
    assert main(command) == 0
    assert_same_run(folder, tmp_path / "unbroken")
    assert tables_of(folder)["val/acc1"][-1][0] == 30  # the run ends in mid-epoch


@pytest.fixture(scope="module")
def _stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped") / "run"
    assert status_of(start("fit", *VIT, FLAG, "--run_dir", folder, MISHAP="step 6 SIGTERM")) == 143
    return folder


@pytest.fixture
def stopped(_stopped, tmp_path):
    """A run interrupted at step 6 of 8, and moved since."""
    return shutil.copytree(_stopped, tmp_path / "run")


@pytest.mark.parametrize(
    ("flag", "line"),
    [
        ("--optimizer.lr=0.5", "optimizer.lr: 0.001 -> 0.5"),
        ("--trainer.max_epochs=9", "trainer.max_epochs: 2 -> 9"),
        ("--seed_everything=1", "seed_everything: 0 -> 1"),
        ("--model.policy.scope=global", 'model.policy.scope: "feature" -> "global"'),
        ("--data.split_seed=1", "data.split_seed: 0 -> 1"),
        ("--data.batch_size=8", "data.batch_size: 16 -> 8"),
    ],
)
def test_other_settings_are_refused_with_a_diff(stopped, capsys, flag, line):
    before = {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
    message = refusal(capsys, "fit", *VIT, FLAG, flag, "--run_dir", stopped)
    assert line in message and "--init_from" in message
    assert before == {path: path.read_bytes() for path in before}


def test_a_moved_run_remembers_its_best_and_may_log_differently(stopped):
    checkpoint = checkpoint_of(stopped)
    checkpoint["orthores"]["validations"][0]["acc1"] = 100.0
    torch.save(checkpoint, stopped / "checkpoints/last.ckpt")
    result = fit(stopped, *VIT, FLAG, "--stream.every_n_steps=1", "--trainer.log_every_n_steps=1")
    assert result["val_acc1_best"] == 100
    assert [checkpoint_of(stopped, name)["global_step"] for name in ("best", "last")] == [4, 8]


def test_ckpt_path_continues_a_run_and_ignores_no_flag(stopped, capsys):
    last, best = (f"--ckpt_path={stopped}/checkpoints/{name}.ckpt" for name in ("last", "best"))
    assert "optimizer.lr: 0.001 -> 0.5" in refusal(capsys, "fit", last, "--optimizer.lr=0.5")
    assert "use --init_from" in refusal(capsys, "fit", best)
    assert main(["fit", last]) == 0
    assert result_of(stopped)["steps"] == 8


@pytest.mark.parametrize("keep", [0, 1000, None])
def test_a_damaged_or_missing_checkpoint_is_never_a_fresh_start(stopped, capsys, keep):
    last = stopped / "checkpoints/last.ckpt"
    last.unlink() if keep is None else last.write_bytes(last.read_bytes()[:keep])
    message = refusal(capsys, "fit", *VIT, FLAG, "--run_dir", stopped)
    assert str(last) in message and "copy best.ckpt over it" in message
    shutil.copy(last.with_name("best.ckpt"), last)
    fit(stopped, *VIT, FLAG)
    assert [step for step, _ in tables_of(stopped)["train/loss"]] == list(range(1, 9))


def test_a_full_disk_leaves_the_previous_checkpoint_whole(stopped, tmp_path):
    before, log = (stopped / "checkpoints/last.ckpt").read_bytes(), tmp_path / "log"
    process = start("fit", *VIT, FLAG, "--run_dir", stopped, MISHAP="step 7 full_disk", log=log)
    assert status_of(process) == 1
    assert "cannot save the checkpoint" in log.read_text() and "Traceback" not in log.read_text()
    assert (stopped / "checkpoints/last.ckpt").read_bytes() == before
    assert result_of(stopped)["status"] == "failed"
    assert fit(stopped, *VIT, FLAG)["steps"] == 8


def test_an_unwritable_folder_is_an_error(stopped, monkeypatch, capsys):
    path_open = type(stopped).open

    def refuse(path, mode="r", *args, **kwargs):  # root would ignore real permissions
        if path.parent.name == "checkpoints" and "w" in mode:
            raise PermissionError(13, "Permission denied")
        return path_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(type(stopped), "open", refuse)
    assert main(["fit", *VIT, FLAG, f"--run_dir={stopped}"]) == 1
    assert "Permission denied" in capsys.readouterr().err
    assert checkpoint_of(stopped)["global_step"] == 6


@pytest.mark.parametrize(("struck", "noticed"), [(7, 8), (8, 8)])
def test_nan_ends_as_diverged_and_keeps_the_good_checkpoint(stopped, monkeypatch, struck, noticed):
    monkeypatch.setenv("MISHAP", f"step {struck} nan")
    for _ in "first", "again":
        assert main(["fit", *VIT, FLAG, f"--run_dir={stopped}"]) == 3
        assert (result_of(stopped)["status"], result_of(stopped)["steps"]) == ("diverged", noticed)
    assert checkpoint_of(stopped)["global_step"] == 6
    assert all(tensor.isfinite().all() for tensor in weights_of(stopped).values())


def test_a_live_folder_is_refused_and_a_dead_ones_lock_is_not(stopped, capsys):
    command = ["fit", *VIT, FLAG, f"--run_dir={stopped}"]
    process = start(*command, "--data.num_workers=1", MISHAP="step 7 wait")
    while process.is_alive() and not (stopped / "waiting").exists():
        time.sleep(0.02)
    assert "another process is running here" in refusal(capsys, *command)
    process.kill()
    process.join()
    assert main(command) == 0


def test_a_folder_of_other_files_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("mine")
    assert "not a run folder" in refusal(capsys, "fit", *VIT, "--run_dir", tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_ctrl_c_saves_when_nobody_reads_the_output(tmp_path):
    command = ["fit", *VIT, FLAG, "--run_dir", tmp_path]
    assert status_of(start(*command, MISHAP="validation 4 interrupt_pipeline")) == 130
    assert (result_of(tmp_path)["status"], result_of(tmp_path)["steps"]) == ("interrupted", 4)


def test_the_printed_loss_is_the_epochs_mean_also_across_a_restart(stopped, capsys):
    fit(stopped, *VIT, FLAG, "--trainer.log_every_n_steps=1")
    losses = [loss for _, loss in tables_of(stopped)["train/loss"][4:]]
    assert f"train loss {sum(losses) / 4:.4f}" in capsys.readouterr().out
