"""Configs mean what they say, or are refused in one line that names the file and the key."""

import re

import pytest

from orthores.cli import main
from orthores.config.components import import_object
from orthores.data import DataModule
from orthores.errors import InputError
from orthores.policies import Linear, Stochastic
from orthores.runs.config import explaining
from tests.commands import config_of, refusal


def resolved(*args):
    return config_of(*args).as_plain()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_saved_on_windows(tmp_path, encoding):
    text = "run_dir: 'C:\\Läufe'\r\noptimizer:\r\n  lr: 2e-3\r\ndata.root: None\r\nseed_everything: 010\r\n"  # noqa: E501
    (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
    config = resolved("--config=a.yaml")
    assert (config["run_dir"], config["seed_everything"]) == ("C:\\Läufe", 10)
    assert (config["optimizer"]["init_args"]["lr"], config["data"]["root"]) == (0.002, None)


def test_a_file_in_a_code_page_is_refused_by_name(tmp_path, capsys):
    (tmp_path / "a.yaml").write_bytes("seed_everything: 1\nrun_dir: Läufe".encode("cp1252"))
    assert "a.yaml: line 2: not UTF-8" in refusal(capsys, "fit", "--config=a.yaml")


class Refusing(DataModule):
    def __init__(self, **options):
        raise ValueError("no such size")


BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {arch: vit_s}\nmodel: {width: 8}", "line 2: model is given twice"),
        ("model: {arch: vit_s}\nmodel.arch: vit_b", "model.arch is given twice"),
        ("optimizer:\n  lr:", "optimizer.lr has no value"),
        ("optimizer: {lr: .nan}", "optimizer.lr is .nan"),
        ("optimizer: {lr: nan}", "optimizer.lr"),
        ("optimizer: {lr: null}", "optimizer.lr"),
        ("optimizer: {lr: fast}", "optimizer.lr"),
        ("optimizer: {lr: -1}", "optimizer.*Invalid learning rate"),
        ("optimizer: {momentum: 0.9}", "optimizer.momentum"),
        ("optimizer: Adamw2", "optimizer"),
        ("schedule: {warmup_epochs: -1}", "schedule.*warmup_epochs must be 0 or more"),
        ("data: {batch_size: null}", "data.batch_size cannot be null"),
        ("data: {batch_size: 0}", "data.batch_size"),
        ("data: {batch_size: 1.5}", "data.batch_size"),
        ("data: {batchsize: 4}", "data.batchsize is not an option; did you mean data.batch_size"),
        ("data: {name: folder, root: nowhere}", "nowhere"),
        ("data: {name: folder, root: .}", "holds no images"),
        (f"data: {{name: {__name__}.Refusing}}", "Refusing: no such size"),
        ("data: 3", "data: expected a section"),
        ("model: {arch: vit_x}", "unknown arch 'vit_x'"),
        ("model: {patch_size: 3}", "model.patch_size 3 does not divide"),
        ("model: {policy: Orthogonall}", "model.policy: unknown policy 'Orthogonall'"),
        ("model: {policy: orthogonal}", "letter case matters, so write Orthogonal"),
        ("data: {name: CIFAR10}", "letter case matters, so write cifar10"),
        ("model: {policy: os.system}", "not a subclass"),
        ("model: {policy: {class_path: Stochastic, p: 1.5}}", "between 0 and 1, not 1.5"),
        (
            "model: {policy: {class_path: Linear, p: 0.5}}",
            "policy.p is not an option of Linear",
        ),
        ("model: {policy: {class_path: Switch, epoch: 10}}", "never happen in a run of 10 epochs"),
        ("model: {policy: {class_path: PerLayer, blocks: [6]}}", "block 6 is out of range"),
        ("trainer: {max_epochs: -1}", "trainer.max_epochs must be 1 or more"),
        ("trainer: {max_time: 'an hour'}", "trainer.max_time must be DD:HH:MM:SS"),
        ("trainer: {precision: bf16-true}", "trainer.precision: expected one of auto"),
        ("trainer: {strategy: deepspeed}", "trainer.strategy must be one of"),
        ("trainer: {precision: 16, accelerator: cpu}", "16-mixed needs a GPU"),
        ("trainer: {callbacks: [Timer]}", "trainer.callbacks: Timer cannot be used"),
        (
            "trainer.callbacks: [{class_path: EarlyStopping, init_args: {monitor: val_loss}}]",
            "trainer.callbacks: EarlyStopping monitors val_loss",
        ),
        ("init_from: none.ckpt", "init_from: none.ckpt: no such file"),
        ("extend: true", "extend: .* has no checkpoint"),
        ("stream: {statistics: [nowhere.size]}", "stream.statistics: cannot import"),
        ("base: a.yaml", "its own base"),
        ("base: b.yaml", "b.yaml: no such config file"),
        ("model:\n\tarch: vit_s", "line 2: not valid YAML"),
        ("run_dir: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("- 1", "expected `key: value` lines"),
        ("", "holds no settings"),
        pytest.param(BOMB, "limit of 20,000 values", id="aliases"),
        pytest.param("a: &a [*a]", "nested deeper", id="cycle"),
        pytest.param("#" * 300_000, "256 KiB", id="size"),
    ],
)
def test_a_bad_config(tmp_path, capsys, text, message):
    (tmp_path / "a.yaml").write_text(text)
    line = refusal(capsys, "fit", "--config", "a.yaml")
    assert re.match(f"error: a.yaml: .*{message}", line) and "\n" not in line
    assert not line.startswith("error: a.yaml: a.yaml")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["fit", "--config", "none.yaml"], "none.yaml: no such config file"),
        (["fit", "--optimizer.lr"], "--optimizer.lr needs a value"),
        (["fit", "--optimizer.lr", "inf"], "optimizer.lr"),
        (["fit", "--model.arc", "vit_s"], "did you mean model.arch"),
        (["fit", "a.yaml"], "unexpected argument"),
        (["fit", "--init_from", "none.ckpt"], "init_from: none.ckpt: no such file"),
        (["fit", "--model.policy.eps=1", "--model.policy=Orthogonal"], "must come after"),
        (["fit", "--model.policy=PerLayer", "--model.policy.blocks=01"], "blocks: expected a list"),
        (["fit", "--trainer.callbacks=Timer"], "Timer cannot be used here"),
        (["fit", "--trainer.logger=CSVLogger"], "save_dir"),
        (["fit", "--optimizer=SparseAdam"], "dense gradients"),
        (
            ["fit", "--trainer.callbacks=EarlyStopping", "--trainer.callbacks.monitor=val_loss"],
            "logged as val/loss",
        ),
        (["fit", "--data.root=pets"], "data.root would have no effect"),
        (["describe", "--data.root=pets"], "data.root would have no effect"),
        (["fit", "--data.name=python_docs", "--data.root=a"], "data.root would have no effect"),
        (["fitt"], "unknown command"),
    ],
)
def test_a_bad_command(tmp_path, capsys, args, message):
    assert message in refusal(capsys, *args)
    assert not (tmp_path / "runs").exists()


def test_an_overlay_gives_exactly_the_policy_it_names():
    both = resolved(
        *(f"--config=configs/policies/{name}.yaml" for name in ("global", "stochastic"))
    )
    assert both["model"]["policy"]["init_args"] == {"p": 0.5, "scope": "feature", "eps": 1e-6}


def test_a_bare_option_changes_the_current_policy():
    args = ["--config=configs/policies/switch.yaml", "--model.policy.init_args.epoch", "3"]
    policy = resolved(*args, "--model.policy.after.eps=1e-3")["model"]["policy"]["init_args"]
    assert (policy["epoch"], policy["after"]["init_args"]["eps"]) == (3, 0.001)


def test_another_optimizer_keeps_what_was_set_but_no_defaults():
    args = ["--optimizer.lr=0.5", "--optimizer.eps=0.1", "--optimizer=SGD"]
    options = resolved(*args)["optimizer"]["init_args"]
    assert (options["lr"], options["weight_decay"], "eps" in options) == (0.5, 0, False)


def test_a_local_config_wins_over_the_shipped_one(tmp_path):
    assert resolved("--config=configs/quickstart.yaml")["seed_everything"] == 0
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/quickstart.yaml").write_text("seed_everything: 7")
    assert resolved("--config=configs/quickstart.yaml")["seed_everything"] == 7


def test_every_option_has_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "--help"])
    explained = re.findall(r"^  (--\S+) VALUE\s+(\S)", capsys.readouterr().out, re.M)
    assert len(explained) > 90 and [flag for flag, start in explained if start in "(-"] == []
    for flag, text in ("--help", "--data.augment.mixup"), ("--model.policy.help", "probability"):
        with pytest.raises(SystemExit, match="0"):
            main(["validate", flag])
        assert text in capsys.readouterr().out


def test_a_nested_option_changes_the_nested_default():
    policy = resolved("--model.policy=PerLayer", "--model.policy.inside.scope=global")
    assert policy["model"]["policy"]["init_args"]["inside"]["init_args"]["scope"] == "global"


@pytest.mark.parametrize(
    ("flag", "file", "policy"),
    [
        ("--model.policy=Linear", "configs/quickstart.yaml", Linear()),
        ("--model.policy=Linear", "configs/policies/stochastic.yaml", Linear()),
        ("--model.policy.p=0.3", "configs/policies/stochastic.yaml", Stochastic(p=0.3)),
    ],
)
def test_a_flag_beats_a_file_wherever_it_stands(flag, file, policy):
    words = [flag, "--trainer.max_epochs=3", f"--config={file}"]
    for config in config_of(*words), config_of(*reversed(words)):
        assert (config.policy, config.trainer.max_epochs) == (policy, 3)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (
            "--config=configs/recipes/resnetv2_cifar10.yaml "
            "--config=configs/policies/switch_restart.yaml",
            r"restarted part of 50 epochs ends before the schedule's milestones \[80, 120\]",
        ),
    ],
)
def test_a_setting_without_effect_gets_a_warning(args, message):
    with pytest.warns(UserWarning, match=message):
        assert main(["describe", *args.split()]) == 0


@pytest.mark.parametrize(
    ("message", "key"),
    [
        ("data.root: no such folder", "data.root"),
        ("trainer.max_time must be DD:HH:MM:SS", "trainer.max_time"),
        ("init_from: no such file", "init_from"),
        ("labels.csv: line 3 is empty", None),
        ("data/train: no such folder", None),
    ],
)
def test_an_error_that_starts_with_a_key_has_that_key(message, key):
    with pytest.raises(InputError) as refused, explaining([]):
        raise InputError(message)
    assert refused.value.key == key


def test_lightnings_own_refusal_names_the_file_though_a_flag_follows(tmp_path, capsys):
    (tmp_path / "a.yaml").write_text("trainer.gradient_clip_algorithm: x")
    line = refusal(capsys, "fit", "--config=a.yaml", "--trainer.max_steps=1")
    assert line.startswith("error: a.yaml: trainer: `gradient_clip_algorithm`")


def test_an_import_reaches_into_a_class_and_keeps_the_cause_of_a_failure(tmp_path, monkeypatch):
    (tmp_path / "own_package").mkdir()
    (tmp_path / "own_package/fine.py").write_text("class Outer:\n    class Inner: size = 3")
    (tmp_path / "own_package/broken.py").write_text("import not_installed")
    monkeypatch.syspath_prepend(tmp_path)
    for path in "own_package.fine.Outer.Inner.size", "own_package.fine:Outer.Inner.size":
        assert import_object(path, "task") == 3
    with pytest.raises(InputError, match="No module named 'not_installed'"):
        import_object("own_package.broken.Task", "task")


@pytest.mark.parametrize(
    ("topic", "name", "option"),
    [
        ("optimizer", "SGD", "momentum"),
        ("schedule", "MultiStep", "milestones"),
        ("trainer.callbacks", "EarlyStopping", "patience"),
        ("trainer.logger", "CSVLogger", "save_dir"),
        ("trainer.profiler", "SimpleProfiler", "extended"),
    ],
)
def test_a_class_has_help_of_its_own(capsys, topic, name, option):
    with pytest.raises(SystemExit, match="0"):
        main(["fit", f"--{topic}.help", name])
    assert f"--{topic}.{option} VALUE" in capsys.readouterr().out


def test_a_section_may_come_from_a_file(tmp_path):
    (tmp_path / "a.yaml").write_text("max_epochs: 3")
    (tmp_path / "b.yaml").write_text("mixup: 0.5")
    settings = config_of("--trainer=a.yaml", "--data.augment=b.yaml").settings
    assert (settings["trainer.max_epochs"], settings["data.augment.mixup"]) == (3, 0.5)
