"""`predict`: image files in, class names out."""

import csv
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orthores.cli.arguments import Arguments
from orthores.data import ImageDataModule, find_images, load_for_prediction
from orthores.errors import InputError
from orthores.exchange import load
from orthores.runs.configuring import as_flags
from orthores.runs.scoring import open_checkpoint

Batches = Iterator[tuple[list[str], Tensor]]

# Control characters, line separators, changes of direction, and bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile(r"(?![-+]\d+$)\s*[-+=@]")


def main(args: list[str]) -> int:
    parser = Arguments("predict", "Print each image's likeliest classes, as tab-separated rows.")
    add = parser.add_argument
    add("images", nargs="*", help="image files or folders; without any, the run's held-out ones")
    add("--ckpt_path", type=Path, required=True, help="a checkpoint, or an export's folder")
    add("--top_k", type=int, default=5, help="classes to print for each image (default: 5)")
    add("--batch_size", type=int, default=64, help="images at a time (default: 64)")
    parser.add_device()
    add(
        "--value_range",
        nargs=2,
        type=float,
        metavar=("BLACK", "WHITE"),
        help="for image files of more than 8 bits (default: the model's own range)",
    )
    parser.add_policy_override()
    options = parser.parse_intermixed_args(args)
    for name in "top_k", "batch_size":
        if getattr(options, name) < 1:
            raise InputError(f"--{name} must be 1 or more, not {getattr(options, name)}")
    if options.value_range and not options.images:
        raise InputError("--value_range is for image files; the run's own images keep its range")
    device = options.device
    paths = find_images(options.images) if options.images else None
    net: Any = load(options.ckpt_path, policy=options.policy).to(device, torch.float32)
    if paths is None:
        batches = _own_split(options.ckpt_path, options.batch_size)
    elif preprocessing := getattr(net, "preprocessing", None):
        if options.value_range:
            preprocessing = preprocessing | {"value_range": options.value_range}
        batches = _files(paths, preprocessing, options.batch_size)
    else:
        raise InputError(f"{options.ckpt_path}: does not say how its images are preprocessed")

    rows = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n")
    header = [("image", "rank", "class", "probability")]
    for names, images in batches:
        with torch.inference_mode():
            output = net(images.to(device))
        probabilities = getattr(output, "logits", output).softmax(-1)  # as transformers wraps them
        top = probabilities.topk(min(options.top_k, probabilities.shape[-1]))
        classes = getattr(net, "class_names", None) or range(probabilities.shape[-1])
        if len(classes) != probabilities.shape[-1]:
            raise InputError(f"{options.ckpt_path}: its class names do not match its outputs")
        rows.writerows(header)
        header = []
        for name, values, labels in zip(names, *(t.tolist() for t in top), strict=True):
            for rank, (value, label) in enumerate(zip(values, labels, strict=True), 1):
                rows.writerow((_as_text(name), rank, _as_text(str(classes[label])), f"{value:.4f}"))
    return 0


def _as_text(cell: str) -> str:
    """On one line, with nothing that a terminal would obey or a spreadsheet would run."""
    shown = _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], cell)
    return f"'{shown}" if _FORMULA.match(shown) else shown


def _files(paths: list[Path], preprocessing: dict[str, Any], batch_size: int) -> Batches:
    for start in range(0, len(paths), batch_size):
        batch = paths[start : start + batch_size]
        yield [str(path) for path in batch], load_for_prediction(batch, preprocessing)


def _own_split(path: Path, batch_size: int) -> Batches:
    if path.is_dir():
        raise InputError(f"{path}: an export names no data set; give image files or a folder")
    opened = open_checkpoint(path, as_flags({"data.batch_size": batch_size}), "predict")
    data, done = opened.open_data("validate")[0], 0
    if not isinstance(data, ImageDataModule):
        raise InputError(f"{path}: predict names the classes of images; use orthores.load")
    split = "test" if data.split_sizes["test"] else "val"
    for batch in data.whole_loader(split):
        images, _ = data.on_after_batch_transfer(batch)
        yield [f"{split}/{done + index}" for index in range(len(images))], images
        done += len(images)
