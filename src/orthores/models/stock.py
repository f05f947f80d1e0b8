"""timm's models by name, with residual sites."""

import difflib
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_data_config
from torch import Tensor, nn

from orthores.errors import InputError, require_positive, require_rate
from orthores.residual.installing import apply_policy
from orthores.residual.policy import Policy
from orthores.residual.rules.basic import Linear
from orthores.residual.rules.learned import starts_closed
from orthores.residual.site import ResidualSite
from orthores.retrofitting.installing import mark_stuck_sites, retrofit
from orthores.retrofitting.pretrained import warn_if_function_changes
from orthores.retrofitting.values import image_outline, stand_in

_NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)
# Arguments of timm's that one of ours sets. A stored model must name no file and no download.
_SET_BY = {
    "num_classes": "the data",
    "img_size": "image_size",
    "patch_size": "patch_size",
    "drop_path_rate": "drop_path",
    **dict.fromkeys(("pretrained", "pretrained_cfg", "pretrained_cfg_overlay"), "pretrained"),
    **dict.fromkeys(("checkpoint_path", "cache_dir"), "pretrained"),
}


def create_timm_model(
    *,
    arch: str,
    policy: Policy,
    num_classes: int,
    image_size: int = 32,
    patch_size: int | None = None,
    drop_path: float = 0.0,
    checkpointing: bool = False,
    pretrained: bool | str = False,
    timm_args: dict[str, Any] | None = None,
) -> nn.Module:
    """A stock timm model, with residual sites put into it.

    Args:
        arch: timm/NAME.
        policy: The residual rule.
        num_classes: The number of logits.
        image_size: The side of the square input, in pixels.
        patch_size: Overrides the patch side, in a model that has one.
        drop_path: The probability of dropping a branch, which rises with depth to this value.
        checkpointing: Recompute each block during backward, to save memory.
        pretrained: True downloads the model's weights, and a path reads them from a file. Images
            are then cropped and normalised as those weights expect.
        timm_args: Further arguments of timm's constructor, such as {drop_rate: 0.1}.
    """
    require_positive(num_classes=num_classes, image_size=image_size)
    require_positive(patch_size=1 if patch_size is None else patch_size)
    require_rate(drop_path=drop_path)
    name = arch.removeprefix("timm/")
    config = timm_config(name)
    options: dict[str, Any] = {"num_classes": num_classes, "drop_path_rate": drop_path}
    if config.fixed_input_size:
        options["img_size"] = image_size
    if patch_size is not None:
        options["patch_size"] = patch_size
    if reserved := sorted(_SET_BY.keys() & (timm_args or {})):
        raise InputError(f"timm_args cannot hold {reserved[0]}, which {_SET_BY[reserved[0]]} sets")
    options |= timm_args or {}
    if pretrained is True and not config.has_weights:
        raise InputError(f"timm/{name} has no pretrained weights")
    if isinstance(pretrained, str):
        model = _build_from_file(name, options, Path(pretrained).expanduser())
    else:
        model = _build(name, options, pretrained=pretrained)

    # timm would drop the pixels beyond the last whole patch.
    patch = getattr(getattr(model, "patch_embed", None), "patch_size", None)
    as_published = patch_size is None and image_size == config.input_size[-1]
    if isinstance(patch, tuple) and image_size % patch[0] and not as_published:
        raise InputError(
            f"timm/{name}: patch_size {patch[0]} does not divide image_size {image_size}"
        )
    if checkpointing:
        try:
            model.set_grad_checkpointing(True)
        except (AssertionError, AttributeError, NotImplementedError) as error:
            raise InputError(f"checkpointing is set, but timm/{name} has no such option") from error
    try:
        example = stand_in(image_outline(image_size), next(model.parameters()))
        apply_policy(retrofit(model, Linear(), example), policy)
    except InputError as error:
        raise InputError(f"timm/{name} at {image_size} px: {error}") from error
    if pretrained:
        model.data_memory = {"preprocessing": _preprocessing(model.pretrained_cfg)}
        warn_if_function_changes(model, arch)
    else:
        _open_branches(model)
    mark_stuck_sites(model, example)
    return model


def _open_branches(model: nn.Module) -> None:
    """timm starts some branches' last norm at zero. Under ReZero's zero, neither would move."""
    for block in model.modules():
        sites = [child for child in block.children() if isinstance(child, ResidualSite)]
        if any(starts_closed(site.update) for site in sites):
            for norm in (module for module in block.modules() if isinstance(module, _NORMS)):
                if norm.weight is not None and not norm.weight.any():
                    nn.init.ones_(norm.weight)


def published_memory(arch: str) -> dict[str, Any]:
    """What the pretrained model expects of the data. Its classes are WordNet ids, if it has any."""
    config = timm_config(arch.removeprefix("timm/")).to_dict()
    if config["input_size"][1] != config["input_size"][2]:
        raise InputError(f"{arch} was trained on images that are not square; fine-tune it first")
    subset = infer_imagenet_subset(config)
    return {
        "classes": ImageNetInfo(subset).label_names() if subset else None,
        "preprocessing": _preprocessing(config) | {"image_size": config["input_size"][-1]},
    }


def _preprocessing(config: dict[str, Any]) -> dict[str, Any]:
    """How timm prepares an image for these weights, in the words of a checkpoint."""
    settings = resolve_data_config(pretrained_cfg=config)
    return {
        "mean": [*map(float, settings["mean"])],
        "std": [*map(float, settings["std"])],
        "library": "timm",
        "resize": settings["crop_mode"],
        "interpolation": settings["interpolation"],
        "crop_fraction": float(settings["crop_pct"]),
    }


def timm_config(name: str) -> Any:
    """timm's record of a built-in model. A name that points to a hub or a folder is refused."""
    architecture = name.partition(".")[0]
    if ":" in name or not timm.is_model(architecture):
        close = difflib.get_close_matches(architecture, timm.list_models())
        hint = f"did you mean {' or '.join(close)}?" if close else "see timm.list_models()"
        raise InputError(f"timm has no built-in model named {name!r}; {hint}")
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        known = ", ".join(timm.list_pretrained(f"{architecture}.*")) or "none"
        raise InputError(f"timm has no weights named {name!r} (it has: {known})") from error


def _build_from_file(name: str, options: dict[str, Any], path: Path) -> Any:
    """timm resizes position embeddings. The head starts afresh, as its classes are unknown."""
    weights = _read_weights(path)
    source = {"state_dict": dict(weights), "num_classes": -1}
    model = _build(name, options, pretrained=True, pretrained_cfg_overlay=source)
    model.pretrained_cfg.pop("state_dict", None)
    # Beside a new head, timm passes over any other weights that are missing or left over.
    heads = model.pretrained_cfg.get("classifier") or ()
    in_head = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
    known = model.state_dict().keys() | dict(model.named_buffers()).keys()
    own = {key for key in model.state_dict() if not key.endswith("num_batches_tracked")}
    faults = {"missing": own - weights.keys(), "unexpected": weights.keys() - known}
    for fault, keys in faults.items():
        if wrong := sorted(key for key in keys if not key.startswith(in_head)):
            raise InputError(
                f"{path}: does not fit timm/{name}: {len(wrong)} {fault}, such as {wrong[0]}",
                key="pretrained",
            )
    return model


def _read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"pretrained must be true, false or a file, not {path}", key="pretrained")
    try:
        # It prefers averaged weights, as timm's own scripts do.
        return timm.models.load_state_dict(str(path), use_ema=True, weights_only=True)
    except Exception as error:  # both readers reject a bad file in many ways
        raise InputError(
            f"{path}: is neither safetensors nor a state dict of plain tensors", key="pretrained"
        ) from error


def _build(name: str, options: dict[str, Any], **source: Any) -> Any:
    try:
        return timm.create_model(name, **source, **options)
    except Exception as error:  # timm, the hub client and its HTTP library each have their own
        if isinstance(error, TypeError):
            if "'drop_path_rate'" in str(error) and options.get("drop_path_rate") == 0:
                return _build(name, options | {"drop_path_rate": None}, **source)
            for option, value in options.items():
                if repr(option) in str(error):
                    ours = _SET_BY.get(option, f"timm_args.{option}")
                    message = f"{ours} is set to {value}, but timm/{name} has no such option"
                    raise InputError(message) from error
        loads = source["pretrained"]
        action = "download or load the pretrained weights" if loads else "build the model"
        raise InputError(f"timm/{name}: cannot {action} with {options}: {error!r}") from error
