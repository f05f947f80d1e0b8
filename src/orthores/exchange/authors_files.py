"""The checkpoint files that the code of the paper's authors writes."""

import argparse
import math
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from orthores.errors import InputError
from orthores.exchange.architectures import build
from orthores.exchange.export_folder import StoredModel
from orthores.residual.policy import Policy
from orthores.residual.rules.basic import Linear, Orthogonal
from orthores.residual.spec import to_spec

_PRESETS = {"s": ("vit_s", 384), "b": ("vit_b", 768), "l": ("vit_l", 1024), "h": ("vit_h", 1280)}
_RULE_ARGUMENTS = {"orthogonal_residual", "orthogonal_method", "orthogonal_eps"}
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# The image size, mean and standard deviation of their recipes.
_DATASETS = {
    "cifar10": (32, [0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]),
    "cifar100": (32, [0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761]),
    "tinyimagenet": (64, *_IMAGENET),
    "imagenet": (224, *_IMAGENET),
    "imagenet1k": (224, *_IMAGENET),
}


def is_authors_checkpoint(content: Any) -> bool:
    return (
        isinstance(content, dict)
        and isinstance(content.get("model"), Mapping)
        and isinstance(content.get("args"), argparse.Namespace | dict)
    )


def read_authors_checkpoint(content: dict[str, Any], policy: Policy | None) -> StoredModel:
    """Their model under our names. `policy` stands in for the rule that their `args` name."""
    from orthores.models import load_authors_weights

    args = content["args"] if isinstance(content["args"], dict) else vars(content["args"])
    policy = policy or _policy(args)
    dataset = _DATASETS.get(re.sub(r"[\W_]", "", str(args.get("dataset")).lower()))
    try:
        architecture = _architecture(args, content["model"], dataset[0] if dataset else 32)
    except (KeyError, IndexError, AttributeError, TypeError) as error:
        raise InputError(f"its tensors do not fit args.model ({error!r})") from error
    model = build(architecture, Linear())
    load_authors_weights(model, content["model"])
    preprocessing = None
    if dataset:
        size = architecture["image_size"]
        preprocessing = {"image_size": size, "mean": list(dataset[1]), "std": list(dataset[2])}
    return StoredModel(
        weights=model.state_dict(),
        architecture=architecture,
        policy=to_spec(policy),
        preprocessing=preprocessing,
    )


def _policy(args: dict[str, Any]) -> Policy:
    advice = "say which rule to use with load(path, policy=...)"
    for name in sorted(args.keys() - _RULE_ARGUMENTS):
        unset = args[name] is False or args[name] in (None, "", "default", [])
        if re.search("ortho|residual", name) and not unset:
            raise InputError(f"args.{name} is {args[name]!r}, which may change the rule; {advice}")
    if args.get("orthogonal_residual") not in (True, False):
        raise InputError(f"args.orthogonal_residual is neither true nor false; {advice}")
    if not args["orthogonal_residual"]:
        return Linear()
    method, eps = args.get("orthogonal_method"), args.get("orthogonal_eps", 1e-6)
    if method == "global":
        raise InputError(
            "args.orthogonal_method is 'global', but the authors' code at commit 4f663d3 runs the "
            "feature-wise rule when asked for that one; pass policy=Orthogonal() if that code "
            "trained these weights, or policy=Orthogonal(scope='global') if they are really global"
        )
    if method not in ("feature", "channel"):
        raise InputError(f"args.orthogonal_method is {method!r}, which is not known; {advice}")
    if type(eps) not in (int, float):
        raise InputError(f"args.orthogonal_eps is {eps!r}, not a number; {advice}")
    return Orthogonal(eps=float(eps))


def _architecture(
    args: dict[str, Any], weights: Mapping[str, Tensor], image_size: int
) -> dict[str, Any]:
    shapes = {
        re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor.shape
        for name, tensor in weights.items()
    }

    def count(prefix: str) -> int:
        return len({name.split(".")[1] for name in shapes if name.startswith(f"{prefix}.")})

    family = str(args.get("model")).lower()
    if family == "vit":
        width, _, patch, _ = shapes["patchify.weight"]
        # The number of heads is in no tensor's shape.
        arch, preset_width = _PRESETS.get(str(args.get("preset")).lower(), (None, None))
        if width != preset_width:
            raise InputError(
                f"args.preset is {args.get('preset')!r}, which does not have the weights' width "
                f"{width}, so the number of heads is unknown; build the model with create_model "
                "and use load_authors_weights"
            )
        return {
            "arch": arch,
            "num_classes": shapes["classifier.1.weight"][0],
            "image_size": patch * math.isqrt(shapes["pos_embed"][1]),
            "patch_size": patch,
            "depth": count("blocks"),
        }
    if match := re.fullmatch(r"resnet(18|34|50|101|152)", family):
        final_norm = "linear.1.weight" in shapes
        return {
            "arch": f"resnetv2_{match[1]}",
            "num_classes": shapes["linear.1.weight" if final_norm else "linear.weight"][0],
            "image_size": image_size,
            "width": shapes["pre.0.weight"][0],
            "depth": [count(f"stage{stage}") for stage in range(1, 5)],
            "stem": "small",
            "final_norm": final_norm,
        }
    raise InputError(f"args.model is {args.get('model')!r}; expected vit or resnet18 to resnet152")
