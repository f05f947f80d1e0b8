import importlib.util
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

import orthores
from orthores.cli import main
from orthores.errors import InputError
from orthores.exchange import saving
from orthores.policies import Linear, Orthogonal, ReZero, StreamScale, Switch, Unified
from tests.retrofitting.families import VIT, build, logits

SAMPLE = Path(__file__).parents[1] / "samples" / "export_v1"
IMAGES = torch.linspace(-2, 2, 3 * 3 * 8 * 8).sin().view(3, 3, 8, 8)
pytestmark = pytest.mark.filterwarnings("error:.*cannot be rebuilt")


def small_vit(policy=Orthogonal()):
    options = {"image_size": 8, "patch_size": 4, "width": 6, "depth": 1, "heads": 2}
    return orthores.create_model("vit_nano", num_classes=2, policy=policy, **options).eval()


def perturb_rules(model):
    with torch.no_grad():
        for site in orthores.find_sites(model):
            for parameter in site.parameters():
                parameter.add_(torch.rand(()))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit(folder, change):
    description = json.loads((folder / "orthores.json").read_text())
    description.pop("checksum", None)
    change(description)
    (folder / "orthores.json").write_text(json.dumps(description))


@pytest.fixture
def export(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "export"))


def test_the_first_format_still_opens():
    net = orthores.load(SAMPLE)
    assert net.class_names == ["cat", "café"]
    assert net.preprocessing["image_size"] == 8
    expected = json.loads((SAMPLE / "expected_logits.json").read_text())
    np.testing.assert_allclose(net(IMAGES).detach(), expected, atol=1e-5)


@pytest.mark.parametrize("arch", ["vit_nano", "resnetv2_18", "timm/test_resnet"])
def test_our_models_reload_with_equal_logits(arch, tmp_path):
    options = {"width": 6} if "/" not in arch else {}
    policy = Switch(epoch=2, after=Unified())
    net = orthores.create_model(arch, num_classes=2, image_size=8, policy=policy, **options)
    orthores.advance(net, step=9, epoch=2, seed=5)
    net(IMAGES)  # moves BatchNorm's statistics
    perturb_rules(net)
    net.class_names, net.preprocessing = ("a", "é"), {"image_size": 8}
    random_state = torch.get_rng_state()

    orthores.save(torch.compile(net, backend="eager"), tmp_path)
    loaded = orthores.load(str(tmp_path))

    assert net.training
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(module.training for module in loaded.modules())
    assert torch.equal(loaded(IMAGES), net.eval()(IMAGES))
    assert (loaded.class_names, loaded.preprocessing) == (["a", "é"], {"image_size": 8})
    assert orthores.find_sites(loaded)[0].progress == orthores.find_sites(net)[0].progress


@pytest.mark.parametrize(
    ("family", "dtype"),
    [(family, torch.float32) for family in ("vit", "eva", "hf_vit", "gpt2", "llama")]
    + [("llama", torch.bfloat16)],
)
def test_retrofitted_models_reload_without_help(family, dtype, tmp_path):
    model, inputs = build(family)
    orthores.retrofit(model.to(dtype), StreamScale(Orthogonal()), inputs)
    perturb_rules(model)
    orthores.save(model, tmp_path)
    loaded = orthores.load(tmp_path)

    assert type(loaded) is type(model)
    assert torch.equal(logits(loaded, inputs), logits(model, inputs))
    if family in ("gpt2", "llama"):
        assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
        assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
        assert loaded.generation_config.eos_token_id == 0


def test_a_model_that_only_looks_rebuilt_needs_a_fresh_one(tmp_path):
    def fresh(**options):  # the same tensors as the default, and nearly the same output
        return timm.create_model("deit3_small_patch16_224", act_layer="relu", **VIT | options)

    images = torch.randn(2, 3, 16, 16)
    model = orthores.retrofit(fresh().eval(), Unified(), images)
    perturb_rules(model)
    with pytest.warns(UserWarning, match="cannot be rebuilt .* another output"):
        orthores.save(model, tmp_path)
    with pytest.raises(orthores.InputError, match="model=that_model"):
        orthores.load(tmp_path)
    assert torch.equal(orthores.load(tmp_path, model=fresh())(images), model(images))

    deeper = fresh(depth=3)
    with pytest.raises(orthores.InputError, match=r"do not fit .* missing \(blocks.2"):
        orthores.load(tmp_path, model=deeper)
    assert not hasattr(deeper.blocks[0], "attn_residual")


def test_untied_weights_do_not_load_into_a_tied_model(tmp_path):
    model, tokens = build("gpt2")
    model.lm_head.weight = torch.nn.Parameter(torch.randn(50, 16))
    with pytest.warns(UserWarning, match="tied in the model only"):
        orthores.save(orthores.retrofit(model, Linear(), tokens), tmp_path)
    with pytest.raises(orthores.InputError, match="tied in the model only"):
        orthores.load(tmp_path, model=build("gpt2")[0])


def test_another_policy_takes_the_backbone_alone(tmp_path):
    net = small_vit(ReZero())
    perturb_rules(net)
    orthores.save(net, tmp_path)
    assert torch.equal(orthores.load(tmp_path, policy=ReZero())(IMAGES), net(IMAGES))
    with pytest.warns(UserWarning, match="left out"):
        loaded = orthores.load(tmp_path, policy=StreamScale())
    orthores.apply_policy(net, Linear())
    torch.testing.assert_close(loaded(IMAGES), net(IMAGES))


def test_onnxruntime_agrees_with_torch_at_any_batch_size(tmp_path):
    net = small_vit(Switch(epoch=1))
    orthores.advance(net, step=5, epoch=1)
    orthores.save(net, tmp_path, onnx=True)
    runtime = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for images in IMAGES[:1], torch.randn(5, 3, 8, 8):
        (output,) = runtime.run(["output"], {"input": images.numpy()})
        np.testing.assert_allclose(output, net(images).detach(), atol=1e-5)

    orthores.save(small_vit(), tmp_path, overwrite=True)
    assert set(contents(tmp_path)) == {"orthores.json", "model.safetensors"}


def test_a_missing_onnx_extra_is_reported_before_anything_is_written(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: n != "onnxscript" and find(n))
    with pytest.raises(orthores.InputError, match=r"needs onnxscript: .*orthores\[onnx\]"):
        orthores.save(small_vit(), tmp_path / "out", onnx=True)
    assert not (tmp_path / "out").exists()


def test_nothing_is_replaced_unasked(export):
    (export / "model.onnx").write_text("not ours")
    before = contents(export)
    with pytest.raises(orthores.InputError, match="already holds"):
        orthores.save(small_vit(), export)
    with pytest.raises(orthores.InputError, match="is a file"):
        orthores.save(small_vit(), export / "model.onnx", overwrite=True)
    assert contents(export) == before

    orthores.save(small_vit(), export, overwrite=True)
    changed = {name for name, content in contents(export).items() if content != before[name]}
    assert changed == {"orthores.json", "model.safetensors"}
    assert contents(export).keys() == before.keys()


def test_a_failed_save_keeps_the_old_export(export, monkeypatch):
    def disk_full(*args):
        raise OSError(28, "No space left on device")

    before = contents(export)
    monkeypatch.setattr(saving, "write_onnx", disk_full)
    with pytest.raises(orthores.InputError, match="No space left"):
        orthores.save(small_vit(), export, onnx=True, overwrite=True)
    assert contents(export) == before


def test_a_save_cut_short_does_not_pass_for_whole(export, monkeypatch):
    replace = os.replace

    def interrupted(source, target):
        if target == export / "orthores.json":
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        orthores.save(small_vit(), export, overwrite=True)
    with pytest.raises(orthores.InputError, match="from another export"):
        orthores.load(export)


def test_sites_under_different_policies_are_refused(tmp_path):
    net = orthores.create_model("vit_nano", num_classes=2, image_size=8, depth=2)
    orthores.apply_policy(net.blocks[0], Linear())
    with pytest.raises(orthores.InputError, match="sites differ in policy"):
        orthores.save(net, tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("format_version", 99, "newer than this orthores"),
        ("policy", None, "policy is missing"),
        ("policy", "Ortho", "unknown policy"),
        ("policy", "Linear", "do not fit .* unexpected"),
        ("progress", {"step": "1"}, "progress: expected whole numbers"),
        ("sites", [], "saved with the sites"),
        ("architecture", {"arch": "vit_nano"}, "architecture: cannot be built"),
        ("architecture", {"arch": "timm/hf-hub:a/b", "num_classes": 2}, "no built-in model"),
        ("architecture", {"library": "timm", "name": "local-dir:.", "options": {}}, "no built-in"),
        (
            "architecture",
            {"library": "timm", "name": "test_vit", "options": {"checkpoint_path": "x"}},
            "cannot set timm's option",
        ),
        ("architecture", {"library": "transformers", "class": "AutoModel"}, "not a model that"),
    ],
)
def test_a_bad_description_is_named(export, key, value, message):
    edit(export, lambda description: description.update({key: value}))
    with pytest.raises(orthores.InputError, match=message) as caught:
        orthores.load(export)
    assert str(caught.value).startswith(str(export))


def test_damaged_and_missing_files_are_named(export):
    description = export / "orthores.json"
    description.write_text(description.read_text(), encoding="utf-16")
    assert orthores.load(description).class_names == ["cat", "café"]
    (export / "model.safetensors").unlink()
    with pytest.raises(orthores.InputError, match=r"model.safetensors: no such file"):
        orthores.load(export)
    description.write_text('{"policy": "Linear", "policy": "Orthogonal"}')
    with pytest.raises(orthores.InputError, match="'policy' appears twice"):
        orthores.load(export)
    description.unlink()
    with pytest.raises(orthores.InputError, match="not a whole export"):
        orthores.load(export)


def test_a_dynamic_image_size_is_kept(tmp_path):
    model = timm.create_model("vit_tiny_patch16_224", dynamic_img_size=True, **VIT).eval()
    orthores.save(orthores.retrofit(model, Orthogonal(), torch.randn(1, 3, 16, 16)), tmp_path)
    larger = torch.randn(1, 3, 32, 32)
    assert torch.equal(orthores.load(tmp_path)(larger), model(larger))


def test_class_names_must_match_the_head(tmp_path):
    net = small_vit()
    net.class_names = ["a", "b", "c"]
    with pytest.raises(InputError, match="has 3 names, but the model 2 classes"):
        orthores.save(net, tmp_path)


def test_predict_reads_a_transformers_export_that_says_its_preprocessing(tmp_path, capsys):
    model, images = build("hf_vit")
    orthores.retrofit(model, Orthogonal(), images)
    Image.new("RGB", (16, 16), "white").save(tmp_path / "white.png")
    command = ["predict", f"--ckpt_path={tmp_path}", str(tmp_path / "white.png"), "--top_k=1"]
    model.preprocessing = {"mean": [0.5] * 3, "std": [0.5] * 3}
    orthores.save(model, tmp_path)
    assert main(command) == 2
    assert "preprocessing.image_size: missing" in capsys.readouterr().err

    model.preprocessing["image_size"] = 16
    orthores.save(model, tmp_path, overwrite=True)
    assert main(command) == 0
    expected = logits(model, torch.ones(1, 3, 16, 16)).softmax(-1).max().item()
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(expected, abs=1e-4)
