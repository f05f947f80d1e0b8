"""Every layout of a set gives the same images with the same labels."""

import pickle
import shutil
import struct
from functools import partial

import numpy as np
import pytest

from orthores.errors import InputError
from tests.data import layouts
from tests.data.layouts import CLASSES, make_sample, put, tar, write_tiny_dataset
from tests.data.reading import identities, opened

SIDES = {"cifar10": 32, "cifar100": 32, "tiny_imagenet": 64, "imagenet": 48}


def cifar(root, sample, **options):
    for name, content in layouts.cifar_files(sample, **options).items():
        put(root / name, content)


def cifar_archive(root, sample, *, name, **options):
    put(root / name, tar(layouts.cifar_files(sample, **options), "w:gz"))


def parquet(root, sample, *, inside, **options):
    layouts.write_parquet(root / inside, sample, **options)


def tiny_zip(root, sample):
    layouts.write_tiny_imagenet(root / "tiny-imagenet-200", sample)
    shutil.make_archive(root / "tiny-imagenet-200", "zip", root, "tiny-imagenet-200")
    shutil.rmtree(root / "tiny-imagenet-200")


def tiny_sorted(root, sample, *, pattern):
    """After one of the scripts that move validation images into class folders."""
    layouts.write_tiny_imagenet(root, sample)
    for index, (name, _) in enumerate(sample["val"]):
        folder = root / "val" / pattern.format(name)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.move(root / f"val/images/val_{index}.JPEG", folder)


def ilsvrc_half_unpacked(root, sample):
    layouts.write_ilsvrc_archives(root, sample)
    shutil.unpack_archive(root / "ILSVRC2012_img_val.tar", root / "val", filter="data")


LAYOUTS = {
    "cifar10": [
        partial(layouts.write_class_folders, val="test"),
        *(partial(cifar, hundred=False, binary=False, protocol=n) for n in (2, 4, 5)),
        partial(cifar, hundred=False, binary=True),
        partial(cifar_archive, name="cifar-10-python.tar.gz", hundred=False, binary=False),
        partial(cifar_archive, name="cifar-10-binary.tar.gz", hundred=False, binary=True),
        partial(parquet, inside="plain_text"),
    ],
    "cifar100": [
        partial(layouts.write_class_folders, val="Validation"),
        partial(cifar, hundred=True, binary=False),
        partial(cifar, hundred=True, binary=True),
        partial(cifar_archive, name="cifar-100-python.tar.gz", hundred=True, binary=False),
        partial(parquet, inside="cifar100", label="fine_label"),
    ],
    "tiny_imagenet": [
        layouts.write_tiny_imagenet,
        tiny_zip,
        *(partial(tiny_sorted, pattern=p) for p in ("{}", "{}/images", "images/{}")),
        partial(parquet, inside="data", image="image", val="valid"),
    ],
    "imagenet": [
        layouts.write_class_folders,
        layouts.write_kaggle,
        layouts.write_ilsvrc_archives,
        ilsvrc_half_unpacked,
        layouts.write_shards,
    ],
}


def square_sample(name):
    side = SIDES[name]
    return {
        split: [(label, np.resize(pixels, (side, side, 3))) for label, pixels in items]
        for split, items in make_sample(name, 8).items()
    }


@pytest.mark.parametrize(
    ("name", "write"), [(name, write) for name, writers in LAYOUTS.items() for write in writers]
)
def test_a_layout_from_its_root_and_its_parent(name, write, tmp_path):
    sample = square_sample(name)
    write(tmp_path / name, sample)
    written = set(tmp_path.rglob("*"))
    for root in (tmp_path / name, tmp_path):
        data = opened(name, root, batch_size=8, image_size=SIDES[name])
        assert data.classes == CLASSES[name]
        assert not data.is_complete
        loaders = [("train", data.train_dataloader()), ("val", data.val_dataloader())]
        for split, loader in loaders:
            assert sorted(identities(loader)) == sorted(
                (CLASSES[name].index(label), pixels.transpose(2, 0, 1).tobytes())
                for label, pixels in sample[split]
            )
    assert set(tmp_path.rglob("*")) == written  # so a read-only root works


def test_cifar_as_python_2_pickled_it(tmp_path):
    pixels = bytes(range(256)) * 12
    batch = (
        b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        b"K\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        + struct.pack("<I", len(pixels))
        + pixels
        + b"tbU\x06labels]K\x03au."
    )
    for name in ("data_batch_1", "test_batch"):
        put(tmp_path / name, batch)
    data = opened("cifar10", tmp_path)
    assert identities(data.val_dataloader()) == [(3, pixels)]
    assert data.classes[3] == "cat"


def test_a_pickle_cannot_run_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for content, cause in ((Touch(), "asks to run"), (np.array([None]), "array of type 'O")):
        put(tmp_path / "data_batch_1", pickle.dumps({"data": content}))
        with pytest.raises(InputError, match=f"data_batch_1.*{cause}"):
            opened("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "layout", "file"),
    [
        ("cifar10", 1, "test_batch"),
        ("cifar10", 4, "test_batch.bin"),
        ("cifar10", 5, "cifar-10-python.tar.gz"),
        ("cifar10", 7, "test-00001-of-00002.parquet"),
        ("tiny_imagenet", 1, "tiny-imagenet-200.zip"),
        ("imagenet", 2, "ILSVRC2012_img_train.tar"),
        ("imagenet", 2, "ILSVRC2012_devkit_t12.tar.gz"),
        ("imagenet", 4, "imagenet1k-validation-01.tar"),
    ],
)
def test_a_truncated_file_is_named(name, layout, file, tmp_path):
    LAYOUTS[name][layout](tmp_path, square_sample(name))
    opened(name, tmp_path)  # what is cached now must not hide the damage
    (path,) = tmp_path.rglob(file)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    with pytest.raises(InputError, match=file):
        opened(name, tmp_path)


def test_a_shard_cut_between_samples_is_refused(tmp_path):
    layouts.write_shards(tmp_path, make_sample("imagenet", 4))
    shard = tmp_path / "imagenet1k-validation-00.tar"
    shard.write_bytes(shard.read_bytes()[: shard.read_bytes().index(b"1.cls\0")])
    with pytest.raises(InputError, match=r"validation-00\.tar.*no end marker"):
        opened("imagenet", tmp_path)


def test_parquet_without_class_names_keeps_its_numbers(tmp_path):
    sample = make_sample("tiny_imagenet", 4)
    layouts.write_parquet(tmp_path / "data", sample, image="image", val="valid", named=False)
    data = opened("tiny_imagenet", tmp_path)
    assert [label for label, _ in identities(data.val_dataloader())] == [0, 2, 1, 3]


def test_cifar10s_parquet_without_class_names_does_not_pass_for_cifar100(tmp_path):
    layouts.write_parquet(tmp_path / "data", make_sample("cifar10", 4), named=False)
    with pytest.raises(InputError, match="no label above 9"):
        opened("cifar100", tmp_path / "data")


def test_sets_side_by_side_are_told_apart(tmp_path):
    folders = {name: name for name in CLASSES} | {"cifar10": "CIFAR-10", "cifar100": "my copy"}
    for name, folder in folders.items():
        write_tiny_dataset(name, tmp_path / folder)
    write_tiny_dataset("folder", tmp_path / "cifar10-corrupted")
    for name in SIDES:
        assert opened(name, tmp_path).classes == CLASSES[name]


def test_another_set_is_not_taken_for_the_one_asked_for(tmp_path):
    write_tiny_dataset("cifar100", tmp_path / "cifar100")
    write_tiny_dataset("folder", tmp_path / "pets")
    with pytest.raises(InputError, match=r"holds no CIFAR-10 .*cifar-10-python\.tar\.gz"):
        opened("cifar10", tmp_path, download=False)
    for extra in range(7):
        shutil.copytree(tmp_path / "pets/train/ant", tmp_path / f"pets/train/{extra}")
    with pytest.raises(InputError, match="has 11 classes, but CIFAR-10 has 10"):
        opened("cifar10", tmp_path / "pets")


def test_a_sample_is_not_passed_off_as_the_set(tmp_path):
    (note,) = opened("cifar10", write_tiny_dataset("cifar10", tmp_path)).notes
    assert "not the full data set (4 classes, not 10; 16 training" in note
    shutil.rmtree(tmp_path / "val")
    with pytest.raises(InputError, match="official validation split"):
        opened("cifar10", tmp_path)


@pytest.fixture
def table(tmp_path):
    layouts.write_tiny_imagenet(tmp_path, make_sample("tiny_imagenet", 4))
    return tmp_path / "val/val_annotations.txt"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("sep=;\nFile;Class\n" + text.replace("\t", ";") + ";;;;\n").encode(),
        lambda text: "".join(
            f'{index},"' + line.replace("\t", '","') + '"\n'
            for index, line in enumerate(reversed(text.splitlines()))
        ).encode(),
    ],
)
def test_annotations_saved_by_other_programs(table, tmp_path, save):
    table.write_bytes(save(table.read_text()))
    loader = opened("tiny_imagenet", tmp_path).val_dataloader()
    assert [label for label, _ in identities(loader)] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.partition("\n")[2], r"val_0\.JPEG: has no label"),
        (lambda text: text + "val_9.JPEG\tn01443537\n", r"line 5: the image val_9\.JPEG is not in"),
        (lambda text: text + "val_1.JPEG\tn01443537\n", "line 5.*n01629819 and n01443537"),
        (lambda text: text.replace("n01443537", ""), "line 1.*has no label"),
        (lambda text: text.replace("n01443537", "n09999999"), "unknown to the training.*n09999999"),
    ],
)
def test_faulty_annotations(table, tmp_path, edit, message):
    table.write_text(edit(table.read_text()))
    with pytest.raises(InputError, match=message):
        opened("tiny_imagenet", tmp_path)


def test_flat_validation_without_its_table(table, tmp_path):
    table.unlink()
    with pytest.raises(InputError, match=r"no labels.*val_annotations\.txt"):
        opened("tiny_imagenet", tmp_path)
