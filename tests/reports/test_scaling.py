"""The compute advantage, on a published table and on ladders whose truth is known."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from orthores.errors import InputError
from orthores.reports import compute_advantage

COMPUTE = np.geomspace(1e12, 1e14, 4)


def ladder(ratio, floor=1.0, compute=COMPUTE, noise=((0.0,),)):
    """`noise` is by seed and rung."""
    losses = floor + 60 * (ratio * compute) ** -0.15 + np.asarray(noise)
    rows = [
        (c, y, seed) for seed, own in enumerate(losses) for c, y in zip(compute, own, strict=True)
    ]
    return pd.DataFrame(rows, columns=["compute", "loss", "seed"])


def test_the_table_of_attention_residuals():
    """Table 2 of arXiv 2603.15031, which reports 1.25."""
    compute = 6e15 * np.array([194, 241, 296, 436, 528]) * [38.7, 45.4, 62.1, 87.9, 119.0]
    losses = [1.931, 1.895, 1.829, 1.766, 1.719], [1.909, 1.875, 1.809, 1.746, 1.693]
    found = compute_advantage(
        *(pd.DataFrame({"compute": compute, "loss": y, "seed": 0}) for y in losses)
    )
    assert 1.25 <= found.ratio <= 1.30 and found.low < found.ratio < found.high
    assert found.misfit < 0.004 * found.loss
    assert found.units == "rungs" and found.compute * found.ratio <= compute[-1] * 1.000001


@pytest.mark.parametrize(("ratio", "floor"), [(1.3, 1.0), (0.7, 1.0), (1.3, 0.0)])
def test_exact_laws_come_back(ratio, floor):
    found = compute_advantage(ladder(1, floor), ladder(ratio, floor))
    assert found.ratio == pytest.approx(ratio, rel=1e-3)
    assert vars(found.baseline_law) == pytest.approx(
        {"floor": floor, "scale": 60, "exponent": 0.15}, rel=1e-3, abs=1e-3
    )


@pytest.mark.parametrize("shared", [0, 0.02])
def test_the_interval_holds_its_rate(shared):
    """With noise of each run's own, and with more that a seed has in common across arms."""
    generator, held, trials = np.random.default_rng(0), 0, 200
    for _ in range(trials):
        noise = generator.normal(0, 0.005, (2, 3, 4)) + generator.normal(0, shared, (3, 1))
        found = compute_advantage(ladder(1, noise=noise[0]), ladder(1.2, noise=noise[1]))
        held += found.low < 1.2 < found.high
    assert 0.95 <= held / trials < 1  # the wider of two intervals errs on the safe side


def test_a_rung_off_the_law_shows_as_misfit_or_leaves_no_ratio():
    assert compute_advantage(ladder(1), ladder(1.2)).misfit < 1e-4
    assert 0.01 < compute_advantage(ladder(1), ladder(1.2, noise=[[0, 0, 0.02, 0]])).misfit < 0.02
    with pytest.raises(InputError, match="follow no power law"):
        compute_advantage(ladder(1), ladder(1.2, noise=[[0, 0, 0.1, 0]]))


def test_only_the_runs_that_both_arms_have_count():
    """The arms are equal, and their top rung is off the law that the others follow."""
    whole = ladder(1, compute=10.0 ** np.arange(12, 17), noise=[[0, 0, 0, 0, 0.02]] * 3)
    lacking = whole.query("compute < 1e16").drop(index=[0, 5])
    assert compute_advantage(whole, lacking).ratio == pytest.approx(1)


@pytest.mark.parametrize("bend", [0, 0.01])
def test_equal_arms_with_lost_runs_seldom_get_an_advantage(bend):
    generator, false, given = np.random.default_rng(0), 0, 0
    compute = 10.0 ** np.arange(12, 17)
    for _ in range(100):
        noise = generator.normal(0, 0.005, (2, 3, 5)) + generator.normal(0, bend, 5)
        arms = [ladder(1, compute=compute, noise=own)[generator.random(15) > 0.2] for own in noise]
        with suppress(InputError):
            found = compute_advantage(*arms)
            given += 1
            false += not found.low <= 1 <= found.high
    assert given > 50 and false <= 0.05 * given


def test_times_differ_by_seed_and_so_their_rungs_are_named():
    tables = [ladder(ratio, noise=[[0]] * 3) for ratio in (1, 1.2)]
    timed = [t.assign(rung=t["compute"], compute=t["compute"] * 1.01 ** t["seed"]) for t in tables]
    found = compute_advantage(*timed)
    assert found.ratio == pytest.approx(1.2, rel=0.01)
    with pytest.raises(InputError, match=r"2 shared rung.* too few to tell"):
        compute_advantage(*(t.query("rung < 1e13").drop(columns="rung") for t in timed))


def test_it_says_when_it_cannot_tell_and_extrapolates_only_when_asked():
    with pytest.raises(InputError, match=r"2 shared rung.* too few to tell"):
        compute_advantage(ladder(1), ladder(1.2, compute=COMPUTE[:2]))
    with pytest.raises(InputError, match=r"factor of 1\.01, which is too little to tell"):
        compute_advantage(ladder(1), ladder(1, compute=np.linspace(1e13, 1.01e13, 4)))
    with pytest.raises(InputError, match="does not fall"):
        compute_advantage(ladder(1), ladder(1).assign(loss=[1, 2, 3, 4]))
    with pytest.raises(InputError, match="not a number above 0"):
        compute_advantage(ladder(1), ladder(1).assign(loss=[3, 2, 1, np.nan]))
    with pytest.raises(InputError, match="would be extrapolated"):
        compute_advantage(ladder(1), ladder(1000))
    assert compute_advantage(ladder(1), ladder(1000), compute=1e13).ratio == pytest.approx(
        1000, rel=0.01
    )
