"""Rules that run the branch themselves: their base class, and what a model tells them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from orthores.compat import has_forward_hooks
from orthores.errors import InputError
from orthores.residual.policy import Policy, SiteInfo

# What travels from site to site. A model passes it along and never opens it.
State = Tensor | tuple[Tensor, ...]
Layer = Callable[[Tensor], Tensor]


class Update(nn.Module):
    """What a policy builds when `x` and `f` are not enough.

    Its `forward(state, norm, branch)` returns the next state; the linear rule would be
    `state + branch(norm(state))`. The state is the stream `[batch, tokens, width]` unless `enter`
    makes it something else, in which case `leave` and `stream` must say how to read it. Never
    keep it on the module: recomputation and compiling would then give wrong numbers.

    Attributes:
        skips_norm: `forward` never calls `norm`, so that norm's parameters are frozen.
        skips_final_norm: What `leave` returns goes to the head without the model's final norm,
            whose parameters are frozen.
        starts_from_xavier: In a new model, the branch's matrices start as Glorot and Bengio's do.
        initial_gain: A factor on the initial value, output and MLP weights of the branch.
    """

    skips_norm: bool = False
    skips_final_norm: bool = False
    starts_from_xavier: bool = False
    initial_gain: float = 1.0

    def enter(self, x: Tensor) -> State:
        """The first state, from the embedding. Only the first site is asked."""
        return x

    def leave(self, state: Any) -> Tensor:
        """What the head reads of the last state. Only the last site is asked.

        Parameters that serve here alone are to be made only if `site.is_last`.
        """
        return self.stream(state)

    def stream(self, state: Any) -> Tensor:
        """The one vector a token that stands for a state: `x` and `y` of the stream statistics."""
        return state

    def readings(self, state: Any) -> dict[str, Tensor]:
        """Weights to log, by name, as this site computes them for `state`.

        Each has the shape `[batch, tokens, ...]`, and is averaged over the first two axes.
        `inspect` multiplies up those named `mix`, whose entry i, j is from stream i into stream j.
        """
        return {}

    def head_readings(self, state: Any) -> dict[str, Tensor]:
        """As `readings`, for the weights in `leave`."""
        return {}

    @property
    def carries(self) -> str | None:
        """The kind of state in words, or None for the plain stream. All sites must agree."""
        own_state = type(self).enter is not Update.enter
        return f"the state of {type(self).__name__}" if own_state else None


ONE_STREAM = Update()  # its defaults describe the state under a rule of x and f


def run_update(site: nn.Module, update: Update, state: State, norm: Layer, branch: Layer) -> State:
    """Run `update`, and then call the site, if it has hooks, for them to see `x`, `f` and `y`."""
    if not has_forward_hooks(site):
        return update(state, norm, branch)
    outputs = []

    def recorded(h: Tensor) -> Tensor:
        outputs.append(branch(h))
        return outputs[-1]

    after = update(state, norm, recorded)
    x, y = update.stream(state), update.stream(after)
    f = outputs[0] if outputs else torch.zeros_like(x)  # a rule may skip its branch
    _require_unchanged(site(x, f, done=(x, f, y)) is y)
    return after


def shown_to_hooks(x: Tensor, f: Tensor, *, done: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """A site's `forward` while it holds an `Update`, which has done the work already."""
    _require_unchanged(x is done[0] and f is done[1])
    return done[2]


def _require_unchanged(unchanged: bool) -> None:
    if not unchanged:
        raise InputError(
            "under a rule that runs the branch itself, a hook on a site may look but not replace; "
            "put the hook on the branch"
        )


def build_inner(inner: Policy, site: SiteInfo) -> nn.Module:
    """The `(x, f)` update with which an `Update` writes into a stream."""
    update = inner.build(site)
    if isinstance(update, Update):
        raise InputError(
            f"inner must be a rule of x and f alone, but {type(inner).__name__} runs the branch "
            "itself, and only one rule at a site can"
        )
    return update


@dataclass(frozen=True)
class Branch:
    """The layers around one site.

    Attributes:
        site: The `ResidualSite`.
        norm: The norm that the block hands to `site.run`.
        value_weights: The weights, or views of them, that DeepNorm scales at the start: the value
            and output projections of attention, or both layers of an MLP.
        query_weights: The branch's other matrices: the query and key projections of attention.
    """

    site: nn.Module
    norm: nn.Module
    value_weights: Sequence[Tensor] = ()
    query_weights: Sequence[Tensor] = ()


@dataclass(frozen=True)
class Wiring:
    """A model that returns this from a method `residual_wiring()` can take every rule.

    It promises that the model calls `enter` on its first site, `run` on each site in turn and
    `leave` on the last, as `orthores.models.ViT` does:

        state = first_site.enter(embedding)
        state = site.run(state, norm, branch)  # twice in each block
        logits = head(last_site.leave(state, final_norm))

    Attributes:
        branches: One for each site, in the order in which they run.
        final_norm: The norm that the model hands to `leave`.
    """

    branches: Sequence[Branch]
    final_norm: nn.Module


def _wired_part(model: nn.Module) -> nn.Module | None:
    return next((part for part in model.modules() if hasattr(part, "residual_wiring")), None)


def fullest_form(update: Any, model: nn.Module, site: SiteInfo) -> nn.Module:
    """An update of `x` and `f` may offer an `Update`, to take its place in a wired model."""
    can_run_branch = site.feature_dim == -1 and _wired_part(model) is not None
    return update.with_wiring() if can_run_branch and hasattr(update, "with_wiring") else update


def wiring_for(
    model: nn.Module, policy: Policy, sites: Sequence[nn.Module], carriers: Sequence[Update]
) -> Wiring | None:
    """The model's wiring if these rules need it. It is an error if they cannot work in it."""
    if all(carrier is ONE_STREAM for carrier in carriers):
        return None
    owner = _wired_part(model)
    if owner is None:
        raise InputError(
            f"{type(policy).__name__} decides what a branch reads, but the sites of "
            f"{type(model).__name__} see a branch only after it has run; use a rule of x and f "
            "alone, or a model that has residual_wiring(), such as the ViT or the GPT"
        )
    wiring: Wiring = owner.residual_wiring()  # type: ignore[operator]
    if [branch.site for branch in wiring.branches] != list(sites):
        raise InputError(
            f"{type(owner).__name__}.residual_wiring() must list every site once, and the model "
            "must define its sites in the order in which they run"
        )
    for branch, carrier in zip(wiring.branches, carriers, strict=True):
        if carrier.initial_gain != 1 and not branch.value_weights:
            raise InputError(
                f"{type(policy).__name__} scales a branch's initial weights, but "
                f"{type(owner).__name__}.residual_wiring() gives no value_weights"
            )
    return wiring


def check_combination(
    infos: Sequence[SiteInfo], updates: Sequence[nn.Module], carriers: Sequence[Update]
) -> None:
    """Refuse rules that cannot be nested, or cannot follow one another."""
    for info, update, carrier in zip(infos, updates, carriers, strict=True):
        if carrier is ONE_STREAM and any(isinstance(part, Update) for part in update.modules()):
            raise InputError(
                f"at {info.name}, a rule that runs the branch itself is inside a Switch or another "
                "rule that gets the branch's output; turn them inside out, as in "
                "HyperConnections(inner=Switch(...))"
            )
    carried = [carrier.carries for carrier in carriers]
    for info, kind in zip(infos, carried, strict=True):
        if kind != carried[0]:
            raise InputError(
                f"{infos[0].name} carries {carried[0] or 'one stream'} but {info.name} carries "
                f"{kind or 'one stream'}, and a state must pass through every site; put PerLayer "
                "inside, as in HyperConnections(inner=PerLayer(...))"
            )


def skipped_parameters(wiring: Wiring, carriers: Sequence[Update]) -> list[list[nn.Parameter]]:
    """For each site, the trainable parameters of the norms that its rule never calls."""
    pairs = zip(wiring.branches, carriers, strict=True)
    skipped = [[*branch.norm.parameters()] if rule.skips_norm else [] for branch, rule in pairs]
    if carriers[-1].skips_final_norm:
        skipped[-1] += wiring.final_norm.parameters()
    return [[parameter for parameter in own if parameter.requires_grad] for own in skipped]


def start_weights(wiring: Wiring, carriers: Sequence[Update]) -> None:
    """Give a new model's branches the initial weights that their rules ask for."""
    for branch, carrier in zip(wiring.branches, carriers, strict=True):
        if carrier.starts_from_xavier:
            for weight in *branch.query_weights, *branch.value_weights:
                nn.init.xavier_normal_(weight.detach())
        for weight in branch.value_weights:
            weight.detach().mul_(carrier.initial_gain)
