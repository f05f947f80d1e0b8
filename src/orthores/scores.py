"""What a task is judged by. Runs store their scores' descriptions, and reports read them back."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

from orthores.errors import InputError

if TYPE_CHECKING:
    from torchmetrics import Metric

Summary = Literal["last", "best", "best5"]


@dataclass(frozen=True)
class Score:
    """One figure of a validation, logged as `val/NAME`.

    Attributes:
        name: A key of what the task's `evaluate` returns.
        mode: `min` if lower is better, `max` if higher is.
        label: How tables and figures name it. The default is the name.
        decimals: The digits printed after the point.
        summary: What stands for a whole run: its `last` validation, its `best`, or the mean of
            the five best (`best5`).
        metric: Makes a torchmetrics `Metric`, for a score that is no mean over examples.
    """

    name: str
    mode: Literal["min", "max"]
    label: str = field(default="", kw_only=True)
    decimals: int = field(default=4, kw_only=True)
    summary: Summary = field(default="last", kw_only=True)
    metric: "Callable[[], Metric] | None" = field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        if not self.name.isidentifier() or self.name in ("step", "samples", "epochs"):
            raise InputError(f"{self.name!r} cannot name a score; use a word such as mae")
        if self.mode not in ("min", "max"):
            raise InputError(f"the mode of {self.name} must be min or max, not {self.mode!r}")
        if self.summary not in get_args(Summary):
            raise InputError(f"the summary of {self.name} must be best, best5 or last")
        if hasattr(self.metric, "metric_state") and not isinstance(self.metric, type):
            raise InputError(
                f"the metric of {self.name} must be a class or a function that makes one, such "
                "as partial(MulticlassF1Score, 10), since each evaluation starts a new one"
            )
        object.__setattr__(self, "label", self.label or self.name)

    def description(self) -> dict[str, Any]:
        """What a run stores."""
        return {key: value for key, value in vars(self).items() if key != "metric"}

    @property
    def summary_key(self) -> str:
        """The entry of result.json that stands for the run."""
        return f"val_{self.name}" if self.summary == "last" else f"val_{self.name}_{self.summary}"

    def format(self, value: float) -> str:
        return f"{value:.{self.decimals}f}"

    def beats(self, value: float, other: float) -> bool:
        return value < other if self.mode == "min" else value > other

    def summarise(self, values: Sequence[float]) -> dict[str, float | None]:
        """This score's entries in result.json, from its value at each validation."""
        ranked = sorted(values, reverse=self.mode == "max")
        return {
            f"val_{self.name}": values[-1] if values else None,
            f"val_{self.name}_best": ranked[0] if values else None,
            f"val_{self.name}_best5": statistics.fmean(ranked[:5]) if values else None,
        }


def scores_of(result: Mapping[str, Any], summary: Summary | None = None) -> tuple[Score, ...]:
    """The scores of a run's result.json. The first one decides. A study may give `summary`."""
    chosen = {"summary": summary} if summary else {}
    return tuple(Score(**described | chosen) for described in result["scores"])
