"""The paper's Vision Transformer."""

import math
from functools import partial
from typing import Any, Literal

import torch
from timm.layers import DropPath, Mlp
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from orthores.errors import InputError, require_choice, require_positive, require_rate
from orthores.models.attention import attend
from orthores.models.weights import LARGE_IMAGE, Init, initialise
from orthores.residual.installing import apply_policy
from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.site import ResidualSite
from orthores.residual.update import Branch, State, Wiring

SIZES = {
    "vit_nano": {"width": 96, "depth": 6, "heads": 3},
    "vit_s": {"width": 384, "depth": 6, "heads": 6},
    "vit_b": {"width": 768, "depth": 12, "heads": 12},
    "vit_l": {"width": 1024, "depth": 24, "heads": 16},
    "vit_h": {"width": 1280, "depth": 32, "heads": 16},
}


class _TanhGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and x.is_cpu:
            # The same function, as (1 + tanh(u)) / 2 = sigmoid(2u); a CPU's tanh is slow.
            return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
        return functional.gelu(x, approximate="tanh")


class _Attention(nn.Module):
    """Multi-head self-attention, with the names that timm gives its layers."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1)
        )
        attended = attend(q, k, v)
        return self.proj(attended.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, index: int, width: int, heads: int, drop_path: float) -> None:
        super().__init__()
        info = partial(SiteInfo, block=index, width=width, read_only_output=True, prefix_tokens=1)
        self.norm1 = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.attn = _Attention(width, heads)
        self.attn_residual = ResidualSite(info(name=f"blocks.{index}.attn", kind="attn"))
        self.norm2 = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.mlp = Mlp(width, 4 * width, act_layer=_TanhGELU)
        self.mlp_residual = ResidualSite(info(name=f"blocks.{index}.mlp", kind="mlp"))
        self.drop_path = DropPath(drop_path)

    def forward(self, state: State) -> State:
        state = self.attn_residual.run(state, self.norm1, lambda h: self.drop_path(self.attn(h)))
        return self.mlp_residual.run(state, self.norm2, lambda h: self.drop_path(self.mlp(h)))

    def branches(self) -> list[Branch]:
        *queries_and_keys, values = self.attn.qkv.weight.chunk(3)
        value_weights = [values, self.attn.proj.weight]
        return [
            Branch(self.attn_residual, self.norm1, value_weights, queries_and_keys),
            Branch(self.mlp_residual, self.norm2, [self.mlp.fc1.weight, self.mlp.fc2.weight]),
        ]


class ViT(nn.Module):
    """Maps images `[batch, 3, size, size]` to logits.

    Args:
        num_classes: The number of logits.
        image_size: The side of the square input, in pixels.
        patch_size: A patch's side. Null gives 16 above 128 px, else an eighth of the image (at
            least 4).
        width: The size of a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        policy: The residual rule.
        final_norm: A LayerNorm before the head.
        pool: What the head reads: the class token, or the mean of the patches.
        drop_path: The probability of dropping a branch for a sample, the same in every block.
        init: For convolutions and linear layers: PyTorch's default, or xavier (uniform), kaiming
            (normal, fan-in) or orthogonal weights with zero biases.
        checkpointing: Recompute each block during backward, to save memory.
    """

    def __init__(
        self,
        *,
        num_classes: int,
        image_size: int = 32,
        patch_size: int | None = None,
        width: int,
        depth: int,
        heads: int,
        policy: Policy,
        final_norm: bool = True,
        pool: Literal["token", "mean"] = "token",
        drop_path: float = 0.0,
        init: Init = "default",
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        if patch_size is None:
            patch_size = 16 if image_size > LARGE_IMAGE else max(4, image_size // 8)
        require_positive(num_classes=num_classes, image_size=image_size, patch_size=patch_size)
        require_positive(width=width, depth=depth, heads=heads)
        require_rate(drop_path=drop_path)
        require_choice("pool", pool, ["token", "mean"])
        if image_size % patch_size:
            message = f"patch_size {patch_size} does not divide image_size {image_size}"
            raise InputError(message, key="patch_size")
        if width % heads:
            raise InputError(f"heads {heads} does not divide width {width}", key="heads")
        self.image_size, self.pool, self.checkpointing = image_size, pool, checkpointing
        self.patch_embed = nn.Conv2d(3, width, patch_size, stride=patch_size)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, (image_size // patch_size) ** 2, width))
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.blocks: Any = nn.ModuleList(_Block(i, width, heads, drop_path) for i in range(depth))
        self.norm = nn.LayerNorm(width) if final_norm else nn.Identity()
        self.head = nn.Linear(width, num_classes)
        if init != "default":
            initialise(self, init)
        apply_policy(self, policy, new_weights=True)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-2:] != (self.image_size, self.image_size):
            raise InputError(
                f"this ViT takes images of {self.image_size} px, not {tuple(images.shape[-2:])}"
            )
        x = self.patch_embed(images).flatten(2).transpose(1, 2) + self.pos_embed
        x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], dim=1)
        state = self.blocks[0].attn_residual.enter(x)
        for block in self.blocks:
            if self.checkpointing and torch.is_grad_enabled():
                state = checkpoint(block, state, use_reentrant=False)
            else:
                state = block(state)
        return self.head(self.blocks[-1].mlp_residual.leave(state, self.norm, self._pooled))

    def _pooled(self, x: Tensor) -> Tensor:
        return x[:, 0] if self.pool == "token" else x[:, 1:].mean(1)

    def residual_wiring(self) -> Wiring:
        return Wiring([branch for block in self.blocks for branch in block.branches()], self.norm)

    def get_classifier(self) -> nn.Module:
        """The last layer, whose input is the final features. timm's models have this too."""
        return self.head
