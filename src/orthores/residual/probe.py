"""Stream statistics from a side pass, so that the training graph holds no logging code."""

import itertools
import math
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orthores.residual.policy import SiteInfo
from orthores.residual.site import ResidualSite, find_sites
from orthores.residual.statistics import Statistic, basic_statistics, by_name, evaluate
from orthores.residual.update import State, Update

CLASS_PARTS, CAUSAL_PARTS = ("cls", "patches"), ("first", "others")
WEIGHTS = "weights_"  # before the names of an `Update`'s readings
BASIC_BY_PART = ("cos", "x_norm_sq")  # Figure 3's. All nine would triple the logs.
LATER_CALL = r"\.call\d+"  # after a site's name, from its second call in a pass


def measure_stream(
    model: nn.Module,
    inputs: Any,
    *,
    statistics: Iterable[str | Statistic] = (),
    class_token_apart: bool = False,
) -> dict[str, dict[str, float]]:
    """Run one batch in eval mode and return `{site: {statistic: value}}` in forward order.

    Statistics are taken per token or pixel from the raw branch output, in float32, and then
    averaged. It warns if one token dominates a mean. A site that runs again is also given as
    `SITE.call2`, and so on. The model's modes and buffers and torch's random state are left as
    they were.

    Where a rule carries more than one stream, `x` and `y` are its `Update.stream` before and after
    the site, and each entry of its `readings` is given too, such as `weights_mix.0.1`.

    Args:
        model: Any module that holds residual sites.
        inputs: A tensor, a tuple of positional arguments or a mapping of keyword arguments.
            Tokens that a mapping's `attention_mask` marks as padding are left out, or in a
            decoder beside an encoder those that its `decoder_attention_mask` marks.
        statistics: Functions of `(x, f, y)`, or their import paths, to measure beside the nine
            basic statistics. `orthores.statistics` has some.
        class_token_apart: For `cos`, `x_norm_sq` and each of `statistics`, also give `NAME.cls`
            and `NAME.patches` at sites with class tokens, or `NAME.first` and `NAME.others` at
            causal ones.
    """
    recorder = StreamRecorder(statistics, apart=class_token_apart)
    means = recorder.measure(model, inputs)
    if caveat := recorder.caveat():
        warnings.warn(caveat, stacklevel=2)
    return means


@contextmanager
def naming_calls(model: nn.Module) -> Iterator[Callable[[ResidualSite], str]]:
    """Gives a function from a site to the name of its current call, for hooks added within."""
    calls: Counter[ResidualSite] = Counter()

    def count(site: ResidualSite, *_: object) -> None:
        calls[site] += 1

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(lambda *_: calls.clear()))
        for site in find_sites(model):
            called_first = site.update if site.runs_branch else site
            hooks.enter_context(called_first.register_forward_pre_hook(partial(count, site)))
        yield lambda site: site.info.name + (f".call{calls[site]}" if calls[site] > 1 else "")


def site_of(call: str) -> str:
    return re.sub(f"{LATER_CALL}$", "", call)


def stream_and_branch(args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """From a site's arguments, as a hook gets them."""
    given = dict(zip("xf", args, strict=False)) | kwargs
    return given["x"], given["f"]


class StreamRecorder:
    """Each statistic's mean over the tokens of all the passes that it has watched."""

    def __init__(self, statistics: Iterable[str | Statistic] = (), *, apart: bool = False) -> None:
        self.further, self.apart = by_name(statistics), apart
        self._sums: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._counts: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._dominated: dict[str, str] = {}
        self._keywords: Mapping[str, Any] = {}
        self._entered: dict[ResidualSite, list[Tensor]] = {}
        self._readings: dict[str, Tensor] = {}

    def measure(self, model: nn.Module, inputs: Any) -> dict[str, dict[str, float]]:
        with self.watching(model), side_pass(model):
            call_model(model, inputs)
        return self.means()

    def means(self) -> dict[str, dict[str, float]]:
        return {
            call: {name: sums[name] / (n or math.nan) for name, n in self._counts[call].items()}
            for call, sums in self._sums.items()
        }

    def caveat(self) -> str | None:
        if not self._dominated:
            return None
        call, name = max(self._dominated.items(), key=lambda found: found[1] == "x_norm_sq")
        return (
            f"one token dominates the mean {name} at {call} ({len(self._dominated)} of "
            f"{len(self._sums)} sites have such a mean), so that mean is not typical of any "
            "token; a first or class token can be read apart, as in x_norm_sq.first and "
            "x_norm_sq.others"
        )

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            self._name = hooks.enter_context(naming_calls(model))
            hooks.enter_context(model.register_forward_pre_hook(self.begin, with_kwargs=True))
            for site in find_sites(model):
                hooks.enter_context(site.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(site.register_forward_hook(self._leave))
                if site.runs_branch:
                    hook = partial(self._read_weights, site.info)
                    hooks.enter_context(site.update.register_forward_hook(hook))
            yield

    def begin(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._keywords = kwargs

    def _enter(self, site: ResidualSite, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        # Copies, because a rule may write its result into x or f.
        given = stream_and_branch(args, kwargs)
        self._entered[site] = [tensor.to(torch.float32, copy=True) for tensor in given]

    def _read_weights(
        self, site: SiteInfo, update: Update, args: tuple[Any, ...], after: State
    ) -> None:
        of_head = update.head_readings(after) if site.is_last else {}
        self._readings = update.readings(args[0]) | of_head

    def _leave(self, site: ResidualSite, args: tuple[Tensor, ...], y: Tensor) -> None:
        (x, f), readings, self._readings = self._entered.pop(site), self._readings, {}
        call, dim = self._name(site), site.info.feature_dim
        values = basic_statistics(x, f, dim)
        if self.further:
            x, f, y = (tensor.float().movedim(dim, -1).contiguous() for tensor in (x, f, y))
            values |= {name: evaluate(function, x, f, y) for name, function in self.further.items()}
        real = torch.ones_like(values["cos"], dtype=torch.bool)
        mask = self._keywords.get(site.info.padding_mask or "")
        if mask is not None and dim == -1 and mask.shape == real.shape:
            real = mask.to(real.device).bool()
        self.add(call, values, real)
        if self.apart:
            for part, tokens in _parts(site.info, real).items():
                names = *BASIC_BY_PART, *self.further
                self.add(call, {f"{name}.{part}": values[name] for name in names}, tokens)
        for name in "x_norm_sq", "f_norm_sq":
            if call not in self._dominated and _is_dominated(values[name], real):
                self._dominated[call] = name
        self.add_state(call, x if self.further else x.movedim(dim, -1), readings, real)

    def add_state(self, call: str, x: Tensor, readings: dict[str, Tensor], real: Tensor) -> None:
        """`x` has the features last, and `real` is False for padding."""
        for name, weights in readings.items():
            sums = torch.atleast_1d(weights.float().sum((0, 1)))
            places = itertools.product(*map(range, sums.shape))
            entries = [".".join([WEIGHTS + name, *map(str, place)]) for place in places]
            self._add_sums(call, entries, sums.flatten().tolist(), math.prod(weights.shape[:2]))

    def add(self, call: str, values: dict[str, Tensor], tokens: Tensor) -> None:
        """`values` has one for each token, and `tokens` marks those that count."""
        rows = torch.stack([*values.values(), torch.ones_like(tokens, dtype=torch.float32)])
        *sums, count = rows.where(tokens, 0).reshape(len(rows), -1).sum(1).tolist()
        self._add_sums(call, values, sums, count)

    def _add_sums(self, call: str, names: Iterable[str], sums: list[float], count: float) -> None:
        for name, total in zip(names, sums, strict=True):
            self._sums[call][name] += total
            self._counts[call][name] += count


def _parts(site: SiteInfo, real: Tensor) -> dict[str, Tensor]:
    if real.ndim == 2 and 0 < site.prefix_tokens < real.shape[1]:
        names, leading = CLASS_PARTS, torch.arange(real.shape[1], device=real.device)
        leading = leading < site.prefix_tokens
    elif real.ndim == 2 and site.causal and site.feature_dim == -1 and real.shape[1] > 1:
        names, leading = CAUSAL_PARTS, real.cumsum(1) == 1  # padding may come before it
    else:
        return {}
    return dict(zip(names, (real & leading, real & ~leading), strict=True))


def _is_dominated(squares: Tensor, real: Tensor) -> bool:
    """Whether each example's largest token is ten times the others, and adds half to their sum."""
    rows = torch.atleast_2d(squares.where(real, 0)).flatten(1)
    top, total, count = torch.stack([rows.amax(1).sum(), rows.sum(), real.sum().to(rows)]).tolist()
    rest, others = total - top, count - len(rows)
    return top > rest / 2 and top * others > 10 * rest * len(rows)


def call_model(model: Callable[..., Any], inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


@contextmanager
def side_pass(model: nn.Module) -> Iterator[None]:
    """Eval mode, eager and without gradients, leaving no trace on the model or the generators."""
    modes = {module: module.training for module in model.modules()}
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng(devices=gpus))
        # A compiled graph ignores hooks added later. Without dynamo loaded nothing is compiled.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            model.eval()
            yield
        finally:
            for module, training in modes.items():
                module.training = training
