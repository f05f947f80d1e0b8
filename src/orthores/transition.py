"""The transition point: where a site's stream norm stops rising.

The paper marks it by eye. The definition here is ours, and docs/method.md states it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["Transition", "find_transition"]

MIN_POINTS = 8
_MIN_RISE = 0.05  # of the top
_MIN_FALL = 0.02  # of the top
_NOISE_MULTIPLE = 5
_PLATEAU_LEVEL = 0.9  # of the rise
# Any curve flattens as the learning rate reaches zero, so a late plateau says nothing.
_LATEST_PLATEAU = 0.5


@dataclass(frozen=True)
class Transition:
    """The end of a curve's rise.

    Attributes:
        step: The step of the peak or, if the curve levels off without one, of the knee.
        value: The smoothed curve at that step.
        fall: The share of the height at the top of the rise that is lost by the last step.
    """

    step: int
    value: float
    fall: float


def find_transition(steps: ArrayLike, values: ArrayLike) -> Transition | None:
    """Where a positive curve peaks or levels off. None if it never rises or is still rising.

    `steps` must increase. Values that are not finite are left out.
    """
    at, curve = np.asarray(steps), np.asarray(values, dtype=np.float64)
    if at.ndim != 1 or at.shape != curve.shape:
        raise ValueError(f"expected one value per step, not shapes {at.shape} and {curve.shape}")
    if np.any(at[1:] <= at[:-1]):
        raise ValueError("steps must increase")
    finite = np.isfinite(curve)
    at, curve = at[finite], curve[finite]
    if len(curve) < MIN_POINTS:
        return None

    smooth, noise = _smooth(curve), _NOISE_MULTIPLE * _noise(curve)
    climbed = smooth - np.minimum.accumulate(smooth)
    top = int(climbed.argmax())
    height, rise = smooth[top], climbed[top]
    if height <= 0 or rise <= max(_MIN_RISE * height, noise):
        return None
    fall = float(1 - smooth[-1] / height)
    if height - smooth[-1] > max(_MIN_FALL * height, noise):
        return Transition(int(at[top]), float(height), fall)
    knee = int(np.argmax(climbed >= _PLATEAU_LEVEL * rise))
    if at[knee] - at[0] > _LATEST_PLATEAU * (at[-1] - at[0]):
        return None
    return Transition(int(at[knee]), float(smooth[knee]), fall)


def _smooth(curve: np.ndarray) -> np.ndarray:
    """A median of three against spikes, then a centred mean."""
    count = len(curve)
    steady = curve.copy()
    steady[1:-1] = np.median([curve[:-2], curve[1:-1], curve[2:]], axis=0)
    index = np.arange(count)
    # Narrow at first, or an early peak of a long run would be flattened and moved.
    reach = np.minimum(index // 10, count // 50)
    low, high = index - reach, np.minimum(index + reach + 1, count)
    sums = np.concatenate([[0.0], np.cumsum(steady)])
    return (sums[high] - sums[low]) / (high - low)


def _noise(curve: np.ndarray) -> float:
    """The standard deviation of independent noise, robustly, from second differences."""
    return float(1.4826 * np.median(np.abs(np.diff(curve, 2))) / np.sqrt(6))
