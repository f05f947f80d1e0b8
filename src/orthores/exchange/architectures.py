"""A model's construction as plain data, and the model built again from it.

The data may come from anyone, so it can name no download, no file and no remote code.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from orthores.errors import InputError
from orthores.models.hugging_face import is_from_transformers
from orthores.residual.policy import Policy

_TRANSFORMERS = "transformers.models."
_TIMM_OPTIONS = {
    "num_classes",
    "in_chans",
    "img_size",
    "dynamic_img_size",
    "dynamic_img_pad",
    "global_pool",
    "patch_size",
    "embed_dim",
    "depth",
    "num_heads",
}
# Other attention implementations may be fetched from a hub.
_ATTENTION = ("eager", "sdpa")
# Settings by which a config names a model to fetch, or hands arguments on to timm.
_FETCHING = re.compile(r"backbone|use_pretrained_backbone|model_args|.*(_or_path|repo_id)")


def candidates(model: nn.Module, example: Any) -> Iterator[dict[str, Any]]:
    """Descriptions that may rebuild the model. Only trying them tells."""
    architecture = getattr(model, "architecture", None)
    if isinstance(architecture, dict):
        yield architecture
    elif type(model).__module__.startswith(_TRANSFORMERS) and hasattr(model, "config"):
        yield _describe_transformers(model)
    elif hasattr(model, "pretrained_cfg") and isinstance(example, Tensor):
        yield from _describe_timm(model, example)


def build(architecture: dict[str, Any], policy: Policy) -> nn.Module:
    """A model with random weights. One of `create_model` has sites under `policy`, others none."""
    own = partial(_build_own, policy=policy)
    builders: dict[str | None, Callable[[dict[str, Any]], nn.Module]]
    builders = {None: own, "timm": _build_timm, "transformers": _build_transformers}
    try:
        return builders[architecture.get("library")](architecture)
    except Exception as error:  # the libraries reject a bad option in any way
        cause = error if isinstance(error, InputError) else repr(error)
        raise InputError(f"architecture: cannot be built: {cause}") from error


def _build_own(architecture: dict[str, Any], policy: Policy) -> nn.Module:
    from orthores.models.factory import build_network

    options = dict(architecture)
    arch = options.pop("arch")
    if "/" in arch:  # a library's model, which would download its weights
        options.pop("pretrained", None)
    net: Any = build_network(arch, options, policy)
    if is_from_transformers(net):  # it is off for training
        net.config.use_cache = net.generation_config.use_cache
    return net


def _describe_timm(model: Any, example: Tensor) -> Iterator[dict[str, Any]]:
    """timm does not keep a model's arguments, so these are read off the model."""
    config = model.pretrained_cfg
    name = ".".join(filter(None, (config.get("architecture"), config.get("tag"))))
    options = {"num_classes": getattr(model, "num_classes", 0), "in_chans": example.shape[1]}
    if config.get("fixed_input_size"):
        size = getattr(getattr(model, "patch_embed", None), "img_size", None)
        options["img_size"] = list(size or example.shape[2:])
    if getattr(model, "dynamic_img_size", False):
        pads = getattr(model.patch_embed, "dynamic_img_pad", False)
        options |= {"dynamic_img_size": True, "dynamic_img_pad": pads}
    pool = getattr(model, "global_pool", None)
    pool = getattr(pool, "pool_type", pool)
    if isinstance(pool, str):
        options["global_pool"] = pool
    yield {"library": "timm", "name": name, "options": options}
    try:
        sizes = {
            "patch_size": model.patch_embed.patch_size[0],
            "embed_dim": model.embed_dim,
            "depth": len(model.blocks),
            "num_heads": model.blocks[0].attn.num_heads,
        }
    except AttributeError:  # not a ViT
        return
    yield {"library": "timm", "name": name, "options": options | sizes}


def _build_timm(architecture: dict[str, Any]) -> nn.Module:
    import timm

    from orthores.models.stock import timm_config

    name, options = architecture["name"], architecture["options"]
    timm_config(name)
    if unknown := sorted(options.keys() - _TIMM_OPTIONS):
        raise InputError(f"an export cannot set timm's option {unknown[0]!r}")
    return timm.create_model(name, pretrained=False, **options)


def _describe_transformers(model: Any) -> dict[str, Any]:
    config = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)  # may be a private path
    generation = getattr(model, "generation_config", None)
    attention = model.config._attn_implementation
    return {
        "library": "transformers",
        "class": type(model).__name__,
        "config": config,
        "generation_config": generation and json.loads(generation.to_json_string()),
        "attention": attention if attention in _ATTENTION else "sdpa",
        "without_pooler": getattr(model, "pooler", True) is None,
    }


def _build_transformers(architecture: dict[str, Any]) -> nn.Module:
    try:
        import transformers
    except ImportError as error:
        raise InputError("it needs transformers: pip install 'orthores[transformers]'") from error

    cls: Any = getattr(transformers, architecture["class"], None)
    known = isinstance(cls, type) and cls.__module__.startswith(_TRANSFORMERS)
    if not (known and issubclass(cls, transformers.PreTrainedModel)):
        raise InputError(f"{architecture['class']!r} is not a model that transformers has")
    if architecture["attention"] not in _ATTENTION:
        raise InputError(f"attention must be {' or '.join(_ATTENTION)}")
    settings = _local_settings(architecture["config"])
    config = cls.config_class.from_dict(settings, attn_implementation=architecture["attention"])
    model = cls(config, add_pooling_layer=False) if architecture["without_pooler"] else cls(config)
    if generation := architecture["generation_config"]:
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    return model


def _local_settings(config: dict[str, Any]) -> dict[str, Any]:
    """A config and those nested in it, without what could choose code."""
    if named := [k for k, v in config.items() if v and k[:1] != "_" and _FETCHING.fullmatch(k)]:
        raise InputError(f"the setting {named[0]!r} could name a file or a download")
    return {
        key: _local_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not key.startswith("_") and "implementation" not in key and key != "auto_map"
    }
