"""A contract test for residual policies, yours included."""

import copy
import io
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, nn

from orthores.errors import InputError
from orthores.models.rule_cost import relative_cost
from orthores.residual.installing import apply_policy, refuse_idle_switch
from orthores.residual.policy import Policy, SiteInfo, walk
from orthores.residual.rules.scheduled import Switch
from orthores.residual.site import ResidualSite, advance, undecayed_parameters
from orthores.residual.spec import from_spec, to_spec
from orthores.residual.update import Branch, Layer, State, Wiring

__all__ = ["check_policy"]

_EPOCH = 100  # steps
_LEARNING_ROUNDS = 4
# Layout: the stream's shape without its features, the feature axis and a block's kinds of site.
_LAYOUTS = {"tokens": ((3, 5), -1, ("attn", "mlp")), "feature maps": ((3, 4, 6), 1, ("conv",))}


def _stand_in_branch(f: Tensor) -> Layer:
    """Treats each token alone, and has a gradient for what it reads and for `f`."""
    return lambda h: f + h.tanh().to(f.dtype)


def disturb(module: nn.Module) -> None:
    """Move the parameters from their start, where a closed gate would hide the rest of a rule."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))


def _tensors_of(state: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (state,) if isinstance(state, Tensor) else tuple(state)


class _Sites(nn.Module):
    """Sites without a network. `forward` gives each one's next stream.

    Under a rule of `x` and `f`, each gets the same two. Under one that runs the branch, they form
    a chain from `x`, with `f` added to every branch's output.
    """

    def __init__(
        self, policy: Policy, layout: str, depth: int, width: int, causal: bool = False
    ) -> None:
        super().__init__()
        self.arguments = policy, layout, depth, width
        (batch, *places), self.feature_dim, kinds = _LAYOUTS[layout]
        self.shape = (batch, *places, width) if self.feature_dim == -1 else (batch, width, *places)
        infos = [
            SiteInfo(
                name=f"blocks.{block}.{kind}",
                block=block,
                kind=kind,
                width=width,
                feature_dim=self.feature_dim,
                read_only_output=True,
                causal=causal,
            )
            for block in range(depth)
            for kind in kinds
        ]
        self.sites: Any = nn.ModuleList(ResidualSite(info) for info in infos)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in infos)
        self.final_norm = nn.LayerNorm(width)
        apply_policy(self, policy)
        self.chained = any(site.runs_branch for site in self.sites)
        if not self.chained:
            del self.norms, self.final_norm

    def residual_wiring(self) -> Wiring:
        if self.feature_dim != -1:
            raise InputError("a rule that runs the branch itself takes tokens only")
        pairs = zip(self.sites, self.norms, strict=True)
        return Wiring(
            [Branch(site, norm, [torch.ones(1)]) for site, norm in pairs], self.final_norm
        )

    def forward(self, x: Tensor, f: Tensor) -> list[Tensor]:
        if not self.chained:
            return [site(x, f) for site in self.sites]
        state: Any = self.sites[0].enter(x)
        streams = []
        for site, step in zip(self.sites, self.steps(f), strict=True):
            state = step(state)
            streams.append(site.carrier.stream(state))
        return [*streams, self.sites[-1].leave(state, self.final_norm)]

    def steps(self, f: Tensor) -> list[Callable[[Any], State]]:
        """Each site, as a function of the state alone."""
        if not self.chained:
            return [partial(site, f=f) for site in self.sites]
        branch: Layer = _stand_in_branch(f)
        pairs = zip(self.sites, self.norms, strict=True)
        return [partial(site.run, norm=norm, branch=branch) for site, norm in pairs]

    def inputs(self, *dtypes: torch.dtype) -> list[Tensor]:
        dtypes = dtypes or (torch.float32, torch.float32)
        return [torch.randn(self.shape).to(dtype).requires_grad_() for dtype in dtypes]

    def trainable(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.named_parameters() if p.requires_grad}

    def stages(self) -> Iterator[None]:
        """Visit the start, a later step, and the far side of every switch."""
        switches = [part for part in walk(self.arguments[0]) if isinstance(part, Switch)]
        steps = [0, 1, 1000 * _EPOCH + 2, *(switch.first_step(_EPOCH) for switch in switches)]
        length = {"total_steps": max(steps) + 1, "steps_per_epoch": _EPOCH}
        for step in steps:
            advance(self, step=step, epoch=step // _EPOCH, **length)
            yield

    def stages_in_both_modes(self) -> Iterator[None]:
        for training in False, True:
            yield from self.train(training).stages()


def check_policy(
    policy: Policy,
    *,
    depth: int = 6,
    width: int = 8,
    causal: bool = True,
    compile_backend: str = "aot_eager",
    cost: bool = False,
) -> None:
    """Raise an AssertionError that says how `policy` is broken, and how to mend it.

    It is tried on tokens and on feature maps for shapes, dtypes, a zero stream, finite gradients,
    a parameter that never gets a gradient, inputs changed in place, parameters shared between
    sites, state kept on a module, a save and load, a look at later tokens, and compiling to
    one graph that later steps reuse and that has the eager gradients.

    Args:
        policy: The policy to try.
        depth: The number of blocks, for policies that select some.
        width: The size of the feature axis.
        causal: False lets a token see later ones, in a rule that is not for language models.
        compile_backend: `inductor` also tries code generation, which is slower.
        cost: Also print the time and the memory of a small ViT's step, over the linear rule's.
    """
    refusals = []
    checks = _CHECKS | {"compile": partial(_check_compile, backend=compile_backend)}
    if causal:
        checks["causality"] = _check_causality
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the Switch at")  # a refusal below says the same
        torch.default_generator.manual_seed(0)
        for layout in _LAYOUTS:
            with _blamed(policy, layout, "build"):
                try:
                    sites = _Sites(policy, layout, depth, width)
                    refuse_idle_switch(sites)
                except InputError as refusal:  # such as attention only, on feature maps
                    refusals.append(str(refusal))
                    continue
                undecayed_parameters(sites)
            for name, check in checks.items():
                with _blamed(policy, layout, name):
                    check(sites)
    if len(refusals) == len(_LAYOUTS):
        raise AssertionError(f"{policy} fits neither layout: {refusals[0]}")
    if cost:
        time, memory = relative_cost(policy, depth)
        print(f"A step takes {time:.2f}x the time and {memory:.2f}x the memory of a linear one.")


@contextmanager
def _blamed(policy: Policy, layout: str, check: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        advice = f". {_ADVICE[check]}" if check in _ADVICE else ""
        message = f"{policy} fails the {check} check on {layout}: {error}{advice}"
        raise AssertionError(message) from error


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def _check_ownership(sites: _Sites) -> None:
    """Between sites, and between two models built from one policy."""
    tensors = [
        tensor
        for model in (sites, _Sites(*sites.arguments))
        for site in model.sites
        for tensor in site.parameters()
    ]
    shared = len({tensor.data_ptr() for tensor in tensors}) < len(tensors)
    _require(not shared, "sites share a parameter; create it anew in each call of build")


def _check_outputs(sites: _Sites) -> None:
    full, half, brain = torch.float32, torch.float16, torch.bfloat16
    for _ in sites.stages_in_both_modes():
        for dtypes in (full, full), (full, brain), (brain, brain), (half, half):
            x, f = sites.inputs(*dtypes)
            x, f, before = x.clone(), f.clone(), (x.clone(), f.clone())
            with torch.autocast("cpu", dtypes[1], enabled=dtypes[1] != full):
                outputs = sites(x, f)
            unchanged = torch.equal(x, before[0]) and torch.equal(f, before[1])
            _require(unchanged, "it changes x or f in place")
            for y in outputs:
                _require(isinstance(y, Tensor), "stream() and leave() must return a tensor")
                _require(y.shape == x.shape, f"shape {tuple(y.shape)}, not {tuple(x.shape)}")
                _require(y.dtype == x.dtype, f"dtype {y.dtype} for a stream of {x.dtype}")


def _gradients(sites: _Sites, stream_scale: float = 1.0) -> dict[str, Tensor]:
    x, f = sites.inputs()
    outputs = torch.stack(sites(stream_scale * x, f))
    _require(outputs.isfinite().all(), "the output is not finite")
    sources = {"x": x, "f": f} | sites.trainable()
    gradients = torch.autograd.grad(
        outputs, list(sources.values()), torch.randn_like(outputs), allow_unused=True
    )
    for name, gradient in zip(sources, gradients, strict=True):
        is_norm = name.startswith(("norms.", "final_norm."))
        hint = "; a rule that never calls its norm must set skips_norm" if is_norm else ""
        _require(gradient is not None, f"{name} gets no gradient{hint}")
        _require(gradient.isfinite().all(), f"the gradient of {name} is not finite")
    return dict(zip(sources, gradients, strict=True))


def _check_gradients(sites: _Sites, stream_scale: float = 1.0) -> None:
    for _ in sites.stages():
        _gradients(sites, stream_scale)


def _check_learning(sites: _Sites) -> None:
    """Takes a few steps, because a gate that starts closed may open the way for the rest."""
    sites = _Sites(*sites.arguments)
    parameters = sites.trainable()
    still = dict.fromkeys(name for name in parameters if name.startswith("sites."))
    for _ in range(_LEARNING_ROUNDS):
        for _ in sites.stages():
            gradients = _gradients(sites)
            still = {name: None for name in still if not gradients[name].any()}
            if not still:
                return
            for name, parameter in parameters.items():
                parameter.detach().sub_(0.05 * gradients[name].sign())
    raise AssertionError(f"{next(iter(still))} never gets a gradient other than zero")


def _check_statelessness(sites: _Sites) -> None:
    """As recomputation does, run each site again, backwards, after other work."""
    disturb(sites)
    for _ in sites.stages_in_both_modes():
        x, f = sites.inputs()
        state, calls = sites.sites[0].enter(x), []
        for step in sites.steps(f):
            before = [part.clone() for part in _tensors_of(state)]
            after = _seeded(step, state)
            _require(
                all(map(torch.equal, before, _tensors_of(state))), "it changes its state in place"
            )
            calls.append((step, state, after))
            state = after if sites.chained else x
        sites(*sites.inputs())
        for step, state, after in reversed(calls):
            _require(
                all(map(torch.equal, _tensors_of(_seeded(step, state)), _tensors_of(after))),
                "the same input gives another output, so something is kept on a module between "
                "calls; return it in an Update's state, or set it in advance()",
            )


def _check_reload(sites: _Sites) -> None:
    policy, *sizes = sites.arguments
    spec = json.loads(json.dumps(to_spec(policy)))
    disturb(sites)
    file = io.BytesIO()
    torch.save(sites.state_dict(), file)
    file.seek(0)
    loaded = _Sites(from_spec(spec), *sizes)  # type: ignore[arg-type]
    loaded.load_state_dict(torch.load(file, weights_only=True))
    inputs = sites.inputs()
    for _ in zip(sites.stages_in_both_modes(), loaded.stages_in_both_modes(), strict=True):
        first, second = (torch.stack(_seeded(model, *inputs)) for model in (sites, loaded))
        _require(torch.equal(first, second), "a reloaded copy gives another output")


def _seeded(function: Callable[..., Any], *inputs: State) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        return function(*inputs)


def _check_causality(sites: _Sites) -> None:
    if sites.feature_dim != -1:
        return
    try:
        sites = _Sites(*sites.arguments, causal=True)
    except InputError:  # it will never run in a causal model
        return
    disturb(sites)
    inputs, others = sites.inputs(), sites.inputs()
    for _ in sites.stages_in_both_modes():
        expected = torch.stack(_seeded(sites, *inputs))
        for cut in 1, -1:
            pairs = zip(inputs, others, strict=True)
            changed = [torch.cat([own[:, :cut], other[:, cut:]], 1) for own, other in pairs]
            found = torch.stack(_seeded(sites, *changed))
            _require(
                torch.allclose(found[:, :, :cut], expected[:, :, :cut], atol=1e-6),
                "a token's output depends on later tokens; if that is meant, refuse sites that are "
                "causal in build(), or pass causal=False",
            )


def _check_compile(sites: _Sites, backend: str) -> None:
    sites = copy.deepcopy(sites).train()
    graphs = []

    def counting(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., object]:
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    def run(x: Tensor, f: Tensor) -> Tensor:
        if sites.chained:
            return torch.stack(sites(x, f))
        # Other tensors at each site, as in a network: torch 2.11 merges draws like the same one.
        scaled = ((site, 1 + place / 16) for place, site in enumerate(sites.sites))
        return torch.stack([site(scale * x, scale * f) for site, scale in scaled])

    run.__code__ = run.__code__.replace()  # dynamo caches, and limits, graphs per code object
    compiled = torch.compile(run, fullgraph=True, dynamic=False, backend=counting)
    inputs = sites.inputs()
    sources = dict(zip("xf", inputs, strict=True)) | sites.trainable()
    with torch._inductor.config.patch(fallback_random=True):
        for _ in sites.stages():
            found, expected = _seeded(compiled, *inputs), _seeded(run, *inputs)
            _require(len(graphs) == 1, "a new step recompiles; keep what varies in a buffer")
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
            incoming = torch.randn_like(expected)
            both = (
                torch.autograd.grad(y, [*sources.values()], incoming) for y in (found, expected)
            )
            for name, ours, eager in zip(sources, *both, strict=True):
                close = (ours - eager).norm() <= 1e-3 * (eager.norm() + 0.1)
                _require(close, f"compiled, the gradient of {name} differs from the eager one")


_CHECKS: dict[str, Callable[[_Sites], None]] = {
    "shared parameters": _check_ownership,
    "shape and dtype": _check_outputs,
    "gradient": _check_gradients,
    "zero stream": lambda sites: _check_gradients(sites, stream_scale=0.0),
    "learning": _check_learning,
    "state": _check_statelessness,
    "save and load": _check_reload,
}


_ADVICE = {
    "shape and dtype": "Return a new tensor of the shape of x, and take the feature axis from "
    "site.feature_dim. An Update casts its result with .to(x.dtype)",
    "gradient": "Use every input and parameter without detach, and add an eps under each root",
    "zero stream": "Add an eps to each norm that you divide by",
    "learning": "Start one of two factors away from zero, or remove a parameter that cancels",
    "save and load": "Keep each tensor in a parameter or a buffer, and each option in the policy",
    "compile": "Choose with torch.where in place of an if on a tensor, and avoid item()",
}
