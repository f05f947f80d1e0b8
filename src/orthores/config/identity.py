"""A run's settings, and the one way to say whether two runs are the same."""

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

from orthores.config.layers import BUDGETS, LIMITS

# What the data holds, as against the options that say how to read it.
DATA_CONTENT = ("data.fingerprint", "data.content")
# A run may go on with other values of these, since the global batch stays the same.
BATCH_SHARING = ("plan.world_size", "plan.device_batch", "trainer.sync_batchnorm")
# These are known only once the run's own devices are counted, or its data is open.
OF_THE_DEVICES = (*BATCH_SHARING, "plan.global_batch", "trainer.precision")
OF_THE_DATA = (*DATA_CONTENT, "data.image_size")
LENGTH = (*LIMITS, *BUDGETS)

# Here 1 is one batch or step, and 1.0 is all of them.
_TYPE_COUNTS = ("trainer.limit_", "trainer.val_check_interval", "trainer.overfit_batches")


class Settings(dict[str, Any]):
    """The options that change a run's result, under dotted keys.

    Attributes:
        defaults: Those of them that are at their defaults.
    """

    def __init__(self, values: Mapping[str, Any] = {}, defaults: Mapping[str, Any] = {}) -> None:
        super().__init__(values)
        self.defaults = {
            key: value
            for key, value in values.items()
            if key in defaults and _same(key, value, defaults[key])
        }

    @classmethod
    def stored_in(cls, entries: Mapping[str, Any]) -> "Settings":
        return cls(entries["settings"], entries["defaults"])

    def as_entries(self) -> dict[str, Any]:
        return {"settings": dict(self), "defaults": self.defaults}

    def updated(self, values: Mapping[str, Any]) -> "Settings":
        return Settings({**self, **values}, self.defaults)

    def without(self, keys: Collection[str]) -> "Settings":
        return Settings({k: v for k, v in self.items() if k not in keys}, self.defaults)

    @property
    def digest(self) -> str:
        """It leaves the defaults out, so that adding an option does not change it."""
        text = json.dumps(self.without(self.defaults), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:8]


def diff(old: Settings, new: Settings, ignoring: Collection[str] = ()) -> list[str]:
    """The keys in which two runs differ. They are the same run if there are none.

    An option that only one of them knows was added or removed in between. It makes no difference
    while it is at its default.
    """

    def differs(key: str) -> bool:
        if key in old and key in new:
            return not _same(key, old[key], new[key])
        # Not every run has had all of its data read.
        return key not in old.defaults and key not in new.defaults and key != "data.content"

    return sorted(filter(differs, (old.keys() | new.keys()).difference(ignoring)))


def described_diff(old: Settings, new: Settings, ignoring: Collection[str] = ()) -> list[str]:
    """A line for each key of `diff`."""

    def shown(settings: Settings, key: str) -> str:
        return json.dumps(settings[key]) if key in settings else "its default"

    return [f"{k}: {shown(old, k)} -> {shown(new, k)}" for k in diff(old, new, ignoring)]


def _same(key: str, old: Any, new: Any) -> bool:
    return old == new and (not key.startswith(_TYPE_COUNTS) or type(old) is type(new))
