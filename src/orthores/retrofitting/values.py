"""Model inputs and outputs, whatever containers they come in."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

# The attribute in which `retrofit` leaves an outline of its example, for `save`.
EXAMPLE_ATTRIBUTE = "_orthores_example"
# The one in which it leaves the parameters' names in the order of their first use.
ORDER_ATTRIBUTE = "_orthores_order"


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, f.name, None) for f in dataclasses.fields(value)])


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to the tensors in its mappings, lists and plain tuples."""
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def outputs_agree(expected: Any, actual: Any, *, tolerance: float = 1e-5) -> bool:
    """Whether the tensors differ by at most `tolerance`, or rounding, of their largest entry."""
    first, second = list(tensors_in(expected)), list(tensors_in(actual))
    if not first or [t.shape for t in first] != [t.shape for t in second]:
        return False
    for a, b in zip(first, second, strict=True):
        margin = 0.0
        if a.is_floating_point() and a.numel():
            largest = a.nan_to_num(0, 0, 0).abs().max().item()
            margin = max(tolerance, 2 * torch.finfo(a.dtype).eps) * largest
        if not torch.allclose(a, b.to(a), rtol=0, atol=margin):
            return False
    return True


def outline(example: Any) -> dict[str, Any] | None:
    """The example's shapes and types as plain data, without its content. None if it has objects."""

    def describe(value: Any) -> dict[str, Any]:
        if isinstance(value, Tensor):
            return {"shape": list(value.shape), "dtype": str(value.dtype).removeprefix("torch.")}
        if isinstance(value, Mapping):
            return {"mapping": {key: describe(item) for key, item in value.items()}}
        if type(value) in (list, tuple):
            return {type(value).__name__: [describe(item) for item in value]}
        if value is None or type(value) in (bool, int, float, str):
            return {"value": value}
        raise TypeError

    try:
        return describe(example)
    except TypeError:
        return None


def stand_in(outlined: Mapping[str, Any], like: Tensor) -> Any:
    """An input that fits an `outline`, for a model whose weights are `like` this one."""
    match outlined:
        case {"shape": shape, "dtype": name}:
            dtype = getattr(torch, name)
            if not dtype.is_floating_point:  # 1 is a valid token, label and mask entry
                return torch.ones(shape, dtype=dtype, device=like.device)
            return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(like)
        case {"mapping": items}:
            return {key: stand_in(item, like) for key, item in items.items()}
        case {"tuple": items}:
            return tuple(stand_in(item, like) for item in items)
        case {"list": items}:
            return [stand_in(item, like) for item in items]
    return outlined["value"]


def image_outline(size: int) -> dict[str, Any]:
    return {"shape": [2, 3, size, size], "dtype": "float32"}
