"""Small random members of each supported family."""

import timm
import torch
import transformers
from timm.models import MlpMixer, ResNetV2, mlp_mixer

VIT = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}
_MIXER = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "num_blocks": 2, "num_classes": 5}
_SWIN = {"img_size": 16, "embed_dim": 8, "depths": (2, 1), "num_heads": (2, 2), "window_size": 2}
_CONVNEXT = {"dims": (8, 8, 12, 12), "depths": (1, 1, 2, 1), "patch_size": 2}
_RESNET = {"layers": (2, 1, 1, 1), "channels": (8, 8, 16, 16)}
_TRANSFORMER = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_TOKENS = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}


def _timm(name, options):
    return lambda: timm.create_model(name, num_classes=5, **options)


def _decoder(family, **options):
    options |= _TRANSFORMER | _TOKENS | {"num_key_value_heads": 1, "head_dim": 8}
    return lambda: transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **options)
    )


def _encoder(cls):
    options = _TRANSFORMER | {"image_size": 16, "patch_size": 8, "num_labels": 5}
    return lambda: cls(cls.config_class(**options))


def gpt2(**options):
    config = transformers.GPT2Config(
        n_embd=16, n_layer=2, n_head=2, n_positions=32, **_TOKENS, **options
    )
    return transformers.GPT2LMHeadModel(config)


_TWO_BLOCKS = [("attn", 16), ("mlp", 16)] * 2
_SWIN_SITES = [("attn", 8), ("mlp", 8)] * 2 + [("attn", 16), ("mlp", 16)]


def _conv(*widths):
    return [("conv", width) for width in widths]


# The builder, and each site's kind and width in forward order.
FAMILIES = {
    "vit": (_timm("vit_tiny_patch16_224", VIT), _TWO_BLOCKS),
    "deit_layer_scale": (_timm("deit3_small_patch16_224", VIT), _TWO_BLOCKS),
    "deit_distilled": (_timm("deit_tiny_distilled_patch16_224", VIT), _TWO_BLOCKS),
    "vit_registers": (_timm("vit_small_patch14_reg4_dinov2", VIT), _TWO_BLOCKS),
    "vit_post_norm": (_timm("vit_base_patch16_rpn_224", VIT), _TWO_BLOCKS),
    "vit_parallel": (_timm("vit_base_patch16_xp_224", VIT), [("attn", 16)] * 2),
    "vit_pooling": (_timm("vit_base_patch16_siglip_224", VIT), [*_TWO_BLOCKS, ("mlp", 16)]),
    "beit": (_timm("beit_base_patch16_224", VIT), _TWO_BLOCKS),
    "eva": (_timm("eva02_tiny_patch14_224", VIT), _TWO_BLOCKS),
    "swin": (_timm("swin_tiny_patch4_window7_224", _SWIN), _SWIN_SITES),
    "swinv2": (_timm("swinv2_tiny_window8_256", _SWIN), _SWIN_SITES),
    "mixer": (lambda: MlpMixer(**_MIXER), [("attn", 24), ("mlp", 24)] * 2),
    "resmlp": (
        lambda: MlpMixer(**_MIXER, block_layer=mlp_mixer.ResBlock, mlp_ratio=2),
        [("attn", 24), ("mlp", 24)] * 2,
    ),
    "gmlp": (
        lambda: MlpMixer(
            **_MIXER,
            block_layer=mlp_mixer.SpatialGatingBlock,
            mlp_layer=timm.layers.GatedMlp,
            mlp_ratio=2,
        ),
        [("mlp", 24)] * 2,
    ),
    "convnext": (_timm("convnext_tiny", _CONVNEXT), _conv(8, 8, 12, 12, 12)),
    "convnextv2": (_timm("convnextv2_atto", _CONVNEXT), _conv(8, 8, 12, 12, 12)),
    "resnet": (_timm("resnet18", _RESNET), _conv(8, 8, 8, 16, 16)),
    "seresnet": (_timm("seresnet50", _RESNET), _conv(32, 32, 32, 64, 64)),
    "resnetv2": (
        lambda: ResNetV2((2, 1), (32, 64), stem_chs=8, norm_layer="batchnorm2d", num_classes=5),
        _conv(32, 32, 64),
    ),
    "hf_vit": (_encoder(transformers.ViTForImageClassification), _TWO_BLOCKS),
    "hf_deit": (_encoder(transformers.DeiTForImageClassification), _TWO_BLOCKS),
    "gpt2": (gpt2, _TWO_BLOCKS),
    "llama": (_decoder("llama", tie_word_embeddings=True), _TWO_BLOCKS),
    "mistral": (_decoder("mistral"), _TWO_BLOCKS),
    "qwen2": (_decoder("qwen2"), _TWO_BLOCKS),
    "qwen3": (_decoder("qwen3"), _TWO_BLOCKS),
}


def build(family, *, awake=True):
    """The model in eval mode, and an input. `awake` fills what starts at or near zero."""
    model = FAMILIES[family][0]().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if awake and parameter.abs().max() < 1e-3:
                parameter.normal_(0, 0.5)
    if getattr(model, "main_input_name", None) == "input_ids":
        return model, torch.randint(1, 50, (2, 6))
    size = 32 if FAMILIES[family][1][0][0] == "conv" else 16
    return model, torch.randn(2, 3, size, size)


def logits(model, inputs):
    output = model(inputs)
    return getattr(output, "logits", output)
