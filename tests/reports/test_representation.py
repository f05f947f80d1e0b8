import tracemalloc

import numpy as np
import pytest
from scipy import stats

from orthores.reports.discovery import read_comparison
from orthores.reports.representation import representation_table
from tests.reports.synthetic import write_run


def measure(root, linear, orthogonal, **options):
    np.save(write_run(root / "l") / "features.npy", linear)
    np.save(write_run(root / "o", "Orthogonal", **options) / "features.npy", orthogonal)
    comparison = read_comparison(root)
    row = representation_table(comparison).rows[-1]
    means = {name: cell.parts["mean"] for name, cell in row.items() if hasattr(cell, "parts")}
    return means, comparison.all_warnings()


def test_against_singular_values_and_gram_matrices(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1100, 6)).astype("float32")
    y = (x @ rng.normal(size=(6, 9)) + rng.normal(size=(1100, 9)) + 1000).astype("float32")
    found, _ = measure(tmp_path, x, y)

    x, y = (a.astype("float64") - a.astype("float64").mean(0) for a in (x, y))
    entropy = stats.entropy(np.linalg.svd(y, compute_uv=False) ** 2)
    k, m = x @ x.T, y @ y.T
    assert found == pytest.approx(
        {
            "Spectral entropy": entropy,
            "Effective rank": np.exp(entropy),
            "Feature std": y.std(0, ddof=1).mean(),
            "CKA with baseline": (k * m).sum() / np.sqrt((k * k).sum() * (m * m).sum()),
        }
    )


def test_three_equal_directions_have_rank_three_and_rotation_keeps_cka(tmp_path):
    x = np.pad(np.vstack([np.eye(3), -np.eye(3)]), ((0, 0), (0, 5)))
    found, _ = measure(tmp_path, x, 7 * x @ stats.ortho_group.rvs(8, random_state=0))
    assert (found["Effective rank"], found["CKA with baseline"]) == pytest.approx((3, 1))


def test_no_cka_between_different_images(tmp_path):
    found, _ = measure(tmp_path, np.eye(4), np.eye(4), settings={"data.fingerprint": "other"})
    assert found["CKA with baseline"] is None


def test_memory_does_not_grow_with_the_images(tmp_path):
    features = np.random.default_rng(0).random((100_000, 32), dtype="float32")
    tracemalloc.start()
    try:
        measure(tmp_path, features, features)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < features.nbytes / 4


@pytest.mark.parametrize(
    "features",
    [np.ones((4, 4)), np.full((4, 4), np.nan), np.zeros(4), np.array([{}]), np.eye(2, 9000)],
    ids=["constant", "nan", "flat", "pickled", "too wide"],
)
def test_unusable_features_are_named(tmp_path, features):
    _, (warning,) = measure(tmp_path, np.eye(4), features)
    assert "o/features.npy is left out" in warning
