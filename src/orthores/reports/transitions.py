"""Transition points per site, and their spread over seeds."""

from dataclasses import astuple

import numpy as np
import pandas as pd

from orthores.reports.comparison import Arm, Group
from orthores.reports.table import Cell, Table, mean_and_std
from orthores.transition import MIN_POINTS, find_transition


def site_transitions(stream: pd.DataFrame) -> pd.DataFrame:
    """One run's transition points, in forward order; NaN where a site has none."""
    rows = []
    for site, curve in stream[stream["statistic"] == "x_norm_sq"].groupby("site", sort=False):
        curve = curve.sort_values("step")
        found = find_transition(curve["step"], curve["value"])
        rows.append((site, *(astuple(found) if found else [np.nan] * 3)))
    return pd.DataFrame(rows, columns=["site", "step", "value", "fall"])


def transitions_by_site(streams: list[pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """A row per seed for each site."""
    tables = [
        table.assign(too_short=stream["step"].nunique() < MIN_POINTS)
        for stream in streams
        if len(table := site_transitions(stream))
    ]
    return dict(list(pd.concat(tables).groupby("site", sort=False))) if tables else {}


def transition_table(
    name: str, group: Group, found: list[tuple[Arm, dict[str, pd.DataFrame]]]
) -> Table:
    rows: list[dict[str, Cell]] = []
    for site in dict.fromkeys(site for _, sites in found for site in sites):
        for arm, sites in found:
            if site in sites:
                hits = sites[site].dropna()
                none = "too few points" if sites[site]["too_short"].all() else "none"
                rows.append(
                    {
                        "Site": site,
                        "Arm": f"{arm.name} ({arm.caveat})" if arm.caveat else arm.name,
                        "Seeds with one": f"{len(hits)} of {len(sites[site])}",
                        "Step": mean_and_std(hits["step"], ".0f", empty=none),
                        "Fall (%)": mean_and_std(100 * hits["fall"], ".1f"),
                    }
                )
    return Table(
        name,
        f"Transition points{group.name and ': '}{group.name}",
        "The transition point is the step at which the smoothed squared stream norm peaks or "
        "levels off. The fall is the share of its height at the top of that rise that the norm "
        "has lost by the end. Cells are mean ± standard deviation over the seeds that have one.",
        rows,
    )
