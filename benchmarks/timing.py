"""Paired timing for noisy machines: one process, interleaved, after warm-up."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

_WARM_UP_CALLS = 3


@dataclass(frozen=True)
class Ratio:
    """The median of paired ratios, with their first and third quartiles."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, ratios: list[float]) -> "Ratio":
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return cls(median, low, high)

    def inverse(self) -> "Ratio":
        return Ratio(1 / self.median, 1 / self.high, 1 / self.low)

    def __str__(self) -> str:
        return f"{self.median:.3f}x ({self.low:.3f} to {self.high:.3f})"


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def compare(
    candidate: Callable[[], object],
    baseline: Callable[[], object],
    *,
    device: torch.device,
    rounds: int,
) -> Ratio:
    """The candidate's time over the baseline's."""
    for _ in range(_WARM_UP_CALLS):
        candidate()
        baseline()
    ratios = []
    for index in range(rounds):
        # Alternate who goes first, so that neither always inherits the other's caches.
        order = (candidate, baseline) if index % 2 else (baseline, candidate)
        taken = {work: seconds(work, device) for work in order}
        ratios.append(taken[candidate] / taken[baseline])
    return Ratio.of(ratios)


Row = tuple[str, object]


def run_from_command_line(*measures: Callable[[torch.device], Iterable[Row]]) -> None:
    parser = argparse.ArgumentParser()
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=torch.device, default=default)
    names = [measure.__name__ for measure in measures]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    print(f"torch {torch.__version__} on {options.device}, {torch.get_num_threads()} threads")
    for measure in measures:
        if measure.__name__ in options.only:
            for name, figure in measure(options.device):
                print(f"{name}: {figure}", flush=True)
