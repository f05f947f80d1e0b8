"""Measures of the final features that each run stored, read in chunks."""

from collections.abc import Iterator

import numpy as np

from orthores.reports.comparability import VALIDATION, unlike
from orthores.reports.comparison import Comparison, Group
from orthores.reports.stored_run import StoredRun
from orthores.reports.table import Cell, Table, mean_and_std

MAX_WIDTH = 8192  # a covariance of 512 MiB

_CHUNK_ROWS = 1024


def covariance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between the columns of [n, width] arrays, in float64, without a whole copy of either."""
    mean_a, mean_b = a.mean(axis=0, dtype=np.float64), b.mean(axis=0, dtype=np.float64)
    total = np.zeros((a.shape[1], b.shape[1]))
    for start in range(0, len(a), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        total += (a[rows] - mean_a).T @ (b[rows] - mean_b)
    return total / (len(a) - 1)


def spectral_entropy(covariance: np.ndarray) -> float:
    """In nats, of the eigenvalues scaled to sum to 1. The effective rank is its exponential."""
    eigenvalues = np.linalg.eigvalsh(covariance)
    shares = eigenvalues[eigenvalues > 0] / eigenvalues[eigenvalues > 0].sum()
    return float(-(shares * np.log(shares)).sum())


def linear_cka(cross: np.ndarray, own_norm: float, other_norm: float) -> float:
    """From the cross-covariance and the Frobenius norms of the two covariances."""
    return float(np.linalg.norm(cross) ** 2 / (own_norm * other_norm))


def representation_table(comparison: Comparison) -> Table:
    caption = (
        "The features are the input of the last layer, on up to 10,000 validation examples. The "
        "spectral entropy H, in nats, is the entropy of their covariance's normalised "
        "eigenvalues. The effective rank is exp(H). CKA is linear, against the baseline's run "
        "with the same seed."
    )
    rows = [row for group in comparison.groups for row in _rows(group)]
    return Table("representation", "Final features", caption, rows)


def _rows(group: Group) -> Iterator[dict[str, Cell]]:
    references: dict[int | None, tuple[StoredRun, np.ndarray, float]] = {}
    rows = {}
    for arm in sorted(group.arms, key=lambda arm: arm is not group.baseline):
        entropies, spreads, similarities = [], [], []
        for run in arm.done:
            if (measured := _measure(run)) is None:
                continue
            features, own = measured
            entropies.append(spectral_entropy(own))
            spreads.append(float(np.sqrt(own.diagonal()).mean()))
            norm = float(np.linalg.norm(own))
            if arm is group.baseline:
                references[run.seed] = run, features, norm
            elif run.seed in references:
                other, other_features, other_norm = references[run.seed]
                if len(features) == len(other_features) and VALIDATION not in unlike(run, other):
                    cross = covariance(features, other_features)
                    similarities.append(linear_cka(cross, norm, other_norm))
        if entropies:
            rows[arm.name] = {
                "Setting": group.name,
                "Arm": arm.name,
                "n": len(entropies),
                "Effective rank": mean_and_std(np.exp(entropies)),
                "Spectral entropy": mean_and_std(entropies, ".3f"),
                "Feature std": mean_and_std(spreads, ".3f"),
                "CKA with baseline": mean_and_std(similarities, ".3f"),
            }
    return (rows[arm.name] for arm in group.arms if arm.name in rows)  # type: ignore[misc]


def _measure(run: StoredRun) -> tuple[np.ndarray, np.ndarray] | None:
    """The features, still on disk, and their covariance."""
    if run.folder is None or not (path := run.folder / "features.npy").exists():
        return None
    if not run.is_intact(path.name):
        return None
    try:
        features = np.lib.format.open_memmap(path, mode="r")
        if features.ndim != 2 or len(features) < 2 or features.dtype.kind != "f":
            raise ValueError(f"expected floats of shape [examples, width], not {features.shape}")
        if features.shape[1] > MAX_WIDTH:
            raise ValueError(f"wider than the limit of {MAX_WIDTH}")
        with np.errstate(invalid="ignore"):
            own = covariance(features, features)
        if not (np.isfinite(own).all() and own.any()):
            raise ValueError("the features are constant or not finite")
    except (ValueError, OSError, EOFError) as error:
        run.problems.add(f"{path} is left out: {error}")
        return None
    return features, own
