"""One run folder as a report reads it, finished or not."""

import io
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from orthores.config.identity import Settings
from orthores.errors import InputError
from orthores.scores import Score, Summary, scores_of
from orthores.storage.files import file_checksum, require_keys
from orthores.storage.run_folder import EVENTS_PREFIX, FINISHED, LABEL_KEYS, RunFolder
from orthores.storage.source import Source
from orthores.storage.tables import COLUMNS, read_table

MAX_TABLE_BYTES = 1 << 30

_SHIPPED_POLICIES = "orthores.policies."
_TYPES = {"step": "int64", "value": "float64"}  # the other columns are text


@dataclass
class StoredRun:
    """`status` is that of result.json, or `missing`, `unreadable` or `mismatched`."""

    folder: Path | None  # None for a seed that only other arms have
    seed: int | None
    status: str
    settings: Settings
    result: dict[str, Any] = field(default_factory=dict)
    problems: set[str] = field(default_factory=set)
    scores: tuple[Score, ...] = ()  # the first decides; a run that has not started has none
    code: tuple[int, ...] = ()  # the versions that it ran, as its report numbers them
    sources: tuple[Source, ...] = ()  # that code, with any that the user has declared the same
    shared_hardware: bool = False
    test_sets: dict[str, list[str]] = field(default_factory=dict)  # its study's, with each command
    _intact: dict[str, bool] = field(default_factory=dict, init=False, repr=False)

    @property
    def done(self) -> bool:
        return self.status == "done"

    @property
    def basis(self) -> dict[str, str]:
        """Digests of its validation data, tokenizer and pretrained weights."""
        return self.result["basis"]

    @property
    def code_name(self) -> str:
        return " then ".join(map(str, self.code)) or "unknown"

    @property
    def unit(self) -> str:
        return self.result["unit"]

    @property
    def changes(self) -> list[str]:
        """Sentences on how the run went on with other ranks, batch, length or code."""
        return self.result.get("changes", [])

    @cached_property
    def launches(self) -> list[dict[str, Any]]:
        try:
            return RunFolder(self.folder).read_launches() if self.folder else []
        except InputError:
            return []

    def written_at(self) -> float:
        return RunFolder(self.folder or "").written_at / 1e9

    def drop_times(self) -> None:
        self.shared_hardware = True
        self.result |= dict.fromkeys(["seconds", "seconds_per_step", f"{self.unit}_per_second"])

    def is_intact(self, name: str) -> bool:
        """False, with a problem noted, for a file that the run did not leave like this."""
        expected = self.result.get("files", {}).get(name)
        if self.folder is None or not expected or not (path := self.folder / name).exists():
            return True
        if name not in self._intact:
            try:
                self._intact[name], cause = file_checksum(path) == expected, "is damaged"
            except OSError as error:
                self._intact[name], cause = False, f"cannot be read ({error.strerror})"
            if not self._intact[name]:
                is_events = name.startswith(EVENTS_PREFIX)
                effect = "TensorBoard may show wrong curves" if is_events else "it is left out"
                self.problems.add(f"{path} {cause}, so {effect}")
        return self._intact[name]

    def metrics(self) -> pd.DataFrame:
        for name in self.result.get("files", {}):
            if name.startswith(EVENTS_PREFIX):  # the same curves, which TensorBoard does not check
                self.is_intact(name)
        table = self._table("metrics.csv")
        if self.shared_hardware:
            return table[~table["tag"].str.endswith(("seconds", "_per_second", "/share_of_peak"))]
        return table

    def stream(self) -> pd.DataFrame:
        return self._table("stream.csv")

    def averages_weights(self) -> bool:
        """Lightning's callbacks tell by their names, and any other by the mark that it logged."""
        if not (callbacks := self.settings.get("trainer.callbacks")):
            return False
        named = any(callback["class_path"].endswith("WeightAveraging") for callback in callbacks)
        return named or "stream/before_averaging" in set(self.metrics()["tag"])

    def _table(self, name: str) -> pd.DataFrame:
        if self.folder is None or "settings" not in self.result:
            return _frame(name, b"")
        path, expected = self.folder / name, self.result["files"].get(name)
        try:
            if path.exists() and path.stat().st_size > MAX_TABLE_BYTES:
                raise ValueError(f"larger than the limit of {MAX_TABLE_BYTES >> 30} GiB")
            content = read_table(path, expected, growing=self.status not in FINISHED)
            table = _frame(name, content.csv if content.is_usable else b"")
        except (ValueError, OverflowError, OSError) as error:
            self.problems.add(f"{path} cannot be read, so its curves are left out: {error}")
            return _frame(name, b"")
        if content.problem:
            effect = "" if content.is_usable else ", so its curves are left out"
            self.problems.add(content.problem + effect)
        elif self.done and not expected:  # without a checksum, only a lost end shows
            last, steps = table["step"].max() if len(table) else 0, self.result["steps"]
            if path.exists() and last < steps:
                self.problems.add(f"{path} is cut short: it ends at step {last} of {steps}")
            elif not len(table) and name == "metrics.csv":
                self.problems.add(f"{path} is missing, so its curves are left out")
        return table


def read_run(
    folder: Path,
    *,
    seed: int | None = None,
    planned: Settings | None = None,
    summary: Summary | None = None,
) -> StoredRun:
    path = folder / "result.json"
    try:
        if not path.exists():
            return StoredRun(folder, seed, "missing", planned or Settings())
        result = dict(RunFolder(folder).read_result().entries)
        require_keys(path, result, {"settings": dict, "defaults": dict, "label": dict})
        require_keys(path, result["label"], LABEL_KEYS)
        scores = scores_of(result, summary)
        require_keys(path, result, {scores[0].summary_key: int | float | None})
        seed = result["label"]["seed"]
        return StoredRun(
            folder, seed, result["status"], Settings.stored_in(result), result, scores=scores
        )
    except InputError as error:
        cause = str(error)
    except OSError as error:
        cause = f"{path}: {error.strerror}"
    return StoredRun(folder, seed, "unreadable", planned or Settings(), {"error": cause}, {cause})


def policy_class(settings: dict[str, Any], key: str = "model.policy") -> str:
    """A shipped policy's bare name, or the path of a user's."""
    return str(settings.get(key)).removeprefix(_SHIPPED_POLICIES)


def site_places(sites: Iterable[str]) -> dict[str, tuple[str, int]]:
    """The kind and block of each site named like `blocks.3.mlp`. Each tower has kinds of its own.

    Sites with other names are of no kind, and numbered in the order given.
    """
    places, others = {}, itertools.count()
    for site in dict.fromkeys(sites):
        if match := re.fullmatch(r"(?:(.+)\.)?blocks\.(\d+)\.(\w+)", site):
            places[site] = " ".join(filter(None, (match[1], match[3]))), int(match[2])
        else:
            places[site] = "", next(others)
    return places


def _frame(name: str, content: bytes) -> pd.DataFrame:
    columns = {column: _TYPES.get(column, "str") for column in COLUMNS[name]}
    if not content:
        return pd.DataFrame({column: pd.Series(dtype=kind) for column, kind in columns.items()})
    table = pd.read_csv(
        io.BytesIO(content),
        dtype=columns,
        keep_default_na=False,  # a site may be named "null"
        na_values={"value": ["nan"]},
    )
    return table.drop_duplicates(list(columns)[:-1], keep="last")
