"""Options, splits, checkpoints' classes, prediction and the data check."""

import dataclasses
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms

from orthores.config.components import options_of
from orthores.data import (
    Augmentation,
    ImageArray,
    ImageDataModule,
    Split,
    check_data,
    create_datamodule,
    find_images,
    load_for_prediction,
)
from orthores.data.images.catalog import ImageOptions
from orthores.errors import InputError
from tests.data.layouts import put, write_tiny_dataset
from tests.data.reading import EVERYTHING, finished, identities, joined, opened


def contents(data):
    data.plan_batches(1)
    tested = data.test_dataloader() if data.split_sizes["test"] else []
    loaders = (data.train_dataloader(), data.val_dataloader(), tested)
    return [set(identities(loader)) for loader in loaders]


def test_every_option_of_an_image_set_is_documented():
    options = options_of(type(create_datamodule("cifar10")))
    assert {key: option.default for key, option in options.items()} == vars(ImageOptions())
    assert all(option.help for option in options.values())
    assert all(
        f"{field.name}: " in Augmentation.__doc__ for field in dataclasses.fields(Augmentation)
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("batch_size", value) for value in (0, 2.5, True, None, 10**9)],
        *[("holdout", value) for value in (1, -0.1, float("nan"))],
        *[(key, 0) for key in ("max_device_batch", "image_size", "subset", "val_fraction")],
        *[("name", value) for value in ("cifar", "no.such.Module", "pathlib.Path", "")],
        ("num_workers", -1),
        ("root", ""),
        ("download", "no"),
    ],
)
def test_a_bad_option_is_named(key, value):
    with pytest.raises(InputError, match=rf"^data\.{key}: "):
        create_datamodule(**{key: value})


@pytest.mark.parametrize(
    "setting",
    [
        {"crop": "random"},
        {"crop_padding": 8, "crop": "pad"},
        {"crop_scale": (0.9, 0.1)},
        {"crop_ratio": (1,)},
        {"randaugment_magnitude": 31},
        {"color_jitter": (0, 0, 0, 0.6)},
        {"erase_probability": 25},
        {"mixup": float("nan")},
    ],
)
def test_a_bad_augmentation_is_named(setting):
    with pytest.raises(InputError, match=rf"^data\.augment\.{next(iter(setting))}: "):
        opened("digits", augment=Augmentation(**setting))


def test_digits_are_scikit_learns_with_a_fixed_stratified_split():
    from sklearn.datasets import load_digits

    data = opened("digits", batch_size=1438)
    train, val, test = contents(data)
    digits = load_digits()
    pixels = np.rint(digits.data * 255 / 16).astype(np.uint8)
    assert train | val == {(y, x.tobytes() * 3) for x, y in zip(pixels, digits.target, strict=True)}
    assert not train & val
    assert not test and val == contents(opened("digits", seed=1, split_seed=1))[1]
    counts = Counter(label for label, _ in val)
    assert all(abs(counts[y] - n / 5) <= 1 for y, n in Counter(digits.target).items())
    assert data.is_complete
    images, _ = joined(finished(data, data.train_dataloader()))
    assert (images.mean(), images.std()) == pytest.approx((0, 1), abs=0.01)


def test_a_holdout_keeps_the_official_split_for_test():
    whole, official, _ = contents(opened("digits", batch_size=1438))
    data = opened("digits", holdout=0.25, batch_size=1078)
    train, val, test = contents(data)
    assert (train | val, train & val, test) == (whole, set(), official)
    assert set(Counter(label for label, _ in val).values()) <= {35, 36, 37}
    assert not data.is_complete
    assert val == contents(opened("digits", holdout=0.25, seed=1))[1]
    assert val != contents(opened("digits", holdout=0.25, split_seed=1))[1]


def test_subsets_are_stratified_and_nested():
    small, val, _ = contents(opened("digits", subset=20, batch_size=20))
    large, few, _ = contents(opened("digits", subset=50, val_subset=10, batch_size=50, seed=1))
    assert small < large
    assert set(Counter(label for label, _ in large).values()) == {5}
    assert (len(val), sorted(label for label, _ in few)) == (359, list(range(10)))


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    first = write_tiny_dataset("cifar10", tmp_path / "a")
    second = shutil.copytree(first, tmp_path / "b")
    original = opened("cifar10", first).fingerprint
    assert opened("cifar10", second, seed=3, batch_size=4).fingerprint == original
    assert opened("cifar10", second, subset=8).fingerprint != original
    Image.new("RGB", (32, 32)).save(second / "train/cat/003.png")
    assert opened("cifar10", second).fingerprint != original


def test_a_checkpoints_classes_set_the_labels_without_training_images(tmp_path):
    shutil.rmtree(write_tiny_dataset("folder", tmp_path) / "train")
    data = opened("folder", tmp_path, stage="validate", classes=["elk", "dog", "cat", "bee", "ant"])
    assert [label for label, _ in identities(data.val_dataloader())][::4] == [4, 3, 2, 1]
    assert data.num_classes == 5
    with pytest.raises(InputError, match="unknown to the checkpoint: 'ant', 'bee'"):
        opened("folder", tmp_path, stage="test", classes=["cat", "dog"])


def test_evaluation_finds_the_same_seeded_split_as_training(tmp_path):
    root = write_tiny_dataset("folder", tmp_path) / "train"
    trained = opened("folder", root, val_fraction=0.25)
    again = opened("folder", root, val_fraction=0.25, stage="validate", classes=trained.classes)
    assert identities(again.val_dataloader()) == identities(trained.val_dataloader())


def test_the_probe_batch_is_fixed_and_spread_over_the_classes(tmp_path):
    data = opened("cifar10", write_tiny_dataset("cifar10", tmp_path), augment=EVERYTHING, seed=5)
    plain = opened("cifar10", tmp_path, batch_size=3)
    images, _ = joined(finished(plain, plain.val_dataloader()))
    assert torch.equal(data.fixed_batch(4)[0], images[::4])
    assert torch.equal(data.fixed_batch(100)[0], images)


@pytest.mark.parametrize(
    ("name", "size"), [("cifar10", None), ("cifar10", 50), ("imagenet", 21), ("folder", 16)]
)
def test_prediction_feeds_what_validation_feeds(name, size, tmp_path):
    data = opened(name, write_tiny_dataset(name, tmp_path), image_size=size)
    data.use_normalization([0.5, 0.4, 0.3], [0.1, 0.2, 0.3])
    stored = json.loads(json.dumps(data.preprocessing))
    paths = find_images([tmp_path / "val"])
    images, _ = joined(finished(data, data.val_dataloader()))
    assert torch.equal(load_for_prediction(paths, stored), images)
    reference = transforms.Compose(
        [
            transforms.Resize(data.image_size, transforms.InterpolationMode.BICUBIC),
            transforms.CenterCrop(data.image_size),
            transforms.ToTensor(),
        ]
    )
    # Sets held in memory are resized in floating point and rounded once; PIL's mode F does that.
    mode, unit, tolerance = ("F", 255, 0.501 / 255) if name == "cifar10" else ("L", 1, 1e-6)
    bands = [band.convert(mode) for path in paths for band in Image.open(path).split()]
    expected = torch.cat([reference(band) / unit for band in bands]).view(images.shape).clamp(0, 1)
    mean, std = torch.tensor([[0.5, 0.4, 0.3], [0.1, 0.2, 0.3]])[..., None, None]
    torch.testing.assert_close(images * std + mean, expected, atol=tolerance, rtol=0)


def test_find_images(tmp_path):
    image, litter = put(tmp_path / "a/b/x.JPG", b"x"), put(tmp_path / "c/Thumbs.db", b"x")
    assert find_images([tmp_path, str(image), litter]) == [image]
    with pytest.raises(InputError, match="c: this folder holds no images"):
        find_images([tmp_path / "c"])
    with pytest.raises(InputError, match="gone: no such file"):
        find_images([tmp_path / "gone"])


class Shades(ImageDataModule):
    native_size, in_memory = 4, True

    def find_splits(self):
        pixels = np.arange(20, dtype=np.uint8).repeat(48).reshape(20, 3, 4, 4)
        split = Split.of(ImageArray(pixels), np.arange(20) % 2, ["z", "a"], origin="shades")
        return {"train": lambda: split}


def test_a_users_own_class_by_import_path():
    data = opened("tests.data.test_datamodule.Shades")
    assert (data.classes, data.split_sizes) == (["z", "a"], {"train": 18, "val": 2, "test": 0})


@pytest.mark.parametrize("name", ["cifar10", "imagenet"])
def test_check_data_counts_draws_and_names_every_unreadable_file(name, tmp_path):
    root = write_tiny_dataset(name, tmp_path / "set")

    def check():
        data = create_datamodule(name, root=str(root), augment=EVERYTHING, image_size=16)
        return check_data(data, tmp_path / "out")

    report = check()
    assert report.ok
    assert ["all", "4", "classes", "16", "16"] in map(str.split, report.text.splitlines())
    picture = tmp_path / "out/augmented_batch.png"
    assert str(picture) in report.text
    assert np.asarray(Image.open(picture)).std() > 30
    broken = [put(path, b"") for path in root.rglob("00[12].png")]
    picture.unlink()
    assert not check().ok
    assert picture.exists()
    (root / "val/elk").mkdir()
    shutil.copy(next(root.rglob("000.png")), root / "val/elk")
    text = check().text
    assert len(broken) == 4
    assert all(f"{path}: the file is empty" in text for path in broken)
    assert "unknown to the training split: 'elk'" in text


def test_sets_read_batch_by_batch_differ_by_their_pixels(tmp_path):
    for name in "clean", "noisy":
        write_tiny_dataset("imagenet", tmp_path / name)
    clean = opened("imagenet", tmp_path / "clean").fingerprint
    assert opened("imagenet", tmp_path / "noisy").fingerprint == clean
    for path in (tmp_path / "noisy").glob("*/*/*.*"):
        ImageOps.invert(Image.open(path)).save(path)
    assert opened("imagenet", tmp_path / "noisy").fingerprint != clean
