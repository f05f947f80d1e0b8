"""transformers' image classifiers and backbones by name, with residual sites."""

import re
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from orthores.errors import InputError, require_positive
from orthores.formats.images.decoding import Fitting
from orthores.models.hugging_face import (
    naming_errors,
    read_settings,
    require_plain_weights,
    source_of,
    without_code,
)
from orthores.models.weights import resampled
from orthores.residual.policy import Policy
from orthores.residual.probe import side_pass
from orthores.retrofitting import retrofit

_HEAD = re.compile(r"\w*(classifier|head)")  # how the names of its weights start
_USUAL_CROP = 0.875  # which some processors apply without listing it
_OF_CLASSES = ("id2label", "label2id")  # the data gives these
_ROUNDING_LEVELS = 3  # of 255, between two libraries' resampling


class TransformersClassifier(nn.Module):
    """From images to logits. A model that has no classifier gets a linear `head`."""

    def __init__(self, model: Any, head: nn.Linear | None = None) -> None:
        super().__init__()
        self.model, self.head = model, head

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images)
        return output.logits if self.head is None else self.head(output.pooler_output.flatten(1))

    def get_classifier(self) -> nn.Module | tuple[nn.Module, ...]:
        """The last layer, whose input is the final features. A distilled model has two."""
        layers = [(name, one) for name, one in self.model.named_modules() if _HEAD.match(name)]
        heads = [self.head] if self.head else [one for _, one in layers if type(one) is nn.Linear]
        return heads[0] if len(heads) == 1 else tuple(heads)


def create_image_model(
    *,
    arch: str,
    policy: Policy,
    num_classes: int,
    image_size: int = 224,
    config: dict[str, Any] | None = None,
    checkpointing: bool = False,
    pretrained: bool = False,
) -> nn.Module:
    """A stock transformers image model in float32, with residual sites put into it.

    Args:
        arch: hf/NAME, with a name on the Hugging Face Hub or a folder.
        policy: The residual rule.
        num_classes: The number of logits. The head starts afresh unless it has as many.
        image_size: The side of the square input, in pixels.
        config: Entries that replace those of the model's config.json, such as
            {num_hidden_layers: 2}. With a model_type they are the whole config.
        checkpointing: Recompute each block during backward, to save memory.
        pretrained: Download the model's weights, which must be safetensors. Images are then
            prepared as its processor prepares them, and by default at its size.
    """
    require_positive(num_classes=num_classes, image_size=image_size)
    example = torch.randn(2, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))
    with naming_errors(arch):
        settings = _image_settings(arch, config or {})
        settings.num_labels = num_classes
        model = _load(arch, settings) if pretrained else _build(settings)
        model, output = _at_size(model, example)
        head = None
        if "logits" not in output:
            if output.get("pooler_output") is None:
                raise InputError("is a backbone that gives no pooled features to classify")
            head = nn.Linear(output.pooler_output[0].numel(), num_classes)
        if checkpointing:
            model.activation_checkpointing_enable()
        net: Any = retrofit(TransformersClassifier(model, head), policy, example)
    # With its whole config stored, the model can be built again without its source.
    entries = without_code(model.config.to_diff_dict())
    net.resolved_options = {"config": {k: v for k, v in entries.items() if k not in _OF_CLASSES}}
    if pretrained:
        net.data_memory = {"preprocessing": published_memory(arch)["preprocessing"]}
    return net


def published_memory(arch: str) -> dict[str, Any]:
    """What the pretrained model expects of the data. A backbone has no classes."""
    with naming_errors(arch):
        settings = _image_settings(arch, {})
        names = [name for _, name in sorted(settings.id2label.items())]
        classes = _as_wordnet_ids(names) if _has_head(settings) else None
        return {"classes": classes, "preprocessing": dict(_preprocessing(source_of(arch)))}


def _has_head(settings: Any) -> bool:
    return any("ForImageClassification" in name for name in settings.architectures or ())


def _image_settings(arch: str, given: dict[str, Any]) -> Any:
    settings = read_settings(arch, given)
    if settings.model_type.startswith("timm"):
        raise InputError("is a timm model; name it as timm/NAME")
    _auto_class(settings)
    # Building any other part may fetch models. These two are CLIP's.
    if settings.sub_configs.keys() - {"vision_config", "text_config"}:
        raise InputError("is made of several models, not one image model")
    return settings


def _auto_class(settings: Any) -> Any:
    import transformers

    if type(settings) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return transformers.AutoModelForImageClassification
    if type(settings) in transformers.MODEL_FOR_BACKBONE_MAPPING:
        return transformers.AutoModel
    raise InputError(f"is a {settings.model_type} model, not an image classifier or backbone")


def _build(settings: Any) -> Any:
    return _auto_class(settings).from_config(settings, dtype=torch.float32, trust_remote_code=False)


def _load(arch: str, settings: Any) -> Any:
    from transformers.utils import logging

    require_plain_weights(arch, settings)
    level = logging.get_verbosity()
    logging.set_verbosity_error()  # it would warn of the new head, and the rest is judged below
    try:
        model, report = _auto_class(settings).from_pretrained(
            source_of(arch),
            config=settings,
            dtype=torch.float32,
            trust_remote_code=False,
            use_safetensors=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    finally:
        logging.set_verbosity(level)
    absent = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    wrong = {name for name in absent if not _HEAD.match(name)}
    if wrong := wrong | set(report["missing_keys"] if _has_head(settings) else ()):
        raise InputError(f"its weights lack {len(wrong)} tensor(s), such as {min(wrong)}")
    return model


def _at_size(model: Any, example: Tensor) -> tuple[Any, Any]:
    """The model for images of this size, and its output. Some resample their own positions."""
    size, settings = example.shape[-1], model.config
    vision = getattr(settings, "vision_config", settings)
    patch = getattr(vision, "patch_size", None)
    if isinstance(patch, int) and size % patch and size != getattr(vision, "image_size", None):
        raise InputError(f"its patch_size {patch} does not divide image_size {size}")
    with suppress(ValueError, RuntimeError), side_pass(model):
        return model, model(pixel_values=example)

    vision.image_size = size
    resized, weights = _build(settings), model.state_dict()
    for name, own in resized.state_dict().items():
        if weights[name].shape != own.shape:
            weights[name] = resampled(name, weights[name], own.shape)
        if weights[name].shape != own.shape:
            raise InputError(f"its {name} cannot be resampled for images of {size} px")
    resized.load_state_dict(weights)
    with side_pass(resized):
        return resized, resized(pixel_values=example)


def _as_wordnet_ids(names: list[str]) -> list[str]:
    """ImageNet's classes get the names of their folders. Any others keep their own."""
    from timm.data import ImageNetInfo

    imagenet = ImageNetInfo()
    pairs = zip(names, imagenet.label_descriptions(detailed=False), strict=False)
    alike = sum(ours.split(",")[0] == theirs.split(",")[0] for ours, theirs in pairs)
    is_imagenet = len(names) == imagenet.num_classes() and alike >= 0.99 * len(names)
    return imagenet.label_names() if is_imagenet else names


@cache
def _preprocessing(source: str) -> dict[str, Any]:
    """Processors word their steps in many ways, so each reading is tried against the processor."""
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    noise = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(75, 100, 3), dtype="uint8")
    )
    (expected,) = processor(noise, return_tensors="pt")["pixel_values"].numpy()
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = np.broadcast_to(mean, 3).astype(float), np.broadcast_to(std, 3).astype(float)
    levels = 255 * (expected * std[:, None, None] + mean[:, None, None])

    size, side = levels.shape[-1], processor.size.get("shortest_edge") or processor.size["height"]
    sides = side, int(side / (getattr(processor, "crop_pct", None) or _USUAL_CROP))
    interpolation = Image.Resampling(processor.resample).name.lower()
    for resize, scaled in product(("center", "squash"), sides):
        fitting = Fitting(resize, interpolation, size / scaled, "transformers")
        ours = fitting.square(noise, size)
        if ours.shape == levels.shape and np.abs(ours - levels).max() <= _ROUNDING_LEVELS:
            statistics = {"mean": mean.tolist(), "std": std.tolist()}
            return {"image_size": size, **statistics, **fitting.as_plain()}
    raise InputError(f"its {type(processor).__name__} does more than resize, crop and normalise")
