import json
import math
import re

import numpy as np
import pytest
import torch
import yaml
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

import orthores
from orthores.cli import main
from orthores.config.reading import shipped_configs
from orthores.training import ImageClassifier
from tests.commands import (
    RESNET,
    VIT,
    board_of,
    checkpoint_of,
    config_of,
    events_of,
    fit,
    flags,
    marks_of,
    refusal,
    result_of,
    start,
    status_of,
    tables_of,
    weights_of,
)
from tests.data.layouts import write_tiny_dataset
from tests.tiny import OVERLAYS, images

STATISTICS = ["cos"] + [
    f"{part}_norm{suffix}" for part in ("x", "f", "f_par", "f_perp") for suffix in ("", "_sq")
]
SITES = [f"blocks.{block}.{kind}" for block in (0, 1) for kind in ("attn", "mlp")]


def overlap(path):
    """How far <x, y - x> is from the orthogonal rule's <x, f> eps / (|x|^2 + eps), as a cosine."""
    net, cosines = orthores.load(path).double(), []

    def note(site, args, y):
        x, f, added = (t.movedim(site.info.feature_dim, -1) for t in (*args, y - args[0]))
        allowed = (x * f).sum(-1) * 1e-6 / (x.square().sum(-1) + 1e-6)
        scale = (x.norm(dim=-1) * f.norm(dim=-1)).clamp_min(1e-30)
        cosines.append((((x * added).sum(-1) - allowed) / scale).abs().max())

    for site in orthores.find_sites(net):
        site.register_forward_hook(note)
    net(images().double())
    return max(cosines).item()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit") / "run"
    fit(folder, *VIT, "--trainer.max_epochs=7")
    return folder


def test_the_quickstart_learns_the_digits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)  # where only the shipped config can be found
    command = ["fit", "--config", "configs/quickstart.yaml"]
    assert main(command) == 0
    (folder,) = (tmp_path / "runs").iterdir()
    assert re.fullmatch(r"vit_nano-digits-orthogonal-seed0-[0-9a-f]{8}", folder.name)
    assert result_of(folder)["val_acc1"] >= 90
    found = {site: at["step"] for site, at in result_of(folder)["transitions"].items() if at}
    shown = {tag: line[-1][0] for tag, line in marks_of(folder).items() if line[-1][0]}
    assert found and shown == {f"transition/{site}": step for site, step in found.items()}
    summary = capsys.readouterr().out.splitlines()[-4:]
    assert summary[-1].endswith(f"tensorboard --logdir runs/{folder.name}")

    written = {path: path.stat().st_mtime_ns for path in folder.rglob("*")}
    assert main([*command, "--data.num_workers=1"]) == 0
    assert capsys.readouterr().out.splitlines()[-4:] == summary
    assert written == {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_the_stream_is_logged_from_step_0_to_the_end(run):
    tables, board = tables_of(run), board_of(run)
    for tag in (f"{statistic}/{site}" for statistic in STATISTICS for site in SITES):
        assert [step for step, _ in tables[tag]] == [*range(0, 28, 3), 28]
        np.testing.assert_array_equal(np.float32(tables[tag]), board[tag])
    for tag in "train/loss", "train/lr", "train/grad_norm":
        assert [step for step, _ in board[tag]] == list(range(1, 29))
    assert all(speed > 0 for _, speed in board["train/images_per_second"])


def test_tensorboard_gets_figure_3s_layout(run):
    (config,) = [v for e in events_of(run) for v in e.summary.value if v.tag.startswith("custom")]
    rows = Layout.FromString(config.tensor.string_val[0]).category
    assert [row.title.split(": ")[1] for row in rows[:10]] == ["MLP", "attention"] * 5
    shown = [
        [tag for tag in board_of(run) if re.match(chart.multiline.tag[0], tag)]
        for chart in rows[2].chart
    ]
    assert shown == [["cos/blocks.0.mlp"], ["cos/blocks.1.mlp"]]


def test_the_result_follows_from_the_table(run):
    result = result_of(run)
    steps, accuracies = zip(*tables_of(run)["val/acc1"], strict=True)
    assert (result["status"], result["steps"], result["val_samples"]) == ("done", 28, 21)
    assert (result["val_acc1"], result["val_acc1_best"]) == (accuracies[-1], max(accuracies))
    assert result["val_acc1_best5"] == pytest.approx(np.sort(accuracies)[-5:].mean())
    assert checkpoint_of(run, "best")["global_step"] == steps[np.argmax(accuracies)]
    assert checkpoint_of(run)["global_step"] == 28
    assert result["sites"] == dict.fromkeys(SITES, "Orthogonal(scope='feature', eps=1e-06)")
    (launch,) = json.loads((run / "launches.json").read_text())
    assert "--model.width=16" in launch["command"]
    assert launch["versions"]["torch"] == torch.__version__.partition("+")[0]


def test_the_saved_config_trains_the_same_run(run, tmp_path):
    fit(tmp_path, "--config", run / "config.yaml")
    torch.testing.assert_close(weights_of(tmp_path), weights_of(run), rtol=0, atol=0)


@pytest.mark.parametrize("model", [VIT, RESNET], ids=["vit", "resnet"])
def test_the_rule_is_the_one_named_and_the_probe_changes_nothing(tmp_path, model):
    on, off, linear = (tmp_path / name for name in ("on", "off", "linear"))
    fit(on, *model, "--model.drop_path=0.2", "--stream.every_n_steps=1")
    fit(off, *model, "--model.drop_path=0.2", "--stream.enabled=false")
    fit(linear, *model, "--config=configs/policies/linear.yaml")
    torch.testing.assert_close(weights_of(on), weights_of(off), rtol=0, atol=0)
    assert not (off / "stream.csv").exists()
    assert overlap(on / "checkpoints/last.ckpt") < 1e-9
    assert overlap(linear / "checkpoints/last.ckpt") > 0.1


def test_every_policy_sees_the_same_batches(tmp_path, monkeypatch):
    seen, training_step = [], ImageClassifier.training_step
    monkeypatch.setattr(
        ImageClassifier,
        "training_step",
        lambda self, batch, index: seen[-1].append(batch) or training_step(self, batch, index),
    )
    for policy in "Linear", "Noisy", "Stochastic":
        seen.append([])
        fit(tmp_path / policy, *VIT, "--data.augment.mixup=1", f"--model.policy={policy}")
    assert len(seen[0]) == 8
    torch.testing.assert_close(seen[1:], [seen[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("name", OVERLAYS)
def test_every_overlay_trains_and_reloads(tmp_path, name):
    options = ["--config", f"configs/policies/{name}.yaml", "--trainer.limit_train_batches=1"]
    options += ["--model.policy.epoch=1"] * name.startswith("switch")
    family = RESNET if list(OVERLAYS).index(name) % 2 and "only" not in name else VIT
    result = fit(tmp_path, *family, *options)
    net = orthores.load(tmp_path / "checkpoints/last.ckpt")
    assert type(orthores.find_sites(net)[0].policy) is type(OVERLAYS[name])
    assert orthores.site_rules(net) == result["sites"]


def test_learned_parameters_are_logged_and_spared_weight_decay(tmp_path):
    options = [*VIT, "--model.policy=Unified", "--optimizer=SGD", "--optimizer.weight_decay=50"]
    fit(tmp_path / "spared", *options)
    fit(tmp_path / "decayed", *options, "--model.decay_policy_parameters=true")
    spared, decayed = (tables_of(tmp_path / name) for name in ("spared", "decayed"))
    rho = spared["policy_rho/blocks.1.mlp"]
    assert rho[0] == (0, 1.0) and 0 < abs(rho[-1][1] - 1) < 0.01
    assert decayed["policy_rho/blocks.1.mlp"][-1][1] < 0.9


@pytest.mark.parametrize("restart", [False, True])
def test_a_switch_continues_or_restarts_the_optimizer_and_schedule(tmp_path, restart):
    fit(
        tmp_path,
        *VIT,
        *flags({"model.policy": {"class_path": "Switch", "epoch": 1, "restart": restart}}),
    )
    span = 4 if restart else 8
    expected = [1e-3 * (1 + math.cos(math.pi * (step % span) / span)) / 2 for step in range(8)]
    assert [rate for _, rate in tables_of(tmp_path)["train/lr"]] == pytest.approx(expected)
    assert checkpoint_of(tmp_path)["optimizer_states"][0]["state"][0]["step"] == span


def test_checkpoints_on_either_side_of_a_switch_keep_their_rule(tmp_path):
    keep_all = {
        "class_path": "lightning.pytorch.callbacks.ModelCheckpoint",
        "init_args": {"dirpath": str(tmp_path), "filename": "{epoch}", "save_top_k": -1},
    }
    options = flags({"trainer.callbacks": [keep_all], "model.policy": "Switch"})
    result = fit(tmp_path / "run", *VIT, *options, "--model.policy.epoch=1")
    assert overlap(tmp_path / "epoch=0.ckpt") > 0.1
    assert overlap(tmp_path / "epoch=1.ckpt") < 1e-9
    # Callbacks of the user's own replace neither checkpointing nor the stream's logging.
    assert result["steps"] == 8 and "cos/blocks.0.mlp" in tables_of(tmp_path / "run")


def test_init_from_reports_what_it_did_not_load(tmp_path, capsys):
    source = tmp_path / "source"
    fit(source, *VIT, "--model.policy=StreamScale")
    write_tiny_dataset("folder", tmp_path / "images")
    options = ["--init_from", source / "checkpoints/last.ckpt", "--optimizer.lr=0"]
    data = {"name": "folder", "root": str(tmp_path / "images"), "image_size": 8, "batch_size": 4}
    data |= {"subset": None, "val_subset": None}
    result = fit(tmp_path / "new", *VIT, *options, *flags({"data": data}), "--model.policy=ReZero")

    skipped = result["init_from"]["not_loaded"]
    assert set(skipped.values()) == {"the classes differ", "the policy differs"}
    assert "not loaded: head.weight (the classes differ)" in capsys.readouterr().out
    old, new = weights_of(source), weights_of(tmp_path / "new")
    differing = {name.removeprefix("net.") for name in new if not torch.equal(old[name], new[name])}
    assert differing == skipped.keys() and len(skipped) == 6
    assert "do not fit" in refusal(capsys, "fit", *RESNET, *options, "--run_dir", tmp_path / "no")


SETS = "cifar10", "cifar100", "folder", "imagenet", "tiny_imagenet"
RECIPES = [f"{family}_{name}" for family in ("resnetv2", "vit") for name in SETS]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "path", sorted((shipped_configs() / "recipes").glob("*.yaml")), ids=lambda path: path.stem
)
def test_every_recipe_is_a_valid_config(path):
    assert config_of(f"--config={path}").sets("data.name")


@pytest.mark.filterwarnings("ignore:.*(not the full data set|the run ends)")
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_papers_recipes_train(tmp_path, recipe):
    family, _, name = recipe.partition("_")
    write_tiny_dataset(name, tmp_path / "data")
    narrow = {"model.width": 12} if family == "vit" else {"model.width": 16, "model.depth": [1, 1]}
    options = {"data.root": tmp_path / "data", "data.batch_size": 3, "trainer.max_steps": 2}
    options = {"config": f"configs/recipes/{recipe}.yaml", "data.num_workers": 0} | options
    result = fit(tmp_path / "run", *flags(options | narrow))
    assert (result["steps"], result["label"]["data"], result["label"]["policy"]) == (
        2,
        name,
        "Orthogonal",
    )
    assert math.isfinite(result["val_loss"])


def test_a_fused_optimizer_clips_under_mixed_precision(tmp_path):
    options = {"trainer.precision": "bf16-mixed", "trainer.gradient_clip_val": 1e-3}
    options |= {"optimizer": "SGD", "optimizer.lr": 1, "optimizer.fused": True}
    options |= {"schedule": "MultiStep"}
    fit(tmp_path, *VIT, *flags(options))
    # Logged before clipping; unclipped steps at this rate would throw the loss far off.
    assert min(norm for _, norm in tables_of(tmp_path)["train/grad_norm"]) > 0.1
    assert max(loss for _, loss in tables_of(tmp_path)["train/loss"]) < 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("precision", ["auto", "16-mixed"])
@pytest.mark.parametrize("model", [VIT, RESNET], ids=["vit", "resnet"])
def test_compiled_mixed_precision_on_a_gpu(tmp_path, model, precision):
    options = {"accelerator": "cuda", "precision": precision, "gradient_clip_val": 1}
    fit(tmp_path, *model, *flags({"trainer": options}), "--model.compile=true")
    assert json.loads((tmp_path / "launches.json").read_text())[0]["compiled"]
    assert overlap(tmp_path / "checkpoints/last.ckpt") < 1e-9


def test_a_compiled_run_keeps_its_keys_numbers_and_probe(tmp_path):
    options = [*VIT, "--model.depth=1", "--model.policy=Stochastic", "--optimizer=SGD"]
    fit(tmp_path / "eager", *options)
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        fit(tmp_path / "compiled", *options, "--model.compile=true")
    assert json.loads((tmp_path / "compiled/launches.json").read_text())[0]["compiled"]
    torch.testing.assert_close(weights_of(tmp_path / "compiled"), weights_of(tmp_path / "eager"))
    for tag in "train/grad_norm", "x_norm/blocks.0.mlp":
        curves = [tables_of(tmp_path / name)[tag] for name in ("compiled", "eager")]
        np.testing.assert_allclose(*curves, rtol=1e-4)


def test_without_a_compiler_it_warns_once_and_trains(tmp_path):
    log, variables = tmp_path / "log", {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command = ["fit", *VIT, "--model.compile=true", "--run_dir", tmp_path / "run"]
    assert status_of(start(*command, log=log, PATH=str(tmp_path), **variables)) == 0
    assert log.read_text().count("training without torch.compile") == 1
    assert not json.loads((tmp_path / "run/launches.json").read_text())[0]["compiled"]


def test_the_authors_overlay_changes_the_optimizer_alone(capsys):
    configs = []
    for extra in [], ["--config=configs/authors/vit.yaml"]:
        with pytest.raises(SystemExit):
            main(["fit", "--config=configs/recipes/vit_cifar10.yaml", *extra, "--print_config"])
        configs.append(yaml.safe_load(capsys.readouterr().out))
    paper, authors = (config.pop("optimizer") for config in configs)
    assert configs[0] == configs[1]
    assert (paper["class_path"], authors["class_path"]) == ("torch.optim.AdamW", "torch.optim.Adam")
    assert authors["init_args"] == paper["init_args"] | {"decoupled_weight_decay": False}
