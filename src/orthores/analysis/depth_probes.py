"""Three probes of how a model uses its depth, after DepthBench (arXiv 2609.32534)."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import combinations
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

from orthores.analysis.removing import REMOVALS, Values, removing
from orthores.errors import InputError
from orthores.reports import style
from orthores.residual.probe import StreamRecorder
from orthores.residual.site import ResidualSite, find_sites
from orthores.training.groups import find_blocks
from orthores.training.scorer import Totals
from orthores.training.task import Task

Evaluate = Callable[[], Mapping[str, Any]]

_TITLES = {
    "angle_to": "Angle between streams, over π",
    "if_skipped": "Change in a block's update\nif an earlier one is skipped",
    "if_swapped": "Change in the loss\nif two blocks trade places",
}


class DepthProbes:
    """Each value is kept under a site, as `PROBE.EARLIER_SITE`. A block goes by its first site."""

    def __init__(self, task: Task) -> None:
        self.task = task
        if "loss" not in (score.name for score in task.scores):
            raise InputError(
                f"--depth_probes needs the score loss, which {type(task).__name__} lacks"
            )
        self._blocks = list(find_blocks(task.net).values())
        self._sums: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._swapped: dict[tuple[str, str], Totals] = defaultdict(lambda: Totals(task.scores))

    def add(self, evaluate: Evaluate) -> None:
        """`evaluate` runs the task on one batch."""
        intact = self._streams(evaluate)
        for (earlier, x), (later, y) in combinations(intact.entering.items(), 2):
            if x.shape == y.shape:
                cosines = functional.cosine_similarity(x, y).clamp(-1, 1)
                self._add_tokens(later, f"angle_to.{earlier}", cosines.acos() / math.pi)
        blocks = sorted(map(intact.calls_of, self._blocks), key=intact.place)
        for index, skipped in enumerate(blocks[:-1]):
            with ExitStack() as hooks:
                for call in skipped:
                    hooks.enter_context(removing(self.task.net, call, REMOVALS["without_branch"]))
                edited = self._streams(evaluate)
            for calls in blocks[index + 1 :]:
                update = intact.update_of(calls)
                change = (edited.update_of(calls) - update).norm(dim=1) / update.norm(dim=1)
                self._add_tokens(calls[0], f"if_skipped.{skipped[0]}", change[change.isfinite()])
        for pair in combinations(self._blocks, 2):
            states = [_state_without_rules(block) for block in pair]
            if [t.shape for t in states[0]] == [t.shape for t in states[1]]:
                first, second = sorted(map(intact.calls_of, pair), key=intact.place)
                with _swapped(*states):
                    self._swapped[second[0], first[0]].add(evaluate(), self.task.device)

    def values(self, loss: float) -> Values:
        """`loss` is that of the whole model."""
        found: Values = defaultdict(dict)
        for (call, name), (total, count) in self._sums.items():
            found[call][name] = total / (count or math.nan)
        for (call, earlier), totals in self._swapped.items():
            swapped = self.task.summarise(totals.finish()[0])["loss"]
            found[call][f"if_swapped.{earlier}"] = (swapped - loss) / loss
        return found

    def _streams(self, evaluate: Evaluate) -> "_Streams":
        streams = _Streams()
        with streams.watching(self.task.net):
            evaluate()
        return streams

    def _add_tokens(self, call: str, name: str, values: Tensor) -> None:
        self._sums[call, name][0] += values.sum().item()
        self._sums[call, name][1] += len(values)


class _Streams(StreamRecorder):
    """The stream before and after each site in one pass, with a row for each real token."""

    def __init__(self) -> None:
        super().__init__()
        self.entering: dict[str, Tensor] = {}
        self.leaving: dict[str, Tensor] = {}

    def add_state(self, call: str, x: Tensor, readings: dict[str, Tensor], real: Tensor) -> None:
        self.entering[call], self._real = x[real], real

    def _leave(self, site: ResidualSite, args: tuple[Tensor, ...], y: Tensor) -> None:
        super()._leave(site, args, y)
        self.leaving[self._name(site)] = y.movedim(site.info.feature_dim, -1)[self._real].float()

    def calls_of(self, block: nn.Module) -> list[str]:
        names = {site.info.name for site in find_sites(block)}
        return [call for call in self.entering if call in names]

    def place(self, calls: list[str]) -> int:
        return list(self.entering).index(calls[0])

    def update_of(self, calls: list[str]) -> Tensor:
        return sum((self.leaving[call] - self.entering[call] for call in calls), torch.zeros(()))


def _state_without_rules(block: nn.Module) -> list[Tensor]:
    """A rule's parameters stay in place, as they belong to a position."""
    of_rules = {id(t) for site in find_sites(block) for t in (*site.parameters(), *site.buffers())}
    return [t for t in (*block.parameters(), *block.buffers()) if id(t) not in of_rules]


@contextmanager
def _swapped(first: list[Tensor], second: list[Tensor]) -> Iterator[None]:
    def swap() -> None:
        for one, other in zip(first, second, strict=True):
            one.data, other.data = other.data, one.data

    swap()
    try:
        yield
    finally:
        swap()


def probes_figure(arms: Mapping[str, Sequence[Values]]) -> Figure:
    """A row for each arm, with the means over its seeds. A probe has one scale for all arms."""
    figure = Figure((10, 3 * len(arms)), layout="constrained")
    grid = figure.subplots(len(arms), len(_TITLES), squeeze=False)
    for column, (probe, title) in zip(grid.T, _TITLES.items(), strict=True):
        tables = [_mean_table(seeds, probe) for seeds in arms.values()]
        values = [value for table in tables for value in table.stack().dropna()]
        limits = {"vmin": min([0, *values]), "vmax": max(values, default=1)}
        for axes, table in zip(column, tables, strict=True):
            entries = table.to_numpy(float)
            picture = axes.imshow(entries, aspect="auto", **limits) if table.size else None
            unit = "site" if probe == "angle_to" else "block"
            axes.set(xlabel=f"Later {unit}", ylabel=f"Earlier {unit}")
            axes.locator_params(integer=True)
            axes.grid(False)
        column[0].set_title(title)
        if picture:
            figure.colorbar(picture, ax=column, shrink=0.8)
    for axes, label in zip(grid[:, 0], arms, strict=True):
        axes.set_ylabel(f"{style.plain(label, 40)}\n{axes.get_ylabel()}")
    return figure


def _mean_table(seeds: Sequence[Values], probe: str) -> pd.DataFrame:
    """Square, with a row for each earlier site and a column for each later one."""
    mean = pd.concat(map(pd.DataFrame, seeds)).groupby(level=0).mean()
    table = mean[mean.index.str.startswith(f"{probe}.")].dropna(axis=1, how="all")
    table.index = table.index.str.removeprefix(f"{probe}.")
    order = [site for site in seeds[0] if site in table.index or site in table.columns]
    return table.reindex(index=order, columns=order)
