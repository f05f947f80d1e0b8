"""Transformers of other depths whose blocks together have as many parameters as a recipe's."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from orthores.errors import InputError
from orthores.models.factory import NAMED, create_model
from orthores.residual.rules.basic import Linear
from orthores.runs.config import RunConfig
from orthores.runs.experiment import build_experiment
from orthores.training.groups import block_parameters

SHAPE = ("model.depth", "model.width", "model.mlp_width")
_MOST_BLOCKS, _TOLERANCE = 1000, 0.05


def shapes_of_equal_size(recipe: RunConfig, depths: Sequence[int]) -> dict[str, dict[str, int]]:
    """The options of each shape, under its name in a study's grid. The heads stay as many."""
    if recipe.model.name not in NAMED or "heads" not in recipe.model.options:
        raise InputError(f"--depths takes our GPT or ViT, and not {recipe.model.name}")
    if not all(1 <= depth <= _MOST_BLOCKS for depth in depths):
        raise InputError(f"--depths must be from 1 to {_MOST_BLOCKS:,}")
    given = build_experiment(recipe, open_data=False, weights=False).task.net.architecture
    shapes = {f"depth={depth}": _shape(given, depth) for depth in sorted(depths)}
    return {name: {f"model.{k}": v for k, v in shape.items()} for name, shape in shapes.items()}


def _shape(given: dict[str, Any], depth: int) -> dict[str, int]:
    def block_size(**changes: int) -> int:
        with torch.device("meta"):
            options: dict[str, Any] = given | changes | {"depth": 1}
            net = create_model(policy=Linear(), **options)
        return sum(parameter.numel() for parameter in block_parameters(net))

    wanted = block_size() * given["depth"] / depth
    width = given["width"] * math.sqrt(given["depth"] / depth)
    # Rotary positions need pairs of features, and a GPU's fast attention needs eights.
    step = given["heads"] * (8 if width >= 256 else 2)
    shape = {"width": step * max(1, round(width / step))}
    if "mlp_width" in given:  # which makes up for the rounding
        one, two = (block_size(**shape, mlp_width=hidden) for hidden in (1, 2))
        shape["mlp_width"] = max(1, round(1 + (wanted - one) / (two - one)))
    error = block_size(**shape) / wanted - 1
    if abs(error) > _TOLERANCE:
        raise InputError(
            f"--depths: at {depth} blocks, the nearest width for {given['heads']} heads is "
            f"{shape['width']}, which misses the size by {error:+.0%}; choose another depth or "
            "fewer heads"
        )
    return {"depth": depth, **shape}
