"""Damage to the cache never reaches a run, and an unchanged set is not listed again."""

import math
import os
import random
import zipfile

import numpy as np
import pytest

from orthores.errors import InputError
from orthores.formats import files
from orthores.formats.images import archives, folders
from orthores.formats.images.splits import PackedNames
from tests.data import layouts
from tests.data.layouts import png, put
from tests.data.reading import identities, opened

PIXELS = np.zeros((32, 32, 3), dtype=np.uint8)


@pytest.fixture
def settled(monkeypatch):
    """Trust the listing of folders that were written a moment ago."""
    monkeypatch.setattr(folders, "_SETTLING_NS", -(10**9))


def flip_a_bit(content, place, draw):
    content[place] ^= 1 << draw.randrange(8)


def zero_a_page(content, place, draw):
    start = place - place % 4096
    content[start : start + 4096] = bytes(len(content[start : start + 4096]))


def cut_the_end(content, place, draw):
    del content[place:]


def damage(path, harm, draw):
    """As a disk does it, which leaves the modification time alone."""
    content, status = bytearray(path.read_bytes()), path.stat()
    near_start = draw.random() < 0.3  # where the headers are
    harm(content, draw.randrange(min(len(content), 200) if near_start else len(content)), draw)
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def write_cifar_archive(root):
    members = layouts.cifar_files(layouts.make_sample("cifar10", 4), hundred=False, binary=True)
    put(root / "cifar-10-binary.tar.gz", layouts.tar(members, "w:gz"))


def write_tiny_zip(root):
    layouts.write_tiny_imagenet(root.parent / "loose", layouts.make_sample("tiny_imagenet", 4))
    root.mkdir()
    with zipfile.ZipFile(root / "tiny-imagenet-200.zip", "w") as archive:
        for path in (root.parent / "loose").rglob("*.*"):
            archive.write(path, f"tiny-imagenet-200/{path.relative_to(root.parent / 'loose')}")


def write_shards(root):
    layouts.write_shards(root, layouts.make_sample("imagenet", 4))


def write_folders(root):
    layouts.write_class_folders(root, layouts.make_sample("cifar10", 4))


def write_photos(root):
    layouts.write_class_folders(root, layouts.make_sample("imagenet", 4))


def everything(name, root, cache):
    options = {"imagenet": {"image_size": 8}, "folder": {"image_size": 130}}.get(name, {})
    data = opened(name, root, cache_dir=str(cache), batch_size=4, **options)
    loaders = data.train_dataloader(), data.val_dataloader()
    return data.data_summary("fit").settings, data.classes, *map(identities, loaders)


KINDS = {
    "pixels": ("cifar10", write_folders, "pixels/*.v2"),
    "file index": ("cifar10", write_folders, "indexes/*.npz"),
    "keys": ("folder", write_photos, "indexes/*.npz"),
    "tar index": ("imagenet", write_shards, "indexes/*.npz"),
    "archive record": ("cifar10", write_cifar_archive, "unpacked/*.whole"),
    "unpacked batches": ("cifar10", write_cifar_archive, "unpacked/*/*/*"),
    "unpacked table": ("tiny_imagenet", write_tiny_zip, "unpacked/**/*.txt"),
    "unpacked images": ("tiny_imagenet", write_tiny_zip, "unpacked/**/*.JPEG"),
}


@pytest.mark.usefixtures("settled")
@pytest.mark.parametrize("harm", [flip_a_bit, zero_a_page, cut_the_end])
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_entry_is_rebuilt(tmp_path, kind, harm):
    name, write, pattern = KINDS[kind]
    root, cache = tmp_path / "set", tmp_path / "cache"
    write(root)
    expected = everything(name, root, cache)
    entries = [path for path in cache.glob(pattern) if path.stat().st_size]
    rounds = math.ceil((8 if harm is flip_a_bit else 3) / len(entries))
    draw = random.Random(kind)
    for path in entries * rounds:
        damage(path, harm, draw)
        if kind == "unpacked images":  # which only decoding reads
            for entry in cache.glob("pixels/*.v2"):
                entry.unlink()
        assert everything(name, root, cache) == expected


def test_a_zip_of_too_many_files_is_refused_from_its_index(tmp_path, monkeypatch):
    write_tiny_zip(tmp_path / "set")
    monkeypatch.setattr(archives, "_MAX_FILES", 5)
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with pytest.raises(InputError, match="or 5 files"):
        archives.unpack(tmp_path / "set/tiny-imagenet-200.zip", tmp_path / "cache")


def listed(root):
    index = folders._listing([root / "a", root / "b"], root / "cache")
    paths = PackedNames(index["names"].tobytes())
    return [os.path.relpath(path, root) for path in paths], index["counts"].tolist()


@pytest.fixture
def classes(tmp_path):
    for name in "a/0.png", "a/deep/1.png", "b/2.png":
        put(tmp_path / name, png(PIXELS))
    put(tmp_path / "b/unknown", "not yet an image")
    return tmp_path


@pytest.mark.usefixtures("settled")
def test_unchanged_folders_are_not_listed_again(classes, monkeypatch):
    assert listed(classes) == (["a/0.png", "a/deep/1.png", "b/2.png"], [2, 1])
    monkeypatch.delattr(files, "_entries")
    assert listed(classes) == (["a/0.png", "a/deep/1.png", "b/2.png"], [2, 1])


def test_a_folder_that_has_just_changed_is_listed_again(classes, monkeypatch):
    """As on a file system whose clock has not ticked since."""
    monkeypatch.setattr(folders, "_times", lambda _: (1 << 62, 1 << 62))
    listed(classes)
    put(classes / "b/3.png", png(PIXELS))
    assert listed(classes)[1] == [2, 2]


@pytest.mark.usefixtures("settled")
@pytest.mark.parametrize(
    ("changed", "counts"), [("a/deep/new.png", [3, 1]), ("b/unknown", [2, 2]), ("b/2.png", [2, 0])]
)
def test_a_change_at_any_depth_is_noticed(classes, changed, counts):
    for path in classes.rglob("*"):
        os.utime(path, (0, 0))  # so that the change shows however coarse the clock is
    listed(classes)
    if changed == "b/2.png":
        (classes / changed).unlink()
    else:
        put(classes / changed, png(PIXELS))
    assert listed(classes)[1] == counts
