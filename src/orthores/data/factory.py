"""Data sets by name or import path. A set's options are its constructor's arguments."""

from functools import cache
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule

from orthores.config.components import Component, find_class, options_of
from orthores.data.base import DataModule
from orthores.data.images import corrupted, datasets
from orthores.data.images.datamodule import ImageDataModule
from orthores.data.images.folder import FolderDataModule, HubImageDataModule
from orthores.data.plain import PlainData
from orthores.data.summary import DataCheck
from orthores.data.text.datasets import (
    PythonDocsDataModule,
    PythonLibraryDataModule,
    ShakespeareDataModule,
    TextDataModule,
)
from orthores.data.text.hub import HubTextDataModule
from orthores.data.text.token_files import TokenDataModule
from orthores.errors import InputError
from orthores.formats import hub
from orthores.seeds import fixed_randomness

DATA_SETS: dict[str, type[LightningDataModule]] = {
    "digits": datasets.DigitsDataModule,
    "cifar10": datasets.CIFAR10DataModule,
    "cifar100": datasets.CIFAR100DataModule,
    "cifar10_c": corrupted.CIFAR10CDataModule,
    "cifar100_c": corrupted.CIFAR100CDataModule,
    "tiny_imagenet": datasets.TinyImageNetDataModule,
    "imagenet": datasets.ImageNetDataModule,
    "folder": FolderDataModule,
    "python_docs": PythonDocsDataModule,
    "python_library": PythonLibraryDataModule,
    "shakespeare": ShakespeareDataModule,
    "text": TextDataModule,
    "tokens": TokenDataModule,
}


def find_data_class(name: str, config: str | None = None) -> type[LightningDataModule]:
    """A set on the Hub is one of images if its `config` has a column of them, and else of text."""
    if not name.startswith(hub.PREFIX):
        return find_class(name, LightningDataModule, DATA_SETS, "data.name")
    return _class_for_hub(name.removeprefix(hub.PREFIX), config)


@cache
def _class_for_hub(name: str, config: str | None) -> type[LightningDataModule]:
    return HubImageDataModule if hub.HubSet(name, config).holds_images() else HubTextDataModule


def _from_name(name: str) -> dict[str, str]:
    return {"hub_name": name.removeprefix(hub.PREFIX)} if name.startswith(hub.PREFIX) else {}


def create_datamodule(name: str = "digits", **options: Any) -> Any:
    """A data set by its name, such as cifar10 or folder, or by the import path of its class.

    `options` are the arguments of that class: `python train.py fit --data.name NAME --help`.
    """
    return find_data_class(name, options.get("config"))(**options, **_from_name(name))


def check_data(datamodule: LightningDataModule, out_dir: Path) -> DataCheck:
    """Read every example and report on the set. Pictures, if any, go into `out_dir`."""
    if isinstance(datamodule, ImageDataModule):
        from orthores.data.images.check import check_images  # a run does not depend on it

        return check_images(datamodule, out_dir)
    return as_ours(datamodule).check_examples()


def as_ours(module: LightningDataModule) -> DataModule:
    return module if isinstance(module, DataModule) else PlainData(module)


def build_data(chosen: Component[LightningDataModule], seed: int) -> DataModule:
    """From a config's `data` section. The run's seed goes to a constructor that names `seed`."""
    supplied = {"seed": seed} if "seed" in options_of(chosen.constructor) else {}
    with fixed_randomness("data"):
        module = chosen.build("data", **supplied, **_from_name(chosen.name))
    # The Trainer calls these again, and a random split must come out the same every time.
    for hook in "prepare_data", "setup":
        setattr(module, hook, fixed_randomness("data", hook)(getattr(module, hook)))
    if isinstance(module, DataModule):
        _require_passed_on(module, chosen.options | supplied)
        return module
    plain = PlainData(module)
    plain.share_scoring()
    return plain


def _require_passed_on(module: DataModule, options: dict[str, Any]) -> None:
    received = vars(module.options) if hasattr(module, "options") else {}
    for name in "seed", "batch_size":
        if name not in options or received.get(name) != options[name]:
            raise InputError(
                f"data.name: {type(module).__name__}.__init__ must take **options and pass them on "
                f"to super().__init__, {name} included, or the batches would not follow it"
            )
