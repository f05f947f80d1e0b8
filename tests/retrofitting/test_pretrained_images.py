"""A pretrained image model is read as timm or transformers reads it."""

import argparse

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.layers import resample_abs_pos_embed

import orthores
from orthores.cli import main
from orthores.data import create_datamodule, load_for_prediction
from orthores.models.stock import published_memory
from orthores.policies import Linear
from tests.commands import VIT, fit, last, refusal, weights_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
CROPPING = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, generator = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split, count in ("train", 8), ("val", 4):
        for index in range(count):
            (folder := root / split / ("cat", "dog")[index % 2]).mkdir(parents=True, exist_ok=True)
            shape = *generator.integers(40, 90, 2), 3
            Image.fromarray(generator.integers(256, size=shape, dtype="uint8")).save(
                folder / f"{index}.png"
            )
    return root


def opened(photos, split="val"):
    return [Image.open(path) for path in sorted(photos.glob(f"{split}/*/*"))]


def on(photos):
    return "--data.name=folder", f"--data.root={photos}", "--data.num_workers=0"


@pytest.mark.parametrize(
    "name",
    [
        "resnet18.a1_in1k",
        "resnet18.tv_in1k",
        "convnext_base.fb_in22k_ft_in1k_384",
        "deepseek_vit_412m.deepseek_v4_1_flash",
    ],
)
def test_images_are_cropped_as_timm_crops_them(photos, name):
    config = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
    transform = timm.data.create_transform(**config | {"input_size": 48})
    # At this size, the images are also decoded into a cache of uncropped squares.
    data = create_datamodule("folder", root=photos, image_size=48, batch_size=8, num_workers=0)
    data.setup("fit")
    data.recall(published_memory(f"timm/{name}"))
    expected = torch.stack([transform(image) for image in opened(photos)])
    torch.testing.assert_close(data.fixed_batch(4)[0], expected)
    files = sorted(photos.glob("val/*/*"))
    torch.testing.assert_close(load_for_prediction(files, data.preprocessing), expected)
    trained, _ = data.on_after_batch_transfer(next(iter(data.train_dataloader())))
    expected = torch.stack([transform(image) for image in opened(photos, "train")])
    assert (trained[:, None] - expected).abs().amax((2, 3, 4)).amin(1).max() < 1e-5


def from_file(tmp_path, content):
    torch.save(content, tmp_path / "weights.pth")
    file = str(tmp_path / "weights.pth")
    return orthores.create_model(
        "timm/test_resnet", num_classes=2, policy=Linear(), pretrained=file
    )


@pytest.mark.parametrize("key", ["state_dict_ema", "model_ema"])
def test_a_training_checkpoint_gives_its_averaged_weights(tmp_path, key):
    raw, averaged = (timm.create_model("test_resnet").state_dict() for _ in range(2))
    averaged["bn1.running_var"] += 1
    wrapped = {f"module._orig_mod.{name}": value for name, value in averaged.items()}
    net = from_file(tmp_path, {"state_dict": raw, key: wrapped, "args": argparse.Namespace()})
    for name in "conv1.0.weight", "bn1.running_var":
        assert net.state_dict()[name].equal(averaged[name])


def test_a_file_without_batch_norm_statistics_is_refused(tmp_path):
    weights = timm.create_model("test_resnet").state_dict()
    from_file(tmp_path, {k: v for k, v in weights.items() if "num_batches" not in k})
    with pytest.raises(orthores.InputError, match=r"missing, such as .*running_"):
        from_file(tmp_path, {k: v for k, v in weights.items() if "running_" not in k})


def saved(folder, model, processor):
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return f"hf/{folder}"


def vit(folder):
    config = transformers.ViTConfig(image_size=32, id2label={0: "dog", 1: "cat"}, **SIZES)
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    return saved(folder, model, processor), model, processor


def test_a_transformers_classifier_gives_its_own_logits_from_the_files(photos, tmp_path):
    arch, model, processor = vit(tmp_path / "vit")
    assert main(["features", f"--ckpt_path={arch}", *on(photos), f"--out={tmp_path}/a.npz"]) == 0
    found = np.load(tmp_path / "a.npz")
    expected = model(**processor(opened(photos), return_tensors="pt")).logits.detach()
    np.testing.assert_allclose(found["logits"], expected, atol=1e-6)
    assert found["labels"].tolist() == [1, 1, 0, 0]  # as the model numbers them


def test_a_backbone_is_fine_tuned_under_fade_and_inspected_with_a_probe(photos, tmp_path):
    model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=48, **SIZES)).eval()
    processor = transformers.BitImageProcessor(**CROPPING)
    arch = saved(tmp_path / "dino", model, processor)
    options = dict(flag[2:].split("=") for flag in on(photos)) | {"data.num_workers": 0}
    table = orthores.inspect(arch, options=options)
    assert "without_parallel" in set(table["statistic"])

    chosen = f"--model.arch={arch}", "--model.pretrained=true", "--model.policy=Fade"
    short = "--data.batch_size=4", "--trainer.max_epochs=2", "--stream.num_images=2"
    fit(tmp_path / "run", *chosen, *on(photos), *short, "--optimizer.lr=1e-12")
    (tmp_path / "dino").rename(tmp_path / "gone")
    assert main(["validate", f"--ckpt_path={last(tmp_path / 'run')}"]) == 0
    net = orthores.load(last(tmp_path / "run"), policy=Linear())
    pixels = load_for_prediction(sorted(photos.glob("val/*/*")), net.preprocessing)
    expected = model(**processor(opened(photos), return_tensors="pt")).last_hidden_state
    torch.testing.assert_close(net.model.dinov2(pixels).last_hidden_state, expected)


def test_transformers_positions_are_resampled_as_timm_does(tmp_path):
    arch, model, _ = vit(tmp_path)
    net = orthores.create_model(
        arch, num_classes=5, image_size=48, pretrained=True, policy=Linear()
    )
    expected = resample_abs_pos_embed(model.vit.embeddings.position_embeddings, [6, 6])
    torch.testing.assert_close(net.model.vit.embeddings.position_embeddings, expected)


def test_a_run_at_another_image_size_keeps_its_positions(tmp_path):
    short = *VIT, "--trainer.max_epochs=1"
    fit(tmp_path / "small", *short)
    start = f"--init_from={last(tmp_path / 'small')}", "--optimizer.lr=1e-12"
    result = fit(tmp_path / "large", *short, *start, "--data.image_size=16")
    before, after = (weights_of(tmp_path / name)["net.pos_embed"] for name in ("small", "large"))
    torch.testing.assert_close(after, resample_abs_pos_embed(before, [4, 4], num_prefix_tokens=0))
    assert not result["init_from"]["not_loaded"]


def test_a_model_of_another_kind_gets_a_short_message(tmp_path, capsys):
    transformers.GPT2Config().save_pretrained(tmp_path / "text")
    said = refusal(capsys, "describe", f"--model.arch=hf/{tmp_path}/text")
    assert said.endswith("is a gpt2 model, not an image classifier or backbone")
    transformers.ViTConfig().save_pretrained(tmp_path / "image")
    with pytest.raises(orthores.InputError, match=r"is a vit model, not a causal .{,70}$"):
        orthores.create_model(f"hf/{tmp_path}/image")


def test_a_processor_that_cannot_be_followed_is_refused(tmp_path):
    arch, *_ = vit(tmp_path)
    transformers.MobileViTImageProcessor(**CROPPING).save_pretrained(tmp_path)  # it swaps channels
    with pytest.raises(orthores.InputError, match="does more than resize"):
        orthores.create_model(arch, num_classes=2, image_size=32, pretrained=True)
