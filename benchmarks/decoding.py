"""Decoding and cropping photographs for training, on one core.

    python -m benchmarks.decoding FOLDER

FOLDER holds full-size JPEGs, such as ImageNet's. Every side starts from files and ends with a uint8
batch of random resized crops. The baseline is torchvision's loader and RandomResizedCrop.
"""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torchvision import transforms
from torchvision.datasets.folder import pil_loader

from benchmarks.timing import compare
from orthores.data import Augmentation, ImageFiles, Split, find_images
from orthores.data.images.batches import TrainBatches
from orthores.data.plan import TrainRequest

_SIZE, _BATCH = 224, 256


def _ours(paths: list[Path], *, fast_decode: bool) -> Callable[[], object]:
    split = Split.of_names(ImageFiles(paths), ["photo"] * len(paths), origin="benchmark")
    batches = TrainBatches(split, _SIZE, Augmentation(crop="resized"), 0, fast_decode)
    epochs, indices = itertools.count(), np.arange(len(paths))
    return lambda: batches[
        TrainRequest(indices=indices, epoch=next(epochs), position=0, batch_seed=0)
    ]


def _torchvision(paths: list[Path]) -> Callable[[], object]:
    crop = transforms.Compose([transforms.RandomResizedCrop(_SIZE), transforms.PILToTensor()])
    return lambda: torch.stack([crop(pil_loader(path)) for path in paths])


def main() -> None:
    parser = argparse.ArgumentParser(description="Decoding photographs for training.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    paths = find_images([arguments.folder])[:_BATCH]
    default, fast = (_ours(paths, fast_decode=choice) for choice in (False, True))
    print(f"Speed-up on {len(paths)} images: median (quartiles)")
    for name, candidate, baseline in (
        ("default over torchvision", default, _torchvision(paths)),
        ("fast_decode over torchvision", fast, _torchvision(paths)),
        ("fast_decode over default", fast, default),
    ):
        ratio = compare(candidate, baseline, device=torch.device("cpu"), rounds=arguments.rounds)
        print(f"{name}: {ratio.inverse()}")


if __name__ == "__main__":
    main()
