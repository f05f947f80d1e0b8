"""A connection's kind and feature axis, and a tower's causality, batch axis and padding mask."""

import math
import re
from typing import Any

from torch import Size, Tensor, nn

from orthores.retrofitting.connections import Connection
from orthores.retrofitting.operations import Role
from orthores.retrofitting.tracing import Trace

_NAMED_KINDS = {
    "mlp": re.compile(r"mlp|ffn|feed_?forward", re.IGNORECASE),
    "attn": re.compile(r"attn|attention", re.IGNORECASE),
}
_SEQUENCE = re.compile(r"(.*)(?:input_ids|inputs_embeds|input_features|input_values)")


def infer_axis(c: Connection, siblings: list[Connection]) -> int | None:
    """The axis into which layers wrote the stream. `siblings` have the same owner."""
    stream, branch = c.stream.term.axis, c.branch.term.axis
    if len(c.join.shape) == 2:
        return -1
    if stream is None and branch is None:
        alike = [other for other in siblings if other.join.shape == c.join.shape]
        written = {other.branch.term.axis for other in alike} - {None}
        axis = written.pop() if len(written) == 1 else None
    elif stream is None or branch is None or stream == branch:
        axis = branch if stream is None else stream
    else:  # a branch that mixes tokens, if another confirms the stream's axis
        confirmed = any(o.stream.term.axis == o.branch.term.axis == stream for o in siblings)
        axis = stream if confirmed else None
    return -1 if axis == len(c.join.shape) - 1 else axis or None


def infer_kinds(model: nn.Module, connections: list[Connection]) -> dict[Connection, str]:
    """`attn` mixes tokens, `conv` has a kernel wider than one position, and `mlp` does neither."""
    names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
    homes = [c.home for c in connections]
    kinds = {}
    for c in connections:
        # What the authors call the branch counts first: an MLP may hold a depthwise convolution.
        inside = set(c.home.modules())
        is_the_branch = sum(home in inside for home in homes) == 1
        name = names[c.home] if is_the_branch else ""
        if is_the_branch and c.home is not c.owner:
            name += f" {type(c.home).__name__}"
        kinds[c] = _kind(c, name, [inner for inner in connections if inner.lies_on(c.branch)])
    return kinds


def _kind(c: Connection, name: str, nested: list[Connection]) -> str:
    if len({c.stream.term.axis, c.branch.term.axis} - {None}) > 1:
        return "attn"  # its layers run along the tokens, as in MLP-Mixer
    named = [kind for kind, pattern in _NAMED_KINDS.items() if pattern.search(name)]
    if len(named) == 1:
        return named[0]
    attends = c.in_branch(Role.ATTENTION) > sum(n.in_branch(Role.ATTENTION) for n in nested)
    if attends or not c.in_branch(Role.LAYER):
        return "attn"
    if c.in_branch(Role.SPATIAL):
        is_state_space = len(c.join.shape) == 3 and "mixer" in name.lower()
        return "attn" if is_state_space else "conv"
    return "mlp"


def is_causal(model: nn.Module, example: Any, tower: list[Connection]) -> bool:
    """Whether its attention says so, or a changed token moves later tokens but no earlier one."""
    for c in tower:
        says_so = any(getattr(module, "is_causal", None) is True for module in c.home.modules())
        if says_so or c.branch.steps & c.trace.causal_steps:
            return True
    sequences = [c for c in tower if c.join.fingerprint is not None]
    if not sequences:
        return False
    last = sequences[-1]
    first = next(c for c in sequences if c.join.shape == last.join.shape)
    axis = infer_axis(first, sequences) or -1
    disturbed = Trace(model, example, disturb=(first.stream.term.last, axis))
    same = [j for j in disturbed.joins if (j.owner, j.location) == (last.owner, last.join.location)]
    before, after = last.join.fingerprint, same[-1].fingerprint if same else None
    if before is None or after is None or before.shape != after.shape:
        return False
    change = (after - before).abs()
    # The sequence is the second axis, or the first where the batch is the second.
    return _one_sided(change[len(change) // 2]) or _one_sided(change[:, change.shape[1] // 2])


def _one_sided(change: Tensor) -> bool:
    earlier, later = change[: len(change) // 2], change[len(change) // 2 + 1 :]
    if not len(earlier) or not len(later):
        return False
    # Not exactly zero, as experts round differently when another token takes another route.
    return bool(later.max() > 0 and earlier.max() <= 0.02 * later.max())


def sequence_first_shapes(model: nn.Module, example: Any, tower: list[Connection]) -> set[Size]:
    """The shapes of the streams in which a token reaches others along the first axis alone.

    The token is made NaN, which passes even through weights that start at zero.
    """
    sequences = [c for c in tower if c.join.fingerprint is not None]
    if not sequences or infer_axis(sequences[0], sequences) != -1:
        return set()
    first = sequences[0]
    disturb = first.stream.term.last, -1
    try:
        disturbed = Trace(model, example, disturb, math.nan)
    except Exception:  # a model may refuse NaN in any way
        disturbed = Trace(model, example, disturb)
    reached = [
        (before.shape, ~after.fingerprint.isclose(before.fingerprint, rtol=1e-4, atol=1e-4))
        for before, after in zip(first.trace.joins, disturbed.joins, strict=False)
        if before.fingerprint is not None
        and after.fingerprint is not None
        and before.shape == after.shape
    ]
    return {
        shape
        for shape, tokens in reached
        if tokens.any(1).sum() > 1
        and tokens.any(0).sum() == 1
        # A later stage may fold an image's windows, of one token each, into the batch.
        and (shape[1] > 1 or shape == first.join.shape)
    }


def padding_mask(name: str, tower: list[Connection]) -> str | None:
    """The argument that masks a tower, by transformers' names for the input that starts it."""
    first = tower[0]
    inputs = [
        pair for step, pair in first.trace.inputs.items() if first.stream.term.steps >> step & 1
    ]
    for argument, _ in inputs:
        if match := _SEQUENCE.fullmatch(argument):
            return f"{match[1]}attention_mask"
    if name.endswith("decoder"):  # its input was made from the labels, or is learned
        return "decoder_attention_mask"
    sees_images = any(tensor.ndim > 3 for _, tensor in inputs)
    return None if sees_images else "attention_mask"
