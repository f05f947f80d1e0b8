"""Data sets on the Hugging Face Hub, or in a folder of that layout, through `datasets`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from orthores.errors import InputError, one_line
from orthores.formats.files import stamp_files
from orthores.formats.split_names import Declared, declared_names, split_called

PREFIX = "hub/"


@dataclass(frozen=True)
class HubSet:
    """With `streams`, nothing is downloaded ahead of being read."""

    name: str
    config: str | None = None
    streams: bool = False

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # datasets, the Hub's client and pyarrow have their own types
            raise InputError(
                f"{PREFIX}{self.name}: {one_line(error.__cause__ or error)}; data.config chooses "
                "among a set's configs",
                key="data.name",
            ) from error

    @cached_property
    def _builder(self) -> Any:
        try:
            import datasets
        except ImportError as error:
            raise InputError(f"data.name: {PREFIX} needs pip install 'orthores[hub]'") from error
        place = Path(self.name).expanduser()
        with self.naming_faults():
            if not place.is_dir():
                return datasets.load_dataset_builder(self.name, self.config)
            # datasets would go on giving a folder's old content after its files have changed.
            files = datasets.load_dataset_builder(str(place), self.config).config.data_files
            stamp = stamp_files(file for part in files.values() for file in part)
            cache = Path(datasets.config.HF_DATASETS_CACHE, stamp)
            return datasets.load_dataset_builder(str(place), self.config, cache_dir=str(cache))

    @property
    def stamp(self) -> str:
        """It changes with the set's revision, and with the files in a folder."""
        return self._builder.cache_dir

    def holds_images(self) -> bool:
        features = self._builder.info.features
        if not features:  # its card does not list the columns
            with self.naming_faults():
                features = next(iter(self._builder.as_streaming_dataset().values())).features
        return bool(image_columns(features or {}))

    @cached_property
    def parts(self) -> dict[str, Any]:
        """Each of the set's own splits, as a Dataset or an IterableDataset."""
        with self.naming_faults():
            if self.streams:
                return self._builder.as_streaming_dataset()
            self._builder.download_and_prepare()
            return self._builder.as_dataset()

    def by_split(self, declared: Declared | None) -> tuple[dict[str, list[str]], list[str]]:
        """The names of the parts in each of our splits, and of those that are left out."""
        chosen = declared_names(declared or {})
        for name in [] if declared else self.parts:
            if split := split_called(name):
                chosen.setdefault(split, []).append(name)
        used = [name for names in chosen.values() for name in names]
        is_clear = declared or len(used) == len(chosen)
        if not (used and is_clear and len(self.parts.keys() & used) == len(used)):
            raise InputError(
                f"data.splits: {PREFIX}{self.name} has the splits {', '.join(self.parts)}; choose "
                "each at most once, as with --data.splits.train NAME --data.splits.val NAME"
            )
        return chosen, [name for name in self.parts if name not in used]


def image_columns(features: dict[str, Any]) -> list[str]:
    return [name for name, feature in features.items() if type(feature).__name__ == "Image"]
