"""Sharded runs through the command line, on real ranks over gloo."""

import pickle
import shutil

import numpy as np
import pytest
import timm
import torch
from functorch.compile import nop
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional

import orthores
from orthores.cli import main
from orthores.errors import InputError
from orthores.storage.checkpoint import read_checkpoint
from orthores.storage.files import file_checksum
from orthores.training import ImageClassifier, Task
from tests.commands import (
    RESNET,
    ROOT,
    SHORT,
    VIT,
    checkpoint_of,
    fit,
    flags,
    last,
    output,
    refusal,
    result_of,
    srun,
    tables_of,
)
from tests.language.samples import STOCK, TINY, printed, prose, write_byte_tokenizer, write_llama
from tests.runs.mishaps import FLAG

FSDP = "--trainer.strategy=fsdp"
SGD = ["--optimizer=SGD", "--optimizer.lr=0.1", "--optimizer.momentum=0.9"]
# 21 validation images in batches of 4 leave one rank a batch of filler.
IMAGES = [*VIT, *SGD, FLAG, "--config=configs/policies/mhc.yaml", "--data.max_device_batch=2"]
IMAGES += ["--trainer.gradient_clip_val=0.5"]


def weights(folder, name="last"):
    return read_checkpoint(folder / "checkpoints" / f"{name}.ckpt").content["state_dict"]


def assert_close(folder, reference, tolerance=1e-5):
    torch.testing.assert_close(weights(folder), weights(reference), rtol=0, atol=tolerance)


def sharded(folder, *args, **variables):
    return srun("fit", *args, FSDP, "--run_dir", folder, **variables)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    one, two = (tmp_path_factory.mktemp("sharded") / name for name in ("one", "two"))
    fit(one, *IMAGES, FSDP)
    assert sharded(two, *IMAGES, log=two.parent / "log") == [0, 0]
    return one, two


def test_it_is_the_run_of_one_process(runs):
    one, two = runs
    assert "2 ranks from srun, sharded" in (two.parent / "log").read_text()
    assert_close(two, one)
    expected, curves = tables_of(one), tables_of(two)
    assert curves.keys() == expected.keys()
    for tag in expected.keys() - {"train/images_per_second", "progress/seconds"}:
        np.testing.assert_allclose(curves[tag], expected[tag], rtol=1e-3, atol=1e-5, err_msg=tag)
    np.testing.assert_allclose(*(np.load(run / "features.npy") for run in runs), atol=1e-4)
    for key in "val_samples", "parameters", "clipped_steps", "flops":
        assert result_of(two)[key] == result_of(one)[key]


def test_a_rank_writes_half_of_the_state_and_old_shards_go(runs):
    named = {checkpoint_of(runs[1], n)["orthores"]["shards"]["folder"] for n in ("last", "best")}
    assert {path.name for path in last(runs[1]).parent.glob("shards-*")} == named
    stored = checkpoint_of(runs[1])
    momenta = [
        slots["momentum_buffer"] for slots in stored["optimizer_states"][0]["state"].values()
    ]
    assert stored["state_dict"]["net.head.weight"].is_meta and any(m.is_meta for m in momenta)
    sizes = [f.stat().st_size for f in last(runs[1]).parent.glob(f"{named.pop()}/optimizer/__*")]
    assert len(sizes) == 2 and max(sizes) < 0.6 * sum(sizes)


def test_it_survives_kills_exactly(runs, tmp_path):
    assert sharded(tmp_path, *IMAGES, MISHAP="step 2 SIGTERM 1") == [143, 143]
    assert sharded(tmp_path, *IMAGES, MISHAP="step 3 kill_in_save 0") == [-9, 1]
    assert sharded(tmp_path, *IMAGES) == [0, 0]
    assert_close(tmp_path, runs[1], tolerance=0)
    assert len(list(last(tmp_path).parent.glob("shards-*"))) <= 2


def test_it_goes_on_sharded_on_other_ranks_and_unsharded(runs, tmp_path, monkeypatch):
    monkeypatch.setenv("MISHAP", "step 1 SIGUSR1")
    assert main(["fit", *IMAGES, f"--run_dir={tmp_path}"]) == 138
    assert sharded(tmp_path, *IMAGES, MISHAP="step 2 SIGTERM 0") == [143] * 2
    assert sharded(tmp_path, *IMAGES, MISHAP="step 3 SIGTERM 0", tasks=4) == [143] * 4
    fit(tmp_path, *IMAGES)
    assert_close(tmp_path, runs[0])
    assert not list(last(tmp_path).parent.glob("shards-*"))


def test_its_checkpoint_is_loaded_scored_exported_and_started_from(runs, tmp_path, capsys):
    path, images = last(runs[1]), torch.randn(2, 3, 8, 8)
    expected = orthores.load(last(runs[0]))(images)
    output(capsys, "export", "--ckpt_path", path, "--out", tmp_path / "export")
    for stored in path, tmp_path / "export":
        torch.testing.assert_close(orthores.load(stored)(images), expected, rtol=0, atol=1e-4)
    shown = output(capsys, "validate", "--ckpt_path", path, FSDP)
    assert printed(shown, "val_loss") == pytest.approx(result_of(runs[1])["val_loss"], abs=1e-5)
    fit(tmp_path / "new", *IMAGES, f"--init_from={path}", "--optimizer.lr=0")
    assert_close(tmp_path / "new", runs[1], tolerance=0)
    with pytest.raises(InputError, match="sharded checkpoint"):
        ImageClassifier.load_from_checkpoint(path)


def test_damage_to_any_file_is_named(runs, tmp_path, capsys):
    shutil.copy(last(runs[1]), tmp_path)
    with pytest.raises(InputError, match=r"needs the folder shards-\w+ beside it"):
        orthores.load(tmp_path / "last.ckpt")
    run = shutil.copytree(runs[1], tmp_path / "run")
    files = sorted(
        last(run).parent.glob(checkpoint_of(run)["orthores"]["shards"]["folder"] + "/*/*")
    )
    assert len(files) == 6
    longer = ["fit", *IMAGES, "--trainer.max_epochs=3", "--extend=true", "--run_dir", run]
    for file in files:
        whole = bytearray(file.read_bytes())
        whole[len(whole) // 2] ^= 1
        file.write_bytes(whole)
        assert f"{file}: is missing, truncated or damaged" in refusal(capsys, *longer)
        whole[len(whole) // 2] ^= 1
        file.write_bytes(whole)


@pytest.mark.parametrize("part", ["weights", "optimizer"])
def test_an_extension_that_a_damaged_shard_stops_leaves_the_run_finished(runs, tmp_path, part):
    run = shutil.copytree(runs[1], tmp_path / "run")
    for shard in last(run).parent.glob(f"shards-*/{part}/__1_0.distcp"):
        shard.write_bytes(shard.read_bytes()[:-50])
    longer = [*IMAGES, "--trainer.max_epochs=3", "--extend=true"]
    assert 0 not in sharded(run, *longer, log=tmp_path / "log")
    said = (tmp_path / "log").read_text()
    assert "truncated or damaged" in said and "copy best.ckpt" not in said
    assert result_of(run) == result_of(runs[1])
    assert (run / "config.yaml").read_text() == (runs[1] / "config.yaml").read_text()


def test_its_checkpoint_has_the_witness_of_one_process(runs):
    one, two = (checkpoint_of(run)["orthores"]["witness"]["sums"] for run in runs)
    assert two == pytest.approx(one, abs=1e-4)


def test_the_index_runs_no_code(runs, tmp_path):
    run = shutil.copytree(runs[1], tmp_path / "run")
    stored = checkpoint_of(run)
    index = last(run).parent / stored["orthores"]["shards"]["folder"] / "weights/.metadata"
    index.write_bytes(pickle.dumps(print))
    stored["orthores"]["shards"]["files"]["weights/.metadata"] = file_checksum(index)
    torch.save(stored, last(run))
    with pytest.raises(InputError, match=r"builtins\.print, which is never loaded"):
        orthores.load(last(run))


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    options = [*IMAGES, "--model.width=64"]
    statuses = sharded(
        tmp_path / "run", *options, MISHAP="step 5 full_disk 1", log=tmp_path / "log"
    )
    assert statuses == [1, 1]
    assert (
        "cannot save the checkpoint, perhaps as the disk is full" in (tmp_path / "log").read_text()
    )
    assert read_checkpoint(last(tmp_path / "run")).step == 4


@pytest.mark.parametrize("kind", ["resnet", "llama"])
def test_other_networks_take_the_steps_of_ddp(tmp_path, kind):
    options = [*RESNET, *SGD]
    if kind == "llama":
        pytest.importorskip("transformers")
        write_llama(tmp_path, tie_word_embeddings=True, initializer_range=0.02)
        write_byte_tokenizer(tmp_path)
        (tmp_path / "text.txt").write_text(prose())
        options = [*STOCK, f"--model.arch=hf/{tmp_path}", f"--data.root={tmp_path}/text.txt"]
        options += ["--model.checkpointing=true", *SGD]
    assert srun("fit", *options, "--run_dir", tmp_path / "ddp") == [0, 0]
    assert sharded(tmp_path / "fsdp", *options) == [0, 0]
    assert_close(tmp_path / "fsdp", tmp_path / "ddp")
    losses = [result_of(tmp_path / name)["val_loss"] for name in ("ddp", "fsdp")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


class Float32Stream(orthores.policies.Policy):
    def build(self, site):
        return _Float32Stream()


class _Float32Stream(nn.Module):
    def forward(self, x, f):
        assert x.dtype == torch.float32
        return x + f


def test_under_bf16_the_stream_stays_float32(tmp_path):
    options = [*TINY, *SGD, "--trainer.precision=bf16-mixed", "--model.bias=true"]
    options += ["--data.val_tokens=64"]
    options += [f"--model.policy={__name__}.Float32Stream"]
    assert srun("fit", *options, "--run_dir", tmp_path / "ddp") == [0, 0]
    assert sharded(tmp_path / "fsdp", *options) == [0, 0]
    assert_close(tmp_path / "fsdp", tmp_path / "ddp", tolerance=1e-3)


class FailsInBackward(ImageClassifier):
    """Its compiler fails on the third backward graph, as Triton can. It runs in its own process."""

    def __init__(self, **options):
        super().__init__(**options)
        graphs = []

        def backward(graph, _):
            graphs.append(graph)
            if len(graphs) >= 3:
                raise RuntimeError("out of resource")
            return nop(graph, _)

        backend, compile = aot_autograd(fw_compiler=nop, bw_compiler=backward), torch.compile
        torch.compile = lambda function, **_: compile(function, backend=backend)


def test_a_failed_compile_stops_the_run(tmp_path):
    options = [*IMAGES, f"--task={__name__}.FailsInBackward", "--model.compile=true"]
    assert sharded(tmp_path / "run", *options, log=tmp_path / "log") == [2, 2]
    assert "add --model.compile false" in (tmp_path / "log").read_text()


def test_muon_gives_the_weights_of_one_process(tmp_path):
    options = [*VIT, *SGD, "--config=configs/optimizers/muon.yaml", "--groups.hidden.lr=0.003"]
    options += ["--groups.hidden.options.square_blocks=true"]
    fit(tmp_path / "one", *options)
    assert sharded(tmp_path / "two", *options) == [0, 0]
    assert_close(tmp_path / "two", tmp_path / "one", tolerance=1e-3)  # it iterates in bf16


class PlainLoss(Task):
    def evaluate(self, batch):
        return {"loss": functional.cross_entropy(self.net(batch[0]), batch[1], reduction="none")}

    def loss(self, batch):
        return self.evaluate(batch)["loss"].mean()


def test_a_rank_without_examples_evaluates_a_real_one_and_counts_none(tmp_path):
    options = [*VIT, *SGD, f"--task={__name__}.PlainLoss", "--data.val_subset=17"]
    one = fit(tmp_path / "one", *options)
    assert sharded(tmp_path / "two", *options) == [0, 0]
    two = result_of(tmp_path / "two")
    assert (two["val_samples"], two["val_loss"]) == (17, pytest.approx(one["val_loss"], abs=1e-5))


def test_the_flow_matching_example_finishes(tmp_path):
    options = ["--config=examples/flow_matching.yaml", "--model.depth=1", "--task.sampling_steps=2"]
    options += ["--trainer.max_steps=2", "--schedule.warmup_steps=1", "--data.val_subset=8"]
    options += ["--trainer.val_check_interval=2", "--data.batch_size=8", "--data.num_workers=0"]
    assert sharded(tmp_path / "run", *options) == [0, 0]
    assert (tmp_path / "run/samples.png").exists()


def test_a_layer_that_reads_its_own_weights_is_measured_under_bf16(tmp_path):
    """EVA-02 hands `qkv.weight` to a function, where no hook on that layer runs."""
    options = [*flags(SHORT), "--model.arch=" + __name__ + ".Eva", "--trainer.precision=bf16-mixed"]
    assert sharded(tmp_path / "run", *options, "--trainer.max_epochs=1") == [0, 0]


class Eva(timm.models.Eva):
    def __init__(self, num_classes: int):
        sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 1, "num_heads": 2}
        super().__init__(num_classes=num_classes, **sizes)


class ReadsAWeight(ImageClassifier):
    def loss(self, batch):
        logits = self(batch[0])
        return functional.cross_entropy(logits * self.net.head.bias, batch[1])


def test_a_weight_read_outside_its_layer_is_named(tmp_path):
    options = [*VIT, f"--task={__name__}.ReadsAWeight"]
    assert sharded(tmp_path / "run", *options, log=tmp_path / "log") == [2, 2]
    assert f"It was used at {__file__}:" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--optimizer=Adafactor", "with Adafactor, which may update shards"),
        ("--trainer.callbacks=lightning.pytorch.callbacks.WeightAveraging", "a whole copy"),
    ],
)
def test_what_would_differ_is_refused(tmp_path, capsys, flag, cause):
    command = ["fit", *VIT, flag, FSDP, "--trainer.devices=2", "--run_dir", tmp_path / "run"]
    assert cause in refusal(capsys, *command)
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")  # the sample has neither logs nor source
def test_the_stored_sample_opens_whole(tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/samples/sharded_v2", tmp_path / "run")
    shown = output(capsys, "validate", f"--ckpt_path={last(run)}")
    recorded = checkpoint_of(run)["orthores"]["validations"][-1]["loss"]
    assert printed(shown, "val_loss") == pytest.approx(recorded, abs=1e-5)
    longer = [f"--config={run}/config.yaml", "--trainer.max_steps=3", "--trainer.devices=1"]
    fit(run, *longer, "--extend=true", "--new_if_edited=false")
    fit(tmp_path / "unbroken", *longer)
    assert_close(run, tmp_path / "unbroken")
