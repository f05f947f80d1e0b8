"""The positions in a text at which stored weights have been trained."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from orthores.compat import watching_operations
from orthores.errors import InputError
from orthores.models.hugging_face import position_limit
from orthores.residual.probe import side_pass

_aten = torch.ops.aten


def trained_context(net: nn.Module, memory: Mapping[str, Any]) -> int | None:
    """That of the last training, or all that a pretrained model reads. `memory` is of its data."""
    architecture = getattr(net, "architecture", None) or {}
    last, limit = memory.get("context") or architecture.get("context"), position_limit(net)
    # Only the generation config that came with pretrained weights has a version.
    is_pretrained = "transformers_version" in (architecture.get("generation") or {})
    return (limit or last) if is_pretrained else (last or limit)


def require_trained_positions(
    net: nn.Module, memory: Mapping[str, Any], context: int | None, key: str
) -> None:
    """A longer context is taken only where positions are computed, as rotary ones are."""
    trained = trained_context(net, memory)
    reads_text = "vocabulary" in memory or position_limit(net)
    if not (reads_text and context and trained and context > trained):
        return
    if _rows_read(net, trained) != _rows_read(net, trained + 1):
        raise InputError(
            f"{key}: {type(net).__name__} has learned {trained:,} positions, not {context:,}"
        )


def _rows_read(net: nn.Module, tokens: int) -> set[tuple[int, int]]:
    """How far a pass reads into each table of weights, where all of its tokens are the same."""
    reach = set()

    def note(operation: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        if args and isinstance(args[0], nn.Parameter) and args[0].requires_grad:
            if operation.overloadpacket is _aten.embedding:
                reach.add((id(args[0]), int(args[1].max())))
            elif operation.overloadpacket is _aten.slice:
                reach.add((id(args[0]), result.numel()))

    # Some models give padding no position.
    token = int(getattr(getattr(net, "config", None), "pad_token_id", None) == 0)
    ids = torch.full((1, tokens), token, device=next(net.parameters()).device)
    with side_pass(net), watching_operations(note):
        net(ids)
    return reach
