"""The layouts of TinyImageNet and ImageNet that are not plain class folders."""

import io
import re
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from orthores.errors import InputError
from orthores.formats.files import files_named, has_image_suffix, images_in, listed, read_file
from orthores.formats.images.archives import DAMAGE
from orthores.formats.images.folders import content_of, find_class_folders, is_flat, split_folders
from orthores.formats.images.splits import ImageFiles, Split, SplitReaders
from orthores.formats.images.tabled import image_id
from orthores.formats.images.tars import Member, Scanner, index_archives, regular_files

WNID = re.compile(r"n\d{8}")
_TRAIN_ARCHIVE = "ILSVRC2012_img_train.tar"
_VAL_ARCHIVE = "ILSVRC2012_img_val.tar"
_DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"
_KAGGLE_TABLE = "LOC_val_solution.csv"
_SHARDS = {"train": "imagenet1k-train-*.tar", "val": "imagenet1k-validation-*.tar"}
_TINY_TABLE = "val_annotations.txt"


def find_tiny_imagenet(folder: Path, *, cache: Path) -> SplitReaders:
    readers = find_class_folders(folder, cache=cache)
    if val := _flat_validation(folder):
        table = _first_file([val / _TINY_TABLE, val.parent / _TINY_TABLE, folder / _TINY_TABLE])
        readers["val"] = (
            partial(_read_annotated, val, table) if table else partial(_no_labels, val, _TINY_TABLE)
        )
    return readers


def find_imagenet_folders(folder: Path, *, cache: Path) -> SplitReaders:
    readers = find_class_folders(folder, cache=cache)
    if val := _flat_validation(folder):
        # Kaggle's table lies beside ILSVRC/Data/CLS-LOC, three levels up.
        places = [place for f in (folder, folder.resolve()) for place in (f, *f.parents[:3])]
        if table := _first_file([place / _KAGGLE_TABLE for place in places]):
            readers["val"] = partial(_read_annotated, val, table)
        elif (folder / _DEVKIT).is_file():
            readers["val"] = partial(_read_unpacked_val, val, folder / _DEVKIT)
        else:
            readers["val"] = partial(_no_labels, val, f"{_KAGGLE_TABLE} or {_DEVKIT}")
    return readers


def find_ilsvrc_archives(folder: Path, *, cache: Path) -> SplitReaders:
    """The original archives, read in place. A split that has been unpacked is preferred."""
    train, val = folder / _TRAIN_ARCHIVE, folder / _VAL_ARCHIVE
    readers = {}
    if train.is_file():
        readers["train"] = partial(_read_tars, [train], _scan_class_archives, cache)
    if val.is_file():
        readers["val"] = partial(_read_val_archive, val, cache)
    return {**readers, **find_imagenet_folders(folder, cache=cache)} if readers else {}


def _flat_validation(folder: Path) -> Path | None:
    val = split_folders(folder).get("val")
    return content_of(val) if val and is_flat(val) else None


def _first_file(paths: Sequence[Path]) -> Path | None:
    return next((path for path in paths if path.is_file()), None)


def _no_labels(folder: Path, wanted: str) -> Split:
    raise InputError(
        f"{folder}: the validation images have no labels; they need class folders, or {wanted}"
    )


def _scan_images(archive: tarfile.TarFile, label: str = "") -> Iterator[Member]:
    for member in regular_files(archive):
        if has_image_suffix(member.name):
            yield Member(member.name, member.offset_data, member.size, label)


def _scan_class_archives(archive: tarfile.TarFile) -> Iterator[Member]:
    for outer in regular_files(archive):
        if outer.name.endswith(".tar"):
            with tarfile.open(fileobj=archive.extractfile(outer), mode="r:") as inner:
                for image in _scan_images(inner, PurePosixPath(outer.name).stem):
                    yield image._replace(offset=outer.offset_data + image.offset)


def _read_tars(paths: list[Path], scan: Scanner, cache: Path) -> Split:
    images = index_archives(paths, scan, cache)
    return Split.of(images, images.labels, images.classes, origin=paths[0])


def _read_val_archive(path: Path, cache: Path) -> Split:
    devkit = path.with_name(_DEVKIT)
    if not devkit.is_file():
        raise InputError(f"{devkit}: is missing, and holds the labels of {path.name}")
    images = index_archives([path], _scan_images, cache)
    return Split.of_names(images, _devkit_labels(list(images.names), devkit), origin=path)


def _read_unpacked_val(folder: Path, devkit: Path) -> Split:
    paths = images_in(folder)
    return Split.of_names(ImageFiles(paths), _devkit_labels(paths, devkit), origin=folder)


def _devkit_labels(images: list[str], devkit: Path) -> list[str]:
    """The devkit's line k labels ILSVRC2012_val_<k>, so a missing image shifts no other."""
    wnids = _read_devkit(devkit)
    labels = []
    for image in images:
        number = PurePosixPath(image).stem.rpartition("_")[2]
        if not number.isdecimal() or not 1 <= int(number) <= len(wnids):
            raise InputError(f"{image}: has no label in {devkit}")
        labels.append(wnids[int(number) - 1])
    return labels


def _read_devkit(devkit: Path) -> list[str]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    wanted = ("meta.mat", "ILSVRC2012_validation_ground_truth.txt")
    try:
        with tarfile.open(devkit) as archive:
            files = {
                name: content.read(64 << 20)
                for member in archive
                if (name := PurePosixPath(member.name).name) in wanted
                and (content := archive.extractfile(member))
            }
        synsets = loadmat(io.BytesIO(files[wanted[0]]), squeeze_me=True)["synsets"].reshape(-1)
        # The first two fields are the devkit's own class number and the wnid.
        wnid_of = {int(synset[0]): str(synset[1]) for synset in synsets}
        return [wnid_of[int(number)] for number in files[wanted[1]].split()]
    except (*DAMAGE, OSError, KeyError, ValueError, MatReadError) as error:
        raise InputError(f"{devkit}: not a whole ImageNet devkit ({error!r})") from None


def find_shards(folder: Path, *, cache: Path) -> SplitReaders:
    """WebDataset shards, where `<key>.cls` holds the class number of `<key>.jpg`."""
    shards = {split: files_named(folder, pattern) for split, pattern in _SHARDS.items()}
    return {
        split: partial(_read_tars, paths, _scan_shard, cache)
        for split, paths in shards.items()
        if paths
    }


def _scan_shard(shard: tarfile.TarFile) -> Iterator[Member]:
    from timm.data import ImageNetInfo

    wnids = ImageNetInfo().label_names()
    images: dict[str, tarfile.TarInfo] = {}
    labels: dict[str, str] = {}
    for member in regular_files(shard):
        key, _, suffix = member.name.rpartition(".")
        if has_image_suffix(member.name):
            images[key] = member
        elif suffix == "cls" and (content := shard.extractfile(member)):
            text = content.read(32).strip()
            if not text.isdigit() or int(text) >= len(wnids):
                raise InputError(
                    f"{shard.name!s}, member {member.name}: expected a class number from 0 to "
                    f"{len(wnids) - 1}, not {text.decode(errors='replace')!r}"
                )
            labels[key] = wnids[int(text)]
    if unpaired := sorted(images.keys() ^ labels.keys()):
        lacks = ".cls member" if unpaired[0] in images else "image"
        raise InputError(f"{shard.name!s}: the sample {unpaired[0]} has no {lacks}")
    for key, image in images.items():
        yield Member(image.name, image.offset_data, image.size, labels[key])


def _read_annotated(folder: Path, table: Path) -> Split:
    """Every image needs a row, and every row an image. A row has its image before its wnid."""
    paths = images_in(folder)
    by_id = {image_id(path): path for path in paths}
    labels: dict[str, str] = {}
    for number, line in enumerate(read_file(table).decode("utf-8-sig", "replace").splitlines(), 1):
        where, words = f"{table}: line {number}", re.findall(r"[^\s,;\"']+", line)
        path = next(filter(None, (by_id.get(image_id(word)) for word in words[:2])), None)
        label = next(filter(WNID.fullmatch, map(str.lower, words[1:3])), None)
        if label and not path:  # a line with neither is a header
            raise InputError(f"{where}: the image {words[0]} is not in {folder}")
        if path and not label:
            raise InputError(f"{where}: the image {words[0]} has no label")
        if path and label and labels.setdefault(path, label) != label:
            raise InputError(f"{where}: {words[0]} is labelled {labels[path]} and {label}")
    if missing := [path for path in paths if path not in labels]:
        raise InputError(f"{listed(missing, 1)}: has no label in {table}")
    return Split.of_names(ImageFiles(paths), [labels[path] for path in paths], origin=table)
