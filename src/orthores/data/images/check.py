"""A look at a data set before a run is spent on it."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.utils.data import Dataset
from tqdm import tqdm

from orthores.data.batch_loader import BatchLoader, spare_cores
from orthores.data.images.catalog import Catalog
from orthores.data.images.datamodule import ImageDataModule
from orthores.data.plan import BatchPlan, EvalSampler, TrainSampler
from orthores.data.summary import DataCheck
from orthores.errors import InputError
from orthores.formats.images.splits import ImageArray, Split
from orthores.formats.split_names import SPLITS
from orthores.storage.files import atomic_file

_PICTURED = 32
_COLUMNS, _SIDE, _GAP, _CAPTION = 8, 128, 6, 28
_IMAGES_PER_TASK = 256


def check_images(datamodule: ImageDataModule, out_dir: Path) -> DataCheck:
    """Open every image, count the classes, and draw an augmented batch into `out_dir`."""
    datamodule.prepare_data()
    faults: list[str] = []
    unreadable: list[str] = []
    splits: dict[str, Split] = {}
    readable: dict[str, np.ndarray] = {}
    for name, read in datamodule.find_splits().items():
        try:
            splits[name] = read().decoded_with(datamodule.options.decoding)
        except InputError as error:
            faults.append(str(error))
            continue
        errors = _find_unreadable(splits[name], datamodule.options.num_workers)
        unreadable += errors.values()
        readable[name] = np.setdiff1d(np.arange(len(splits[name])), list(errors))

    sections = []
    if not faults:
        try:
            # A copy, since it is set up without the unreadable images, as no run may be.
            trial = copy.copy(datamodule)
            readers = {name: partial(splits.__getitem__, name) for name in splits}
            shipped = trial._read_shipped(readers, "fit")
            whole = {name: split.select(readable[name]) for name, split in shipped.splits.items()}
            decoded = Catalog(shipped.classes, whole) if unreadable else trial._decode(shipped)
            if all(whole.values()):
                trial._adopt(shipped, decoded)
                sections.append(
                    "\n".join([_count_table(trial.classes, trial._splits), *trial.notes])
                )
                sections.append(f"An augmented training batch: {_draw(trial, Path(out_dir))}")
        except InputError as error:
            faults.append(str(error))
    for title, lines in (("Unreadable files", unreadable), ("Faults", faults)):
        if lines:
            sections.append("\n  ".join([f"{title} ({len(lines)}):", *lines]))
    ok = not (unreadable or faults)
    if ok:
        sections.append("Every image can be read.")
    # File names need not be valid Unicode, and the report must still print.
    return DataCheck("\n\n".join(sections).encode(errors="backslashreplace").decode(), ok)


@dataclass(frozen=True)
class _Errors(Dataset[dict[int, str]]):
    split: Split

    def __getitem__(self, indices: np.ndarray) -> dict[int, str]:
        errors = {}
        for index in indices.tolist():
            try:
                self.split.images.open(self.split.rows[index])
            except InputError as error:
                errors[index] = str(error)
        return errors


def _find_unreadable(split: Split, workers: int | None) -> dict[int, str]:
    if isinstance(split.images, ImageArray):
        return {}
    tasks = EvalSampler(len(split), _IMAGES_PER_TASK, world_size=1, rank=0)
    workers = min(spare_cores(None) if workers is None else workers, len(tasks) - 1)
    loader = BatchLoader(_Errors(split), tasks, workers=workers, pin_memory=False)
    results = tqdm(loader, desc=f"Reading {split.origin}", delay=2, disable=None)
    return {index: error for errors in results for index, error in errors.items()}


def _count_table(classes: list[str], splits: dict[str, Split]) -> str:
    names = [name for name in SPLITS if name in splits]
    counts = np.stack([np.bincount(splits[name].labels, minlength=len(classes)) for name in names])
    rows = [
        ("class", names),
        *zip(classes, counts.T.tolist(), strict=True),
        (f"all {len(classes)} classes", counts.sum(axis=1).tolist()),
    ]
    width = max(len(name) for name, _ in rows)
    lines = [name.ljust(width) + "".join(f"{cell:>9}" for cell in cells) for name, cells in rows]
    return "\n".join(lines)


def _draw(datamodule: ImageDataModule, folder: Path) -> Path:
    train, options = datamodule._split("train"), datamodule.options
    count = min(_PICTURED, len(train))
    plan = BatchPlan(count, world_size=1, device_batch=count, accumulation=1, steps_per_epoch=1)
    (request,) = TrainSampler(len(train), plan, options.seed, rank=0, current_step=lambda: 0)
    batch = datamodule.batch_reader("train")[request]
    images, targets = datamodule.on_after_batch_transfer(batch)
    mean, std = torch.tensor(datamodule.mean), torch.tensor(datamodule.std)
    plain = images.permute(0, 2, 3, 1) * std + mean
    path = folder / "augmented_batch.png"
    _save_picture(path, plain, [_caption(target, datamodule.classes) for target in targets])
    return path


def _save_picture(path: Path, images: Tensor, captions: list[str]) -> None:
    """[N, S, S, 3] from 0 to 1 as one picture, each image above its caption."""
    pixels = (255 * images).round().clamp(0, 255).byte().numpy()
    # Small images are enlarged without smoothing, to show the pixels that the model gets.
    small = images.shape[1] <= _SIDE
    resample = Image.Resampling.NEAREST if small else Image.Resampling.BICUBIC
    across, down = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    size = (
        _GAP + across * min(_COLUMNS, len(images)),
        _GAP + down * math.ceil(len(images) / _COLUMNS),
    )
    sheet = Image.new("RGB", size, "white")
    for index, (image, caption) in enumerate(zip(pixels, captions, strict=True)):
        tile = Image.new("RGB", (_SIDE, _SIDE + _CAPTION), "white")  # clips a long caption
        tile.paste(Image.fromarray(image).resize((_SIDE, _SIDE), resample))
        ImageDraw.Draw(tile).text((0, _SIDE + 1), caption, "black", spacing=2)
        row, column = divmod(index, _COLUMNS)
        sheet.paste(tile, (_GAP + column * across, _GAP + row * down))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            sheet.save(file, "PNG")
    except OSError as error:
        raise InputError(f"{path}: cannot write the picture: {error.strerror}") from None


def _caption(target: Tensor, classes: Sequence[str]) -> str:
    if target.ndim == 0:
        text = classes[int(target)]
    else:
        shares = sorted(zip(target.tolist(), classes, strict=True), reverse=True)[:2]
        text = "\n".join(f"{share:.0%} {name}" for share, name in shares if share > 0)
    return text.encode(errors="replace").decode()
