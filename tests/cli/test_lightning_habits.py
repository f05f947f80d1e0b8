"""Callbacks and limits that Lightning's users reach for."""

from dataclasses import dataclass

from orthores.cli import main
from orthores.policies import Policy
from tests.commands import VIT, checkpoint_of, fit, flags, refusal, result_of, tables_of


def with_callback(name, **options):
    return [*VIT, *flags({"trainer.callbacks": [{"class_path": name, "init_args": options}]})]


def test_early_stopping_ends_a_run_with_its_last_points(tmp_path):
    options = with_callback("EarlyStopping", monitor="val/loss", min_delta=9, patience=1)
    result = fit(tmp_path, *options, "--trainer.max_epochs=9")
    assert (result["status"], result["steps"], result["total_steps"]) == ("done", 8, 36)
    assert [step for step, _ in tables_of(tmp_path)["cos/blocks.0.mlp"]] == [0, 3, 6, 8]


def test_weight_averaging_validates_under_the_rule_in_force(tmp_path, capsys):
    switch = {"class_path": "Switch", "epoch": 1, "before": "Orthogonal", "after": "Linear"}
    result = fit(tmp_path, *with_callback("EMAWeightAveraging"), *flags({"model.policy": switch}))
    assert main(["validate", f"--ckpt_path={tmp_path}/checkpoints/last.ckpt"]) == 0
    assert f"val_loss    {result['val_loss']:.6f}" in capsys.readouterr().out


def test_a_model_checkpoint_leaves_the_runs_own_files_alone(tmp_path):
    options = with_callback("ModelCheckpoint", save_last=True, every_n_train_steps=1)
    assert main(["fit", *options, "--optimizer.lr=1e30", f"--run_dir={tmp_path}"]) == 3
    assert (tmp_path / "checkpoints/extra/last.ckpt").exists()
    assert not (tmp_path / "checkpoints/last.ckpt").exists()


def test_one_batch_and_all_batches_are_different_runs(tmp_path, capsys):
    assert fit(tmp_path, *VIT, "--trainer.limit_train_batches=1")["steps"] == 2
    message = refusal(
        capsys, "fit", *VIT, "--trainer.limit_train_batches=1.0", "--run_dir", tmp_path
    )
    assert "limit_train_batches: 1 -> 1.0" in message
    command = ["fit", *VIT, "--trainer.limit_val_batches=0.1", "--run_dir", tmp_path / "other"]
    assert "limit_val_batches" in refusal(capsys, *command)


def test_a_vit_without_its_final_norm_gets_its_own_folder(tmp_path):
    command = ["fit", *VIT, "--trainer.max_steps=1", f"--trainer.default_root_dir={tmp_path}"]
    assert [main(command), main([*command, "--model.final_norm=false"])] == [0, 0]
    assert [result_of(folder)["steps"] for folder in tmp_path.iterdir()] == [1, 1]


def test_init_from_knows_the_heads_and_notices_a_changed_source(tmp_path, capsys):
    source = tmp_path / "source"
    fit(source, *VIT)
    options = [*VIT, f"--init_from={source}/checkpoints/last.ckpt"]
    assert "do not fit" in refusal(
        capsys, "fit", *options, "--model.heads=4", "--run_dir", tmp_path / "x"
    )
    fit(tmp_path / "new", *options)
    assert checkpoint_of(tmp_path / "new")["orthores"]["init_from"]["not_loaded"] == {}
    (source / "checkpoints/last.ckpt").write_bytes(b"newer weights")
    message = refusal(capsys, "fit", *options, "--run_dir", tmp_path / "new")
    assert f"before a change to {source}/checkpoints/last.ckpt" in message


@dataclass(frozen=True)
class Alternating(Policy):
    rules: list[Policy]

    def build(self, site):
        return self.rules[site.block % len(self.rules)].build(site)


def test_policies_in_a_list_are_checked_too(tmp_path, capsys):
    rules = ["Linear", {"class_path": "Switch", "epoch": 99}]
    policy = flags({"model.policy": {"class_path": f"{__name__}.Alternating", "rules": rules}})
    assert "never happen" in refusal(capsys, "fit", *VIT, *policy, "--run_dir", tmp_path)


def test_a_switch_that_early_stopping_prevented_is_reported(tmp_path, capsys):
    options = with_callback("EarlyStopping", monitor="val/loss", min_delta=9, patience=1)
    switch = ["--model.policy=Switch", "--model.policy.epoch=2", "--trainer.max_epochs=4"]
    cause = "a callback ended it early, before the Switch at epoch 2"
    assert fit(tmp_path, *options, *switch)["error"] == cause
    assert cause in capsys.readouterr().out


def test_linear_weights_that_start_under_another_function_get_a_warning(tmp_path, recwarn):
    fit(tmp_path / "source", *VIT, "--model.policy=Linear")
    options = [
        *VIT,
        "--trainer.max_steps=2",
        f"--init_from={tmp_path}/source/checkpoints/last.ckpt",
    ]
    for policy, warned in ("Fade", False), ("Orthogonal", True):
        fit(tmp_path / policy, *options, f"--model.policy={policy}")
        assert any("Fade starts as x + f" in str(w.message) for w in recwarn) == warned
