"""Tiny synthetic data sets in every layout that the readers know.

A sample is `{split: [(class name, uint8 [H, W, 3]), ...]}`. Images are stored as PNG whatever
their extension, so every layout holds exactly the same pixels.
"""

import io
import json
import pickle
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = {
    "cifar10": ["airplane", "automobile", "bird", "cat"],
    "cifar100": ["apple", "aquarium_fish", "baby", "bear"],
    "tiny_imagenet": ["n01443537", "n01629819", "n01641577", "n01644900"],
    "imagenet": ["n01440764", "n01443537", "n01484850", "n01491361"],
    "folder": ["ant", "bee", "cat", "dog"],
}
_SHAPES = {"tiny_imagenet": [(64, 64)], "imagenet": [(40, 56), (60, 44), (48, 48)]}


def write_tiny_dataset(name, root):
    """Four classes and 16 images a split, which `create_datamodule(name, root=root)` accepts."""
    writer = write_tiny_imagenet if name == "tiny_imagenet" else write_class_folders
    writer(Path(root), make_sample(name))
    return Path(root)


def make_sample(name, count=16):
    random = np.random.default_rng(0)
    shapes, classes = _SHAPES.get(name, [(32, 32)]), CLASSES[name]

    def image(index):
        noise = random.integers(0, 128, (*shapes[index % len(shapes)], 3))
        return (noise + 40 * (index % 4)).astype(np.uint8)

    return {
        split: [(classes[index % 4], image(index)) for index in range(count)]
        for split in ("train", "val")
    }


def png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=0)
    return buffer.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def tar(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def _classes(sample):
    return sorted({name for name, _ in sample["train"]})


def write_class_folders(root, sample, val="val", inner=""):
    for split, items in sample.items():
        folder = root / (val if split == "val" else split)
        for index, (name, pixels) in enumerate(items):
            put(folder / name / inner / f"{index:03}.png", png(pixels))


def write_tiny_imagenet(root, sample):
    write_class_folders(root, {"train": sample["train"]}, inner="images")
    rows = []
    for index, (name, pixels) in enumerate(sample["val"]):
        put(root / "val/images" / f"val_{index}.JPEG", png(pixels))
        put(root / "test/images" / f"test_{index}.JPEG", png(pixels))
        rows.append(f"val_{index}.JPEG\t{name}\t0\t0\t63\t63\n")
    put(root / "val/val_annotations.txt", "".join(rows))
    put(root / "wnids.txt", "\n".join(reversed(_classes(sample))))


def cifar_files(sample, *, hundred, binary, protocol=2):
    """The members of one of the four official archives."""
    classes, fine = _classes(sample), "fine_" if hundred else ""
    names = ("train", "test") if hundred else ("data_batch_1", "test_batch")
    files = {}
    for name, items in zip(names, sample.values(), strict=True):
        labels = [classes.index(label) for label, _ in items]
        data = np.stack([pixels.transpose(2, 0, 1).ravel() for _, pixels in items])
        if binary:
            columns = [[19] * len(labels), labels] if hundred else [labels]
            files[f"{name}.bin"] = np.column_stack([*columns, data]).astype(np.uint8).tobytes()
        else:
            files[name] = pickle.dumps({b"data": data, f"{fine}labels".encode(): labels}, protocol)
    if binary:
        text = "\n".join(classes) + "\n\n"
        files["fine_label_names.txt" if hundred else "batches.meta.txt"] = text.encode()
        folder = "cifar-100-binary" if hundred else "cifar-10-batches-bin"
    else:
        files["meta" if hundred else "batches.meta"] = pickle.dumps({f"{fine}label_names": classes})
        folder = "cifar-100-python" if hundred else "cifar-10-batches-py"
    return {f"{folder}/{name}": content for name, content in files.items()}


def write_parquet(folder, sample, *, image="img", label="label", val="test", named=True):
    import pyarrow as pa
    from pyarrow.parquet import write_table

    classes = _classes(sample)
    info = {"info": {"features": {label: {"names": classes, "_type": "ClassLabel"}}}}
    folder.mkdir(parents=True)
    for split, items in sample.items():
        for part in range(2):
            table = pa.table(
                {
                    image: [{"bytes": png(pixels), "path": None} for _, pixels in items[part::2]],
                    label: [classes.index(name) for name, _ in items[part::2]],
                },
                metadata={"huggingface": json.dumps(info)} if named else None,
            )
            name = f"{val if split == 'val' else split}-0000{part}-of-00002.parquet"
            write_table(table, folder / name)


def _val_id(index):
    return f"ILSVRC2012_val_{index + 1:08}"


def write_kaggle(root, sample):
    folder = root / "ILSVRC/Data/CLS-LOC"
    write_class_folders(folder, {"train": sample["train"]})
    rows = []
    for index, (name, pixels) in enumerate(sample["val"]):
        put(folder / "val" / f"{_val_id(index)}.JPEG", png(pixels))
        put(folder / "test" / f"{index}.JPEG", png(pixels))
        rows.append(f"{_val_id(index)},{name} 1 2 30 40 {name} 5 6 7 8 \n")
    put(root / "LOC_val_solution.csv", "ImageId,PredictionString\n" + "".join(reversed(rows)))


def write_ilsvrc_archives(root, sample):
    from scipy.io import savemat

    classes = _classes(sample)
    train = list(enumerate(sample["train"]))
    by_class = {
        f"{wnid}.tar": tar({f"{wnid}_{i}.JPEG": png(x) for i, (name, x) in train if name == wnid})
        for wnid in reversed(classes)
    }
    put(root / "ILSVRC2012_img_train.tar", tar(by_class))
    val = [(f"{_val_id(index)}.JPEG", png(x)) for index, (_, x) in enumerate(sample["val"])]
    put(root / "ILSVRC2012_img_val.tar", tar(dict(reversed(val))))
    # The devkit numbers classes from 1, and not in the order of their wnids.
    number = {wnid: index for index, wnid in enumerate(reversed(classes), start=1)}
    fields = [(name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "children")]
    meta = io.BytesIO()
    savemat(meta, {"synsets": np.array([(n, w, "a", "b", 0) for w, n in number.items()], fields)})
    truth = "".join(f"{number[name]}\n" for name, _ in sample["val"])
    devkit = {
        "ILSVRC2012_devkit_t12/data/meta.mat": meta.getvalue(),
        "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": truth.encode(),
    }
    put(root / "ILSVRC2012_devkit_t12.tar.gz", tar(devkit, "w:gz"))


def write_shards(root, sample, wnids=CLASSES["imagenet"]):
    for split, stem in (("train", "train-000"), ("val", "validation-0")):
        for shard in range(2):
            members = {}
            for index, (name, pixels) in enumerate(sample[split][shard::2]):
                members[f"{index}.cls"] = str(wnids.index(name)).encode()
                members[f"{index}.jpg"] = png(pixels)
                members[f"{index}.json"] = b"{}"
            put(root / f"imagenet1k-{stem}{shard}.tar", tar(members))
