"""A group's stream statistics, read once for all figures, and the sites chosen from them."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.artist import Artist

from orthores.reports import style
from orthores.reports.comparison import Arm, Group
from orthores.reports.stored_run import site_places
from orthores.reports.style import Sheet
from orthores.reports.transitions import transitions_by_site
from orthores.transition import find_transition

_NOT_DRAWN = ("x_norm", "f_norm", "f_par_norm", "f_perp_norm", "f_norm_sq")
STATISTICS = ("x_norm_sq", "cos")


@dataclass(frozen=True)
class ArmStream:
    """An arm's stream tables, read once for all figures."""

    arm: Arm
    seeds: int
    curves: dict[tuple[str, str], pd.DataFrame]  # by (site, statistic): steps by seeds
    transitions: dict[str, pd.DataFrame]
    averages_weights: bool

    def transition_step(self, site: str) -> int | None:
        """That of the mean over seeds, which is the curve that a figure draws."""
        seeds = self.curves.get((site, "x_norm_sq"))
        point = (
            None if seeds is None else find_transition(seeds.index, seeds.to_numpy().mean(axis=1))
        )
        return point.step if point else None


def read_streams(group: Group, also: Collection[str] = ()) -> list[ArmStream]:
    """`also` names statistics to keep that the report itself does not draw."""
    found, unwanted = [], [name for name in _NOT_DRAWN if name not in also]
    for arm in group.arms:
        if streams := [stream for run in arm.drawn if len(stream := run.stream())]:
            rows = pd.concat([stream.assign(seed=seed) for seed, stream in enumerate(streams)])
            drawn = rows[~rows["statistic"].isin(unwanted)]
            joined: dict[Any, pd.DataFrame] = {
                key: style.aligned(own.pivot(index="step", columns="seed", values="value"))
                for key, own in drawn.groupby(["site", "statistic"], sort=False)
            }
            averages = any(run.averages_weights() for run in arm.drawn)
            transitions = transitions_by_site(streams)
            found.append(ArmStream(arm, len(streams), joined, transitions, averages))
    return found


def last_step(streams: list[ArmStream]) -> int:
    return max(max(c.index, default=0) for s in streams for c in s.curves.values())


def weights_note(streams: list[ArmStream], labels: Mapping[str, str] = {}) -> str:
    """The end of a caption, if some arms' scores and statistics are of different weights."""
    if not (names := [labels.get(s.arm.name, s.arm.name) for s in streams if s.averages_weights]):
        return ""
    return (
        f" In {', '.join(names)}, these values are of the weights being trained, not of their "
        "running average."
    )


@dataclass(frozen=True)
class Sites:
    """What to draw of a group's streams."""

    group: Group
    streams: list[ArmStream]
    names: dict[str, dict[int, str]]  # by kind, then by block
    statistics: Sequence[str] = STATISTICS

    @property
    def blocks(self) -> list[int]:
        return sorted({block for by_block in self.names.values() for block in by_block})

    @property
    def drawn(self) -> list[str]:
        return [site for by_block in self.names.values() for site in by_block.values()]

    @property
    def unit(self) -> str:
        """Sites that are not named after a block are numbered in forward order."""
        return "Block" if all(self.names) else "Block or site" if any(self.names) else "Site"

    def curves(self, stream: ArmStream) -> list[pd.DataFrame]:
        """Those that are drawn of one arm."""
        found = (stream.curves.get(key) for key in itertools.product(self.drawn, self.statistics))
        return [seeds for seeds in found if seeds is not None and len(seeds)]

    def seeds(self, stream: ArmStream) -> int:
        return min((seeds.shape[1] for seeds in self.curves(stream)), default=0)

    def legend(self, sheet: Sheet, notes: Mapping[str, str] = {}) -> list[tuple[Artist, str]]:
        pens = style.arm_pens(self.group)
        return [
            (pens[s.arm.name].handle(), sheet.label(s.arm, n) + notes.get(s.arm.name, ""))
            for s in self.streams
            if (n := self.seeds(s))
        ]

    def caption(self, sheet: Sheet, text: str) -> str:
        seeds = {s.arm.name: n for s in self.streams if (n := self.seeds(s))}
        has_y = any(name.startswith("update_") for name in self.statistics)
        output = " y is the site's output." if has_y else ""
        return (
            f"x is the stream that enters a site, and f the branch output.{output} "
            f"{sheet.seeds_note(self.group.arms, seeds)} {text}"
            f"{weights_note(self.streams, sheet.labels)}"
        )


def site_names(streams: list[ArmStream]) -> dict[str, dict[int, str]]:
    names: dict[str, dict[int, str]] = {}
    for site, (kind, block) in site_places(s for one in streams for s, _ in one.curves).items():
        names.setdefault(kind, {})[block] = site
    return names
