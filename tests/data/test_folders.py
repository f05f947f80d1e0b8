"""Class folders and image files with ordinary mess, and with real faults."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFile

from orthores.data import Augmentation
from orthores.errors import InputError
from orthores.formats.images.decoding import decode_image
from tests.data.layouts import CLASSES, make_sample, png, put, write_class_folders
from tests.data.reading import identities, opened

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)


@pytest.fixture
def root(tmp_path):
    write_class_folders(tmp_path / "pets", make_sample("folder", 8))
    return tmp_path / "pets"


def saved(image, form, **options):
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


def labels(loader):
    return [label for label, _ in identities(loader)]


@pytest.mark.parametrize(
    ("image", "form", "colour"),
    [
        (Image.new("L", (4, 4), 90), "JPEG", (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "BMP", (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (10, 20, 30, 255)), "PNG", (10, 20, 30)),
        (Image.new("RGBA", (4, 4), (10, 20, 30, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (4, 4), (70, 255)), "PNG", (70, 70, 70)),
        (Image.new("RGB", (4, 4), (0, 99, 200)).quantize(), "GIF", (0, 99, 200)),
        (Image.new("I;16", (4, 4), 100 * 257), "PNG", (100, 100, 100)),
        (Image.new("I;16B", (4, 4), 100 * 257), "TIFF", (100, 100, 100)),
        (Image.new("F", (4, 4), 0.2), "TIFF", (51, 51, 51)),
    ],
)
def test_colour_modes(image, form, colour):
    decoded = decode_image(saved(image, form), name="x.JPEG")
    assert decoded.mode == "RGB"
    np.testing.assert_allclose(decoded.getpixel((1, 1)), colour, atol=1)


def test_exif_rotation_is_applied_and_damaged_exif_is_harmless():
    image, exif = Image.fromarray(PIXELS[:8]), Image.Exif()
    exif[0x0112] = 6
    upright = decode_image(saved(image, "PNG", exif=exif), name="x")
    np.testing.assert_array_equal(upright, np.rot90(PIXELS[:8], -1))
    assert decode_image(saved(image, "JPEG", exif=b"Exif\0\0rubbish"), name="x").size == (32, 8)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (saved(Image.fromarray(PIXELS), "JPEG")[:-200], "truncated"),
        (png(PIXELS)[:-200], "truncated"),
        (b"P6 10000 10000 255 ", "limit of 80,000,000 pixels"),
        (b"P6 90000 90000 255 ", "limit of 80,000,000 pixels"),
    ],
    ids=range(6),
)
def test_a_bad_image_is_named_with_its_cause(root, content, cause, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # as some libraries leave it
    put(root / "val/cat/bad.jpg", content)
    with pytest.raises(InputError, match=rf"cat/bad\.jpg: .*{cause}"):
        opened("folder", root)


def test_litter_is_skipped_and_odd_images_are_kept(root, tmp_path):
    for litter in (
        *("train/.DS_Store", "train/Thumbs.db", "train/notes.txt", "val/cat/._000.png"),
        *("train/.ipynb_checkpoints/a.png", "train/cat/.ipynb_checkpoints/a.png"),
        *("__MACOSX/train/a.png", "train/__MACOSX/cat/a.png", "val/cat/LICENSE"),
    ):
        put(root / litter, b"litter")
    for odd in ("UPPER.JPEG", "é ü.Png", "no extension", "deeper/still/a.jpg"):
        put(root / "val/dog" / odd, png(PIXELS[:20]))
    (root / "val/dog/link.png").symlink_to(put(tmp_path / ".elsewhere.png", png(PIXELS)))
    (root / "val/dog/loop").symlink_to(root / "val/dog")
    (root / "train/bee").rename(tmp_path / ".bee")
    (root / "train/bee").symlink_to(tmp_path / ".bee")
    for given in (root, tmp_path):
        data = opened("folder", given, image_size=16)
        assert data.classes == CLASSES["folder"]
        assert data.split_sizes == {"train": 8, "val": 13, "test": 0}


def test_accents_match_however_they_are_spelt(root):
    (root / "train/ant").rename(root / "train/caf\u00e9 noir")
    (root / "val/ant").rename(root / "val/cafe\u0301 noir")
    data = opened("folder", root)
    assert data.classes == ["bee", "caf\u00e9 noir", "cat", "dog"]
    assert labels(data.val_dataloader()) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("name", ["val", "valid", "validation", "dev", "test"])
def test_a_class_absent_from_validation_shifts_no_label(root, name):
    shutil.rmtree(root / "val/bee")
    (root / "val").rename(root / name)
    assert labels(opened("folder", root).val_dataloader()) == [0, 0, 2, 2, 3, 3]


def test_a_test_split_is_used_only_if_it_has_labels(root):
    put(root / "test/a.png", png(PIXELS))
    data = opened("folder", root)
    assert data.split_sizes["test"] == 0 and "test, which has no labels" in data.notes[0]
    (root / "test/dog").mkdir()
    (root / "test/a.png").rename(root / "test/dog/a.png")
    assert labels(opened("folder", root).test_dataloader()) == [3]


def test_a_class_may_be_called_train(root):
    (root / "train/ant").rename(root / "train/train")
    data = opened("folder", root / "train", val_fraction=0.5)
    assert data.classes == ["bee", "cat", "dog", "train"]
    assert labels(data.val_dataloader()) == [0, 1, 2, 3]


def flatten_validation(root):
    shutil.rmtree(root / "val")
    put(root / "val/a.png", png(PIXELS))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: put(root / "val/elk/a.png", png(PIXELS)), "unknown to the training.*'elk'"),
        (flatten_validation, "val: the images have no labels"),
        (lambda root: put(root / "val/a.png", png(PIXELS)), r"a\.png: lies beside the class"),
        (lambda root: (root / "train/elk").mkdir(), "elk: this class has no training images"),
        (lambda root: (root / "valid").mkdir(), "valid: could be the val split"),
        (lambda root: (root / "val/elk").symlink_to("gone"), "elk: links to gone"),
        (lambda root: (root / "val/cat/a.png").symlink_to("gone"), r"a\.png: cannot read"),
        (lambda root: put(root / "val/cat/a.heic", b"heic"), r"a\.heic: not an image"),
        (lambda root: [path.unlink() for path in root.rglob("*.png")], "holds no images"),
        (lambda root: shutil.rmtree(root / "train"), "no training split"),
        (lambda root: shutil.rmtree(root), "data.root.*does not exist"),
    ],
)
def test_faults(root, damage, message):
    damage(root)
    with pytest.raises(InputError, match=message):
        opened("folder", root)


def test_two_data_sets_are_not_read_as_two_classes(root):
    shutil.copytree(root, root.with_name("plants"))
    with pytest.raises(InputError, match=r"pets/val: .*choose another"):
        opened("folder", root.parent)


def test_the_size_is_native_for_equal_squares_and_224_for_photos(root):
    assert opened("folder", root).image_size == 32
    put(root / "val/cat/wide.png", png(PIXELS[:20]))
    assert opened("folder", root).image_size == 224


def test_validation_is_the_same_cached_or_not(root):
    put(root / "val/cat/wide.png", png(PIXELS[:20]))
    cached = opened("folder", root, image_size=12)
    lazy = opened("folder", root, image_size=12, augment=Augmentation(crop="resized"))
    assert (cached.in_memory, lazy.in_memory) == (True, False)
    assert identities(cached.val_dataloader()) == identities(lazy.val_dataloader())


@pytest.mark.parametrize(
    "names", [("training_set", "test_set"), ("TrainData", "seg-val"), ("TrainImages", "TestImages")]
)
def test_splits_under_other_names(tmp_path, names):
    write_folders(tmp_path, " ".join(f"{name}/{kind}" for name in names for kind in "ab"))
    data = opened("folder", tmp_path)
    assert data.classes == ["a", "b"] and origins(data) == dict(
        zip(("train", "val"), names, strict=True)
    )


def write_folders(root, folders):
    draw = np.random.default_rng(0)
    for folder in folders.split():
        for index in range(2):
            put(root / folder / f"{index}.png", png(draw.integers(256, size=(8, 8, 3), dtype="u1")))


def origins(data):
    return {name: Path(split.origin).name for name, split in data._splits.items()}


def test_dev_validates_and_test_stays_unseen(tmp_path):
    write_folders(tmp_path, "train/a train/b dev/a dev/b test/a test/b unused/a")
    data = opened("folder", tmp_path)
    assert origins(data) == {"train": "train", "val": "dev", "test": "test"}
    assert data.notes == [f"left out: {tmp_path / 'unused'}"]


def test_splits_inside_each_class_are_kept(tmp_path):
    write_folders(tmp_path, "train_station/train train_station/val valley/train valley/val")
    data = opened("folder", tmp_path)
    expected = [Image.open(path).tobytes() for path in sorted(tmp_path.glob("*/val/*"))]
    assert [image.tobytes() for image in data._splits["val"].sample(9)] == expected
    assert data.classes == ["train_station", "valley"] and data.split_sizes["train"] == 4


def test_a_broken_link_to_a_folder_of_images_is_named(tmp_path):
    write_folders(tmp_path, "train/cat train/dog val/cat val/dog")
    (tmp_path / "val/cat/more").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="cat/more: cannot read"):
        opened("folder", tmp_path)


def test_classes_may_sound_like_splits(tmp_path):
    names = ["bullet_train", "cat", "dog", "test_tube", "train_station"]
    write_folders(tmp_path, " ".join(names))
    assert opened("folder", tmp_path).classes == names


@pytest.mark.parametrize(
    ("folders", "culprit", "splits", "classes"),
    [
        ("train_img test_img", "train_img", {"train": "."}, "test_img train_img"),
        ("a b test", "test", {"train": "."}, "a b test"),
        ("a b val/a val/b", "a", {"train": ".", "val": "val"}, "a b"),
        ("train/a train/b later/a", "later", {"train": "train", "val": "later"}, "a b"),
        ("train/a train/b/val", "train/b/val", {"train": "train"}, "a b"),
        ("images/a images/b masks/a masks/b", "images", {"train": "images"}, "a b"),
        ("a b flowers/a flowers/b", "flowers", {"train": "flowers"}, "a b"),
        ("a b old/train/a old/train/b old/val/a", "old/val", {"train": "old/train"}, "a b"),
    ],
)
def test_a_doubtful_layout_is_refused_until_declared(tmp_path, folders, culprit, splits, classes):
    write_folders(tmp_path, folders)
    with pytest.raises(InputError, match=rf"/{culprit}: .*--data\.splits"):
        opened("folder", tmp_path)
    assert opened("folder", tmp_path, splits=splits).classes == classes.split()
