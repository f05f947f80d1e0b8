"""A witness: what a network gave for a small seeded input, which is none of the user's data.

Stored weights carry one. An edit or an upgrade that keeps the network's function gives it again.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from orthores.residual.probe import call_model, side_pass
from orthores.retrofitting.values import (
    EXAMPLE_ATTRIBUTE,
    image_outline,
    map_tensors,
    outline,
    stand_in,
    tensors_in,
)
from orthores.seeds import fixed_randomness

Witness = dict[str, Any]  # docs/stored_formats.md lists its keys

_MAX_TOKENS = 128
_SUMS = 64
# The relative error of one operation. A GPU may multiply float32 in TF32.
_ROUNDING_32, _ROUNDING_TF32, _ROUNDING_16 = 1e-6, 1e-3, 4e-3


def input_outline(net: nn.Module) -> dict[str, Any] | None:
    """The shapes of an input that the network takes, if they are known."""
    architecture = getattr(net, "architecture", None) or {}
    if outlined := getattr(net, EXAMPLE_ATTRIBUTE, None):
        return outlined
    if "image_size" in architecture:
        return image_outline(architecture["image_size"])
    if architecture.get("context") and "vocab_size" in architecture:
        return outline(torch.ones(2, architecture["context"], dtype=torch.int64))
    return None


def record_witness(
    net: nn.Module,
    outlined: Mapping[str, Any] | None,
    weights: Mapping[str, Any] = {},
    *,
    in_16_bits: bool = False,
) -> Witness | None:
    """None if the network takes no made-up input. A sharded one needs every rank.

    Args:
        outlined: The shapes of its input.
        weights: Those that are being stored, where they may not be the network's, as an average.
        in_16_bits: Whether it computes in 16 bits although its weights have more.
    """
    if outlined is None:
        return None
    tables = [layer.num_embeddings for layer in net.modules() if isinstance(layer, nn.Embedding)]
    own = net.state_dict() if weights else {}
    replaced = {
        name: weights[name].to(tensor)
        for name, tensor in own.items()
        if isinstance(weights.get(name), Tensor) and not _is_same(weights[name], tensor)
    }
    for shapes in _shortened(outlined), outlined:
        witness: Witness = {"input": shapes, "ids": min(tables, default=0)}
        try:
            sums = _sums(net, witness, replaced)
        except Exception:  # a network may refuse noise, or a shorter input, in any way
            continue
        # Another device would draw other random numbers.
        on_cpu = next(net.parameters()).is_cpu
        is_repeatable = on_cpu or sums.equal(_sums(net, witness, replaced, draw=1))
        if not (is_repeatable and sums.isfinite().all()):
            return None
        rounding = _ROUNDING_16 if in_16_bits else _rounding_in(net)
        return witness | {"sums": sums.tolist(), "rounding": rounding}
    return None


def departure_from(witness: Witness, net: nn.Module) -> float:
    """How far the network's output is from the witness, relatively. It is 0 within rounding."""
    stored, now = torch.tensor(witness["sums"], dtype=torch.float64), _sums(net, witness)
    rounding, size = max(witness["rounding"], _rounding_in(net)), stored.norm().item()
    error = (now - stored).norm().nan_to_num(math.inf).item()
    if error <= 10 * rounding * size:
        return 0.0
    # Some networks amplify rounding, and jittering their weights by as much shows how far.
    with fixed_randomness("jitter", device=next(net.parameters()).device):
        jittered = {
            name: parameter.detach() * (1 + rounding * torch.randn_like(parameter))
            for name, parameter in net.named_parameters()
            if parameter.is_floating_point()
        }
    noise = (_sums(net, witness, jittered) - now).norm().item()
    return 0.0 if error <= 4 * noise else error / (size or 1)


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one.layout != torch.strided or one.data_ptr() == other.data_ptr()


def _shortened(outlined: Mapping[str, Any]) -> Mapping[str, Any]:
    is_text = outlined.get("dtype") == "int64" and len(outlined["shape"]) == 2
    if not is_text:
        return outlined
    rows, tokens = outlined["shape"]
    return {**outlined, "shape": [rows, min(tokens, _MAX_TOKENS)]}


def _rounding_in(net: nn.Module) -> float:
    if any(parameter.dtype in (torch.bfloat16, torch.float16) for parameter in net.parameters()):
        return _ROUNDING_16
    if not next(net.parameters()).is_cpu:
        return _ROUNDING_TF32
    return _ROUNDING_32 if torch.get_float32_matmul_precision() == "highest" else _ROUNDING_16


def _sums(
    net: nn.Module, witness: Witness, weights: dict[str, Tensor] | None = None, draw: int = 0
) -> Tensor:
    """The output, folded into a few sums with random signs so that every entry counts."""
    random = np.random.RandomState(0)  # whose numbers NumPy promises never to change
    weight = next(net.parameters())
    inputs = stand_in(witness["input"], torch.empty(0, dtype=weight.dtype, device=weight.device))
    first = next(tensors_in(inputs))

    def filled(tensor: Tensor) -> Tensor:
        if tensor.is_floating_point():
            return torch.as_tensor(random.standard_normal(tensor.shape)).to(tensor)
        if tensor is first and witness["ids"]:  # equal tokens would hide what attention does
            return torch.as_tensor(random.randint(witness["ids"], size=tensor.shape)).to(tensor)
        return tensor

    def under_weights(*args: Any, **kwargs: Any) -> Any:
        return functional_call(net, weights or {}, args, kwargs, tie_weights=False)

    with (
        side_pass(net),
        torch.autocast(weight.device.type, enabled=False),
        fixed_randomness("witness", draw, device=weight.device),
    ):
        output = call_model(under_weights if weights else net, map_tensors(filled, inputs))
    parts = [tensor.flatten() for tensor in tensors_in(getattr(output, "logits", output))]
    entries = torch.cat(parts).cpu().double().nan_to_num(math.nan, 0, 0)  # a mask may be infinite
    rows = functional.pad(entries, (0, -len(entries) % _SUMS)).view(-1, _SUMS)
    return torch.as_tensor(random.choice([-1.0, 1.0], len(rows))) @ rows
