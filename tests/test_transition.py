import numpy as np
import pytest

from orthores.transition import find_transition

STEPS = np.arange(0, 3001, 25)


def hump(steps, peak):
    """t exp(1 - t) is highest at t = 1, where it is 1."""
    return 100 + 100 * (steps / peak) * np.exp(1 - steps / peak)


def noisy(curve, seed, std):
    return curve + np.random.default_rng(seed).normal(0, std, len(curve))


def test_peak_and_fall():
    found = find_transition(STEPS, hump(STEPS, 1000))
    assert found.step == pytest.approx(1000, abs=25)
    assert found.value == pytest.approx(200, rel=2e-3)
    assert found.fall == pytest.approx(1 - (100 + 300 * np.exp(-2)) / 200, abs=5e-3)


def test_early_peak_of_a_long_run_stays_in_place():
    steps = np.arange(0, 100_001, 100)
    found = find_transition(steps, hump(steps, 1000))
    assert found.step == pytest.approx(1000, abs=100)
    assert found.value == pytest.approx(200, rel=5e-3)


@pytest.mark.parametrize("seed", range(10))
def test_noisy_peak(seed):
    found = find_transition(STEPS, noisy(hump(STEPS, 1000), seed, 2))
    assert found.step == pytest.approx(1000, abs=250)
    assert found.fall == pytest.approx(0.297, abs=0.03)


def test_plateau_gives_the_knee_and_no_fall():
    found = find_transition(STEPS, 200 - 100 * np.exp(-STEPS / 300))
    assert found.step == pytest.approx(300 * np.log(10), abs=30)
    assert found.fall == 0


def test_a_slight_fall_after_a_knee_is_still_measured():
    found = find_transition(STEPS, np.interp(STEPS, [0, 1000, 2000, 3000], [100, 200, 200, 198]))
    assert found.step == pytest.approx(900, abs=25)
    assert found.fall == pytest.approx(0.01, abs=1e-3)


@pytest.mark.parametrize("std", [0, 2])
@pytest.mark.parametrize(
    "curve",
    [
        100 + STEPS / 10,
        100 * np.exp(STEPS / 1000),
        100 * np.exp(-STEPS / 1000),
        100 + 0 * STEPS,
        100 + 100 * np.sin(np.pi / 2 * STEPS / 3000),
    ],
    ids=["line", "growth", "decay", "flat", "rises until the rate is zero"],
)
def test_curves_without_a_transition(curve, std):
    assert [find_transition(STEPS, noisy(curve, seed, std)) for seed in range(20)] == [None] * 20


def test_one_spike_is_no_peak():
    curve = 100 - STEPS / 100
    curve[40] = 1e4
    assert find_transition(STEPS, curve) is None


def test_rise_after_a_first_dip():
    curve = np.interp(STEPS, [0, 300, 1200, 2100, 3000], [300, 100, 200, 100, 100])
    found = find_transition(STEPS, curve)
    assert found.step == pytest.approx(1200, abs=25)
    assert found.fall == pytest.approx(0.5, abs=0.02)


def test_units_do_not_matter():
    small, large = (find_transition(STEPS, hump(STEPS, 700) * scale) for scale in (1e-9, 1e9))
    assert (small.step, small.fall) == (large.step, pytest.approx(large.fall))


def test_short_and_diverged_curves():
    assert find_transition([], []) is None
    assert find_transition([0, 1, 2], [1, 5, 1]) is None
    curve = hump(STEPS, 1000)
    curve[-10:] = np.nan
    assert find_transition(STEPS, curve) == find_transition(STEPS[:-10], curve[:-10])


def test_bad_arguments():
    with pytest.raises(ValueError, match="one value per step"):
        find_transition([0, 1], [1.0])
    with pytest.raises(ValueError, match="increase"):
        find_transition([1, 1], [1.0, 2.0])
