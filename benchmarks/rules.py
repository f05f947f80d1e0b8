"""What each shipped rule costs over the linear one, in a GPT's forward and backward pass."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch._inductor.utils import fresh_cache
from torch.nn import functional

import orthores
from benchmarks.timing import Row, compare, run_from_command_line, seconds
from orthores.config.layers import read_files
from orthores.config.reading import shipped_configs
from orthores.models.rule_cost import saved_bytes
from orthores.policies import (
    HyperConnections,
    Linear,
    Orthogonal,
    Policy,
)
from orthores.runs.configuring import read_policy
from orthores.training.compiling import compile_network

_ARCH, _BATCH, _CONTEXT, _VOCABULARY = "gpt_mini", 4, 128, 256
_NOT_MEASURED = ("linear", "global")  # the baseline, and a rule that a GPT refuses


def overlays() -> Iterator[tuple[str, Policy]]:
    for path in sorted((shipped_configs() / "policies").glob("*.yaml")):
        if path.stem not in _NOT_MEASURED:
            yield path.stem, read_policy(read_files([path]))


def gpt(policy: Policy, device: torch.device) -> nn.Module:
    net = orthores.create_model(_ARCH, vocab_size=_VOCABULARY, context=_CONTEXT, policy=policy)
    orthores.advance(net, step=0)
    return net.to(device)


def token_ids(device: torch.device) -> Tensor:
    return torch.randint(_VOCABULARY, (_BATCH, _CONTEXT), device=device)


def step(net: nn.Module, ids: Tensor) -> Callable[[], None]:
    def work() -> None:
        net.zero_grad()
        functional.cross_entropy(net(ids).flatten(0, 1), ids.flatten()).backward()

    return work


def _size(net: nn.Module) -> int:
    return sum(parameter.numel() for parameter in net.parameters() if parameter.requires_grad)


def _saved(net: nn.Module, ids: Tensor) -> int:
    return saved_bytes(net, partial(net, ids))


def eager(device: torch.device) -> Iterator[Row]:
    linear, ids = gpt(Linear(), device), token_ids(device)
    for name, policy in overlays():
        net = gpt(policy, device)
        time = compare(step(net, ids), step(linear, ids), device=device, rounds=10)
        memory, size = _saved(net, ids) / _saved(linear, ids), _size(net) / _size(linear)
        yield (
            f"{_ARCH} under {name}, eager, {_BATCH} x {_CONTEXT} tokens, over linear",
            f"time {time}, bytes saved for backward {memory:.3f}x, parameters {size:.3f}x",
        )


def compiled(device: torch.device) -> Iterator[Row]:
    linear, ids, rules = gpt(Linear(), device), token_ids(device), dict(overlays())
    compile_network(linear)
    for name in "orthogonal", "mhc", "identity_hyper_connections", "attention_residuals_block":
        compile_network(net := gpt(rules[name], device))
        time = compare(step(net, ids), step(linear, ids), device=device, rounds=30)
        memory = _saved(net, ids) / _saved(linear, ids)
        yield (
            f"{_ARCH} under {name}, compiled, {_BATCH} x {_CONTEXT} tokens, over linear",
            f"time {time}, bytes saved for backward {memory:.3f}x",
        )


def compiling(device: torch.device) -> Iterator[Row]:
    """The first step, with nothing in the compiler's caches."""

    def wait(policy: Policy, depth: int) -> float:
        torch.compiler.reset()
        size = {"vocab_size": _VOCABULARY, "context": _CONTEXT, "depth": depth}
        compile_network(net := orthores.create_model("gpt_nano", policy=policy, **size).to(device))
        with fresh_cache():
            return seconds(step(net, token_ids(device)), device)

    wait(Linear(), 1)  # the compiler's own start
    for policy in Orthogonal(), HyperConnections(mixing="sinkhorn"):
        few, many = wait(policy, 4), wait(policy, 24)
        yield (
            f"gpt_nano under {policy}, compiling 24 blocks over 4",
            f"{many / few:.2f}x ({many:.0f} s and {few:.0f} s)",
        )


if __name__ == "__main__":
    run_from_command_line(eager, compiled, compiling)
