"""Runs as DataFrames."""

from collections.abc import Callable
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from warnings import warn

import pandas as pd

from orthores.reports.comparison import Comparison
from orthores.reports.discovery import read_comparison
from orthores.reports.stored_run import StoredRun
from orthores.reports.transitions import site_transitions
from orthores.reports.verdict import Verdict, verdicts
from orthores.scores import scores_of
from orthores.storage.upgrades import upgraded_result


class Runs:
    """The runs under a folder, from `load_runs`.

    Every table starts with the columns group, arm and seed, and is read when first used.
    """

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._runs = [
            ({"group": group.name, "arm": arm.name, "seed": run.seed}, run)
            for group, arm in comparison.arms()
            for run in arm.runs
        ]

    @cached_property
    def results(self) -> pd.DataFrame:
        """A row per run, missing ones too: status, folder, scores, then every setting."""
        columns = _result_columns([run for _, run in self._runs])
        return pd.DataFrame(
            names
            | {"status": run.status, "folder": run.folder and str(run.folder)}
            | {"code": run.code_name}
            | {column: run.result.get(column) for column in columns}
            | run.settings
            for names, run in self._runs
        )

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        """The rows of verdict.json. This table has no column for the seed."""
        columns = [part.name for part in fields(Verdict)]
        return pd.DataFrame(map(asdict, verdicts(self._comparison)), columns=columns)

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """step, tag, value: the loss, the scores, the learning rate and the clock."""
        return self._stack(StoredRun.metrics)

    @cached_property
    def stream(self) -> pd.DataFrame:
        """step, site, statistic, value: the statistics and the policy's learned parameters."""
        return self._stack(StoredRun.stream)

    @cached_property
    def transitions(self) -> pd.DataFrame:
        """site, step, value, fall: each site's transition point, or NaN where it has none."""
        return self._stack(lambda run: site_transitions(run.stream()))

    def _stack(self, read: Callable[[StoredRun], pd.DataFrame]) -> pd.DataFrame:
        tables = []
        for names, run in self._runs:
            known = set(run.problems)
            table = read(run)
            tables.append(table.assign(**names)[[*names, *table.columns]])
            for problem in run.problems - known:
                warn(problem, stacklevel=4)
        return pd.concat([t for t in tables if len(t)] or tables[:1], ignore_index=True)


def _result_columns(runs: list[StoredRun]) -> list[str]:
    results = [run.result for run in runs if run.scores] or [upgraded_result({"format_version": 1})]
    scores = [key for result in results for s in scores_of(result) for key in s.summarise([])]
    speeds = [f"{result['unit']}_per_second" for result in results]
    return list(
        dict.fromkeys(
            ["steps", "total_steps", *scores, "seconds", *speeds, "parameters", "flops", "error"]
        )
    )


def load_runs(folder: str | Path) -> Runs:
    """Read a sweep, a folder of runs or one run, finished or not.

    Whatever a report would warn of, such as arms with unequal settings, is a Python warning here.
    """
    comparison = read_comparison(Path(folder).expanduser())
    for warning in comparison.all_warnings():
        warn(warning, stacklevel=2)
    return Runs(comparison)
