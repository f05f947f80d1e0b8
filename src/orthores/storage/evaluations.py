"""What the scoring commands found for a run's checkpoints, kept in the run's folder."""

import json
import math
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orthores.errors import DamagedFile, InputError
from orthores.scores import Score, scores_of
from orthores.storage.files import checksum, read_record, require_keys, with_checksum, write_json
from orthores.storage.run_folder import RunFolder

EVALUATION_VERSION = 1
BY_CLASS = "/classes"  # ends the name of a finding that has a score for each class
_KEYS = {"checkpoint": str, "run_steps": int, "time": float, "findings": list}


@dataclass(frozen=True)
class Finding:
    """The scores on one held-out set.

    Attributes:
        name: What a report calls the set.
        basis: As a run's, with the digest of this set as `validation`.
    """

    name: str
    basis: dict[str, str]
    scores: tuple[Score, ...]
    values: Mapping[str, float | None]

    def as_result(self) -> dict[str, Any]:
        """In the words of result.json, so that it compares as a validation does."""
        scores = [score.description() | {"summary": "last"} for score in self.scores]
        values = {f"val_{name}": value for name, value in self.values.items()}
        return {"basis": self.basis, "scores": scores, **values}


@dataclass(frozen=True)
class Evaluation:
    """One command on one of a run's checkpoints. Repeating it replaces its file."""

    folder: RunFolder
    checkpoint: str  # last or best
    words: tuple[str, ...]  # of the command, without the checkpoint
    run_steps: int  # the run's, when the command began. Further training outdates the scores.

    @classmethod
    def of(cls, checkpoint: Path, command: str, args: Sequence[str]) -> "Evaluation | None":
        """None unless the checkpoint lies in a run folder. Ask before reading the weights."""
        path = checkpoint.expanduser().resolve()
        folder = RunFolder(path.parent.parent)
        if path not in (folder.last, folder.best) or not (result := folder.trusted_result()):
            return None
        pairs = zip(["", *args], args, strict=False)
        words = [b for a, b in pairs if "--ckpt_path" not in (a, b.partition("=")[0])]
        return cls(folder, path.stem, (command, *words), result.steps)

    @property
    def path(self) -> Path:
        digest = checksum(json.dumps(self.words).encode())[:8]
        return self.folder.evaluations / f"{self.words[0]}-{self.checkpoint}-{digest}.json"

    def keep(self, findings: Sequence[Finding]) -> None:
        content = {
            "format_version": EVALUATION_VERSION,
            "command": self.words,
            "checkpoint": self.checkpoint,
            "run_steps": self.run_steps,
            "time": time.time(),
            "findings": [_stored(finding) for finding in findings],
        }
        try:
            self.path.parent.mkdir(exist_ok=True)
            write_json(self.path, with_checksum(content))
        except OSError as error:
            warnings.warn(f"{self.path}: the scores are not kept: {error.strerror}", stacklevel=2)


def _stored(finding: Finding) -> dict[str, Any]:
    values = {k: v if v is None or math.isfinite(v) else None for k, v in finding.values.items()}
    return vars(finding) | {"scores": [s.description() for s in finding.scores], "values": values}


def read_evaluation(path: Path) -> dict[str, Any]:
    content = read_record(path, EVALUATION_VERSION)
    require_keys(path, content, _KEYS)
    try:
        findings = [Finding(**one | {"scores": scores_of(one)}) for one in content["findings"]]
    except (LookupError, TypeError, InputError) as error:
        raise DamagedFile(f"{path}: is damaged (its scores: {error})") from error
    return content | {"findings": findings}
