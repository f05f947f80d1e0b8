"""Networks by name or import path. A network's options are its constructor's arguments."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from orthores.config.components import (
    Option,
    construct,
    find_class,
    options_of,
    plain_options,
    to_plain,
)
from orthores.errors import InputError
from orthores.models import gpt, hugging_face, resnet, vit
from orthores.residual.installing import apply_policy
from orthores.residual.policy import Policy
from orthores.residual.rules.basic import Linear, Orthogonal
from orthores.residual.site import find_sites, has_sites
from orthores.retrofitting import retrofit

_NOT_STORED = ("checkpointing", "pretrained")  # they do not describe the trained network


@dataclass(frozen=True)
class Architecture:
    """A constructor, and the arguments that a named size gives it.

    `data_memory` is for the data to recall before it is opened, such as a model's own tokenizer.
    `published_memory` gives the classes and the preprocessing of a pretrained image model.
    """

    constructor: Callable[..., nn.Module]
    size: Mapping[str, Any] = field(default_factory=dict, hash=False)
    data_memory: Mapping[str, Any] = field(default_factory=dict, hash=False)
    published_memory: Callable[[str], dict[str, Any]] | None = None

    @property
    def options(self) -> dict[str, Option]:
        """Null stands for the size's value."""
        options = {k: v for k, v in plain_options(self.constructor).items() if k not in _SUPPLIED}
        for name in options.keys() & self.size.keys():
            kind = options[name].type
            options[name] = replace(options[name], type=kind | None, default=None, required=False)
        return options


_SUPPLIED = ("arch", "policy")  # to a constructor that names them
NAMED = {
    **{name: Architecture(vit.ViT, size) for name, size in vit.SIZES.items()},
    **{name: Architecture(resnet.ResNetV2, size) for name, size in resnet.SIZES.items()},
    **{name: Architecture(gpt.GPT, size) for name, size in gpt.SIZES.items()},
}
PREFIXES = ("timm/NAME", "hf/NAME")


def find_architecture(arch: str, key: str = "arch", facts: Collection[str] = ()) -> Architecture:
    """The names of the data's `facts` tell whether hf/NAME is to read images or text."""
    if arch in NAMED:
        return NAMED[arch]
    if str(arch).startswith("timm/"):
        from orthores.models.stock import create_timm_model, published_memory

        return Architecture(create_timm_model, published_memory=published_memory)
    if str(arch).startswith(hugging_face.PREFIX) and "num_classes" in facts:
        from orthores.models import hugging_face_images as images

        return Architecture(images.create_image_model, published_memory=images.published_memory)
    if str(arch).startswith(hugging_face.PREFIX):
        tokenizer = {"tokenizer": hugging_face.source_of(arch)}
        return Architecture(hugging_face.create_causal_model, data_memory=tokenizer)
    names = dict.fromkeys([*NAMED, *PREFIXES], nn.Module)
    return Architecture(find_class(arch, nn.Module, names, key))


def expected_of_data(
    arch: str, options: Mapping[str, Any], facts: Collection[str]
) -> Mapping[str, Any]:
    """What the data must recall before it is opened."""
    found = find_architecture(arch, facts=facts)
    if found.published_memory and options["pretrained"] and arch.startswith(hugging_face.PREFIX):
        return {"default_image_size": found.published_memory(arch)["preprocessing"]["image_size"]}
    return found.data_memory


def create_model(
    arch: str, *, policy: Policy = Orthogonal(), example_input: Any = None, **options: Any
) -> nn.Module:
    """Build a network whose residual connections follow `policy`.

    Args:
        arch: A named size such as vit_s, resnetv2_18 or gpt_nano, timm/NAME for a stock timm model,
            hf/NAME for a transformers language model or, with `num_classes`, an image model, or
            the import path of an `nn.Module`.
        policy: The residual rule.
        example_input: As for `retrofit`, for a network that has no sites of its own.
        options: The arguments of the network's constructor, such as `num_classes` and `width`.
    """
    net = build_network(arch, options, policy)
    if not has_sites(net):
        if example_input is None:
            raise InputError(f"{arch} has no residual sites; pass example_input to find them")
        retrofit(net, policy, example_input)
    return net


def build_network(
    arch: str, options: Mapping[str, Any], policy: Policy, where: str = ""
) -> nn.Module:
    """`create_model`, except that a network without sites is returned as it is.

    `where` is the section of a config that holds the options.
    """
    found = find_architecture(arch, facts=options)
    named = options_of(found.constructor)
    for name, value in options.items():
        if name not in named:
            raise InputError(f"{name} is set to {value}, but {arch} has no such option", key=name)
    arguments = {n: o.default for n, o in found.options.items() if not o.required} | dict(options)
    given = {k: v for k, v in arguments.items() if v is not None or k not in found.size}
    try:
        arguments = to_plain({**found.size, **given})
    except TypeError as error:
        raise InputError(f"the options of {arch} could not be stored: {error}") from error

    supplied = {k: v for k, v in {"arch": arch, "policy": policy}.items() if k in named}
    net: Any = construct(found.constructor, arguments | supplied, where)
    if any(map(nn.parameter.is_lazy, net.parameters())):
        raise InputError(
            f"{arch} has lazy layers; give their sizes, which the data's facts can tell", key="arch"
        )
    if has_sites(net) and (applied := find_sites(net)[0].policy) is not policy:
        if "policy" in named and applied not in (Linear(), policy):
            raise InputError(
                f"{arch} was given the policy {policy}, but applied {applied}", key="arch"
            )
        apply_policy(net, policy, new_weights=True)
    unstored = _NOT_STORED if "." not in arch.partition("/")[0] else ()  # a user's may shape it
    # What `orthores.load` needs to build this network again.
    arguments |= getattr(net, "resolved_options", {})
    net.architecture = {"arch": arch} | {k: v for k, v in arguments.items() if k not in unstored}
    return net


def needs_download(architecture: Mapping[str, Any]) -> bool:
    """Whether building it would fetch anything. What `build_network` stores never does."""
    is_on_hub = str(architecture.get("arch")).startswith(hugging_face.PREFIX)
    return is_on_hub and not hugging_face.is_whole(architecture.get("config"))


def attention_heads(architecture: Mapping[str, Any]) -> int | None:
    """The one size of a transformer that the shapes of its weights do not show."""
    size = NAMED[architecture["arch"]].size if architecture["arch"] in NAMED else {}
    return {**size, **architecture}.get("heads")


def output_layers(net: nn.Module) -> list[nn.Module]:
    """The layers whose input is the final features, if the network says. DeiT has two."""
    get_classifier = getattr(net, "get_classifier", None)
    heads = get_classifier() if get_classifier else ()
    return list(heads) if isinstance(heads, tuple) else [heads]
