"""What users declare about their blocks, and what the first release declared about others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from orthores.errors import InputError

_KINDS = ("attn", "mlp", "conv")


@dataclass(frozen=True)
class BlockLayout:
    """What overrides the inference. `register_block` describes the fields."""

    kinds: tuple[str, ...] | None = None
    feature_dim: int | None = None
    causal: bool = False
    shared: bool = False
    # Nothing in the block changes a site's output in place before the block's last site.
    read_only_inside: bool = False


_ENCODER = BlockLayout(("attn", "mlp"), -1, read_only_inside=True)
_DECODER = BlockLayout(("attn", "mlp"), -1, causal=True, read_only_inside=True)
_PARALLEL = BlockLayout(("attn",), -1)  # attention and MLP share one addition
_MLP = BlockLayout(("mlp",), -1)
_CONV = BlockLayout(("conv",), feature_dim=1)

# Stored models name these blocks' sites, so the names are pinned. No class needs adding here.
# By name, so that neither library is imported for a model of the other.
_TIMM = {
    "layers.attention_pool": {"AttentionPoolLatent": _MLP},
    "models.beit": {"Block": _ENCODER},
    "models.convnext": {"ConvNeXtBlock": _CONV},
    "models.eva": {"EvaBlock": _ENCODER, "EvaBlockPostNorm": _ENCODER},
    "models.mlp_mixer": {"MixerBlock": _ENCODER, "ResBlock": _ENCODER, "SpatialGatingBlock": _MLP},
    "models.resnet": {"BasicBlock": _CONV, "Bottleneck": _CONV},
    "models.resnetv2": {"PreActBasic": _CONV, "PreActBottleneck": _CONV, "Bottleneck": _CONV},
    "models.swin_transformer": {"SwinTransformerBlock": _ENCODER},
    "models.swin_transformer_v2": {"SwinTransformerV2Block": _ENCODER},
    "models.swin_transformer_v2_cr": {"SwinTransformerV2CrBlock": _ENCODER},
    "models.vision_transformer": {
        "Block": _ENCODER,
        "ResPostBlock": _ENCODER,
        "ParallelThingsBlock": _ENCODER,
        "ParallelScalingBlock": _PARALLEL,
        "DiffParallelScalingBlock": _PARALLEL,
    },
    "models.vision_transformer_relpos": {"RelPosBlock": _ENCODER, "ResPostRelPosBlock": _ENCODER},
}
_TRANSFORMERS = {
    "deit": {"DeiTLayer": _ENCODER},
    "gpt2": {"GPT2Block": _DECODER},
    "llama": {"LlamaDecoderLayer": _DECODER},
    "mistral": {"MistralDecoderLayer": _DECODER},
    "qwen2": {"Qwen2DecoderLayer": _DECODER},
    "qwen3": {"Qwen3DecoderLayer": _DECODER},
    "vit": {"ViTLayer": _ENCODER},
}

_registered: dict[type, BlockLayout] = {}


def register_block(
    block_class: type[nn.Module],
    *,
    kinds: Sequence[str] | None = None,
    feature_dim: int | None = None,
    causal: bool = False,
    shared: bool = False,
) -> None:
    """Overrule what `retrofit` infers about this class, and subclasses that keep its forward.

    Args:
        block_class: The class whose code holds the residual additions.
        kinds: `attn`, `mlp` or `conv` for each residual addition, in the order in which they run.
            Each instance is then one block. Empty declares that its additions stay as they are.
        feature_dim: The stream's feature axis: -1 for tokens, 1 for NCHW feature maps. `retrofit`
            warns if the block's layers write another one.
        causal: A token must not see later ones, which rules out the global scope.
        shared: An instance may run several times in a pass, and all calls use the same sites.
    """
    if not (isinstance(block_class, type) and issubclass(block_class, nn.Module)):
        raise TypeError(f"block_class must be a subclass of nn.Module, not {block_class!r}")
    if isinstance(kinds, str) or any(kind not in _KINDS for kind in kinds or ()):
        raise InputError(f"kinds must be a list drawn from {', '.join(_KINDS)}, not {kinds!r}")
    if feature_dim is not None and (type(feature_dim) is not int or feature_dim == 0):
        raise InputError(f"feature_dim must be an axis other than the batch, not {feature_dim!r}")
    listed = None if kinds is None else tuple(kinds)
    _registered[block_class] = BlockLayout(listed, feature_dim, causal, shared)


def registration_of(module: nn.Module) -> BlockLayout | None:
    return _look_up(module, _registered.get)


def released_layout(module: nn.Module) -> BlockLayout | None:
    def find(cls: type) -> BlockLayout | None:
        match cls.__module__.split("."):
            case ["timm", *path]:
                return _TIMM.get(".".join(path), {}).get(cls.__qualname__)
            case ["transformers", "models", family, file] if file == f"modeling_{family}":
                return _TRANSFORMERS.get(family, {}).get(cls.__qualname__)
        return None

    return _look_up(module, find)


def _look_up(module: nn.Module, find: Callable[[type], BlockLayout | None]) -> BlockLayout | None:
    for cls in type(module).__mro__:
        layout = find(cls)
        if layout or "forward" in vars(cls):
            return layout
    return None
