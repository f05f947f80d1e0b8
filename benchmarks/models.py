"""Whole training steps: forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial

import timm
import torch
from torch import nn
from torch.nn import functional

import orthores
from benchmarks.timing import Row, compare, run_from_command_line
from orthores.models.rule_cost import saved_bytes
from orthores.policies import Linear, Orthogonal, Policy
from orthores.residual.site import has_sites
from orthores.runs.hardware import best_precision
from orthores.training.compiling import compile_network


def ours(arch: str, policy: Policy) -> nn.Module:
    return orthores.create_model(arch, num_classes=10, image_size=32, policy=policy)


def timm_vit_s() -> nn.Module:
    """timm's ViT at the shape of the paper's ViT-S."""
    return timm.create_model(
        "vit_small_patch16_224", img_size=32, patch_size=4, depth=6, num_classes=10
    )


def step(
    net: nn.Module, device: torch.device, batch: int, *, compiled: bool = False, bf16: bool = False
) -> Callable[[], None]:
    images = torch.randn(batch, 3, 32, 32, device=device)
    labels = torch.randint(10, (batch,), device=device)
    net.to(device)
    if compiled and has_sites(net):
        compile_network(net)  # as `fit` does
    elif compiled:
        net.compile(dynamic=False)

    def work() -> None:
        net.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            loss = functional.cross_entropy(net(images), labels)
        loss.backward()

    return work


def memory(device: torch.device) -> Iterator[Row]:
    images = torch.randn(64, 3, 32, 32, device=device)
    for arch in "vit_s", "resnetv2_18":
        nets = [ours(arch, policy).to(device) for policy in (Orthogonal(), Linear())]
        sizes = [saved_bytes(net, partial(net, images)) for net in nets]
        yield f"{arch} bytes saved for backward, over linear", f"{sizes[0] / sizes[1]:.3f}x"


def against_timm(device: torch.device) -> Iterator[Row]:
    yield _against_timm(device, "eager float32", batch=64, rounds=30)
    yield _against_timm(device, "compiled float32", batch=64, rounds=30, compiled=True)


def against_timm_bf16(device: torch.device) -> Iterator[Row]:
    native = best_precision(device) == "bf16-mixed"  # emulation is over ten times slower
    name, batch, rounds = ("bf16", 64, 12) if native else ("emulated bf16", 4, 6)
    yield _against_timm(device, f"compiled {name}", batch, rounds, compiled=True, bf16=True)


def _against_timm(device: torch.device, name: str, batch: int, rounds: int, **mode: bool) -> Row:
    nets = ours("vit_s", Orthogonal()), timm_vit_s()
    ratio = compare(
        *(step(net, device, batch, **mode) for net in nets), device=device, rounds=rounds
    )
    return f"vit_s orthogonal step, {name}, batch {batch}: time over timm's linear ViT", ratio


def against_linear(device: torch.device) -> Iterator[Row]:
    for arch, batch in ("vit_s", 64), ("resnetv2_34", 32), ("resnetv2_50", 32):
        torch.compiler.reset()
        steps = [
            step(ours(arch, p), device, batch, compiled=True) for p in (Orthogonal(), Linear())
        ]
        ratio = compare(*steps, device=device, rounds=60)  # the difference is a few percent
        yield f"{arch} orthogonal step, compiled, batch {batch}: time over linear", ratio


def choices(device: torch.device) -> Iterator[Row]:
    """Whether what `fit` turns on pays."""
    torch.compiler.reset()
    eager, compiled, contiguous = (ours("resnetv2_34", Orthogonal()) for _ in range(3))
    contiguous.channels_last = False
    base, other = step(eager, device, 32), step(contiguous, device, 32)
    yield (
        "resnetv2_34 step, channels-last: time over NCHW",
        compare(base, other, device=device, rounds=24),
    )
    other = step(compiled, device, 32, compiled=True)
    yield (
        "resnetv2_34 step, compiled: time over eager",
        compare(other, base, device=device, rounds=24),
    )
    fused, stock = (torch.optim.AdamW(eager.parameters(), fused=f).step for f in (True, None))
    yield (
        "resnetv2_34 AdamW step, fused: time over default",
        compare(fused, stock, device=device, rounds=10),
    )


if __name__ == "__main__":
    run_from_command_line(memory, against_timm, against_timm_bf16, against_linear, choices)
