"""The passes of an inspection, which a callback makes on each batch of a validation."""

import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.autograd.functional import jvp, vjp
from torch.autograd.graph import get_gradient_edge
from tqdm import tqdm

from orthores.analysis.depth_probes import DepthProbes
from orthores.analysis.lens import read_by_head
from orthores.analysis.removing import REMOVALS, Values, removing
from orthores.errors import one_line
from orthores.reports.representation import MAX_WIDTH, spectral_entropy
from orthores.residual.probe import StreamRecorder, naming_calls, side_pass, stream_and_branch
from orthores.residual.site import ResidualSite, find_sites
from orthores.residual.statistics import SHIPPED, Statistic
from orthores.residual.update import State, Update
from orthores.retrofitting.values import map_tensors, tensors_in
from orthores.scores import Score
from orthores.seeds import fixed_randomness
from orthores.training.scorer import Totals
from orthores.training.task import Task, fixed_inputs


class Inspection(Callback):
    """Keeps sums alone, so that memory does not grow with the examples."""

    def __init__(
        self, task: Task, score: Score, statistics: Iterable[str | Statistic], depth_probes: bool
    ) -> None:
        self.task, self.score = task, score
        self._probes = DepthProbes(task) if depth_probes else None
        self._stream = _WholeStream([*SHIPPED, *statistics])
        self._intact = Totals(task.scores)
        self._edited: dict[tuple[str, str], Totals] = defaultdict(lambda: Totals(task.scores))
        self._gradients: dict[str, float] | None = defaultdict(float)  # sums of squares

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.task.net.requires_grad_()  # or no gradient would reach a frozen network's stream
        batches, interval = sum(trainer.num_val_batches), 0.1 if sys.stderr.isatty() else 30
        form = "{l_bar}{bar}| {elapsed}<{remaining}"
        self._bar = tqdm(desc="Inspecting", total=batches, mininterval=interval, bar_format=form)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._bar.close()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        task, net, device = self.task, self.task.net, self.task.device

        def call_task(method: Callable[[Any], Any]) -> Any:
            with fixed_randomness("val", batch_idx, 0, device=device):  # a validation's draws
                return method(apply_to_collection(batch, Tensor, Tensor.clone, allow_frozen=True))

        evaluate = partial(call_task, task.evaluate)
        with side_pass(task):
            with self._stream.watching(net):
                self._intact.add(evaluate(), device)
            for call, values in read_by_head(net, evaluate):
                self._edited[call, "lens"].add(values, device)
            self._add_gradients(partial(call_task, partial(type(task).loss, task)), batch)
            if self._probes:
                self._probes.add(evaluate)
            calls = list(self._stream.means())
            for done, call in enumerate(calls, 1):
                for name, removal in REMOVALS.items():
                    with removing(net, call, removal):
                        self._edited[call, name].add(evaluate(), device)
                self._bar.update(batch_idx + done / len(calls) - self._bar.n)

    def _add_gradients(self, loss: Callable[[], Tensor], batch: Any) -> None:
        if self._gradients is None:
            return
        size = extract_batch_size(fixed_inputs(self.task, batch))
        try:
            for call, gradient in _stream_gradients(self.task.net, loss):
                # Times the size, the gradient of a batch's mean is that of each example's own loss.
                self._gradients[call] += (size * gradient.norm().item()) ** 2
        except RuntimeError as error:  # also if the task has no `loss`
            warnings.warn(f"grad_norm is left out: {one_line(error)}", stacklevel=1)
            self._gradients = None

    def values(self) -> Values:
        """After the validation."""
        intact, validated = self._score(self._intact), self.task.last_scores
        if not math.isclose(intact, validated[self.score.name], rel_tol=1e-4, abs_tol=1e-6):
            warnings.warn(
                f"these scores come from the task's evaluate, which gives {self.score.name} "
                f"{intact:g} where its validation_step gives {validated[self.score.name]:g}",
                stacklevel=1,
            )
        if caveat := self._stream.caveat():
            warnings.warn(caveat, stacklevel=1)
        statistics = self._stream.means()
        found = {call: {"score": intact} for call in statistics}
        for (call, name), totals in self._edited.items():
            if totals.batches == self._intact.batches:  # or it would be of other examples
                found[call][name] = self._score(totals)
        for call, squares in (self._gradients or {}).items():
            if call in found:
                found[call]["grad_norm"] = math.sqrt(squares / validated["samples"])
        probed = self._probes.values(validated["loss"]) if self._probes else {}
        return {
            call: own | self._stream.extent(call) | statistics[call] | probed.get(call, {})
            for call, own in found.items()
        }

    def _score(self, totals: Totals) -> float:
        return float(self.task.summarise(totals.finish()[0])[self.score.name])


def _stream_gradients(net: nn.Module, loss: Callable[[], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The gradient at the stream that enters each site, from one backward pass."""
    entered: list[tuple[str, Update, State, list[Any]]] = []

    def note(site: Any, state: State) -> None:
        if all(part.requires_grad for part in tensors_in(state)):
            edges = [get_gradient_edge(part) for part in tensors_in(state)]
            entered.append((name_of(site), site.carrier, state, edges))

    def note_state(site: ResidualSite, update: Update, args: Any) -> Any:
        state = map_tensors(Tensor.clone, args[0])  # earlier sites have read some of its parts
        note(site, state)
        return state, *args[1:]

    def tracked(tensor: Tensor) -> Tensor:  # the first stream may be the input itself
        return (
            tensor + tensor.new_zeros((), requires_grad=True)
            if tensor.is_floating_point()
            else tensor
        )

    with ExitStack() as hooks, torch.enable_grad():
        name_of = hooks.enter_context(naming_calls(net))
        hooks.enter_context(net.register_forward_pre_hook(lambda _, a: map_tensors(tracked, a)))
        for site in find_sites(net):
            hooks.enter_context(
                site.update.register_forward_pre_hook(partial(note_state, site))
                if site.runs_branch
                else site.register_forward_pre_hook(
                    lambda own, *given: note(own, stream_and_branch(*given)[0]), with_kwargs=True
                )
            )
        value, calls = loss(), list(entered)  # recomputation would add to them
        edges = [edge for *_, own in calls for edge in own]
        gradients = iter(torch.autograd.grad(value, edges, allow_unused=True))
    for call, update, state, _ in calls:
        pairs = zip(tensors_in(state), gradients, strict=False)
        own = tuple(torch.zeros_like(part) if found is None else found for part, found in pairs)
        yield call, _at_stream(update, state, own)


def _at_stream(update: Update, state: State, gradients: tuple[Tensor, ...]) -> Tensor:
    """The gradient for the smallest change of the state that moves the stream.

    It is the sum over streams whose mean is the stream, and the mean over parts whose sum is. The
    norm over the whole state would instead depend on how many parts a rule has.
    """

    def stream(*parts: Tensor) -> Tensor:
        return update.stream(parts[0] if isinstance(state, Tensor) else parts)

    parts = tuple(part.detach() for part in tensors_in(state))
    shares = vjp(stream, parts, torch.ones_like(stream(*parts)))[1]
    return jvp(stream, parts, gradients)[1] / jvp(stream, parts, shares)[1]


class _WholeStream(StreamRecorder):
    """Adds what is no mean over tokens, and what builds up from site to site."""

    def __init__(self, statistics: Iterable[str | Statistic]) -> None:
        super().__init__(statistics, apart=True)
        self._largest: dict[str, Tensor] = {}
        self._origins: dict[str, Tensor] = {}
        self._moments: dict[str, Tensor] = {}
        self._product: Tensor | None = None

    def begin(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        super().begin(model, args, kwargs)
        self._product = None

    def add_state(self, call: str, x: Tensor, readings: dict[str, Tensor], real: Tensor) -> None:
        super().add_state(call, x, readings, real)
        tokens = x[real]
        largest = tokens.abs().max()
        self._largest[call] = largest.maximum(self._largest.get(call, largest))
        if tokens.shape[1] <= MAX_WIDTH:
            # Near their mean, the products lose no digits. A column of ones gives sums and count.
            rows = tokens - self._origins.setdefault(call, tokens.mean(0))
            rows = nn.functional.pad(rows, (0, 1), value=1)
            self._moments[call] = (rows.T @ rows).cpu().double() + self._moments.get(call, 0)
        mix = readings.get("mix")
        if mix is not None and mix.shape[2:] == (mix.shape[-1],) * 2:
            # Each token's own product, as in mHC's paper (Xie et al., arXiv 2512.24880).
            self._product = product = mix if self._product is None else self._product @ mix
            sums = {"forward_gain": product.sum(-2), "backward_gain": product.sum(-1)}
            self.add(call, {name: own.abs().amax(-1) for name, own in sums.items()}, real)

    def extent(self, call: str) -> dict[str, float]:
        found = {"largest_activation": self._largest[call].item()}
        moments = self._moments.get(call)
        if moments is not None and moments.isfinite().all():
            sums, count = moments[-1, :-1], moments[-1, -1]
            scatter = moments[:-1, :-1] - sums.outer(sums) / count
            found["effective_rank"] = math.exp(spectral_entropy(scatter.numpy()))
        return found
