"""Which runs' times mean something: those that had their device and their cores to themselves."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from orthores.reports.stored_run import StoredRun

_CLOCK_STEP = 1  # a launch's time is in whole seconds


class _Span(NamedTuple):
    start: float
    end: float
    run: StoredRun
    hardware: dict[str, Any]

    @property
    def threads(self) -> int:
        return self.hardware["threads"] * self.hardware["world_size"]


def drop_shared_times(runs: Sequence[StoredRun]) -> None:
    """A sweep says when its runs share. Runs that were started apart tell by their launches."""
    by_host = defaultdict(list)
    for run in runs:
        if any(launch.get("hardware", {}).get("is_shared") for launch in run.launches):
            run.drop_times()
        for span in _spans(run):
            by_host[span.hardware.get("host")].append(span)
    for spans in by_host.values():
        active: list[_Span] = []
        for span in sorted(spans, key=lambda span: span.start):
            active = [*(one for one in active if one.end > span.start + _CLOCK_STEP), span]
            for one in _sharing(active):
                one.run.drop_times()


def _spans(run: StoredRun) -> Iterator[_Span]:
    """A launch's own length is not recorded, so each may have taken all of the run's time."""
    with suppress(LookupError, TypeError, ValueError):
        starts = [datetime.fromisoformat(launch["time"]).timestamp() for launch in run.launches]
        ended = run.written_at()
        for start, later, launch in zip(starts, [*starts[1:], ended], run.launches, strict=True):
            yield _Span(start, min(start + run.result["seconds"], later), run, launch["hardware"])


def _sharing(active: list[_Span]) -> list[_Span]:
    on_cpu = [span for span in active if not span.hardware.get("gpu")]
    gpus = [span.hardware.get("gpu") for span in active]
    found = [span for span in active if span not in on_cpu and gpus.count(span.hardware["gpu"]) > 1]
    if len(on_cpu) > 1 and sum(span.threads for span in on_cpu) > on_cpu[0].hardware["cpu_cores"]:
        found += on_cpu
    return found


def time_obstacle(runs: Sequence[StoredRun]) -> str:
    """Why the times of these runs cannot be averaged or compared, or nothing."""
    if any(run.shared_hardware for run in runs):
        return "shared a device or core"
    kinds = {
        tuple(launch.get("hardware", {}).get(key) for key in ("device", "threads", "world_size"))
        for run in runs
        for launch in run.launches
    }
    return "ran on unlike hardware" if len(kinds) > 1 else ""
