"""The paper's Vision Transformer."""

import math
from typing import Any

import torch
from timm.layers import DropPath, Mlp
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from orthores.errors import InputError
from orthores.residual.policy import Policy, SiteInfo, is_tokenwise
from orthores.residual.site import ResidualSite, apply_policy

__all__ = ["ViT"]


class _TanhGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and x.is_cpu:
            # The same function, as (1 + tanh(u)) / 2 = sigmoid(2u); a CPU's tanh is slow.
            return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
        return functional.gelu(x, approximate="tanh")


class _Attention(nn.Module):
    """Multi-head self-attention, named as timm's, that can answer for the class token alone."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor, class_token_only: bool = False) -> Tensor:
        if class_token_only:
            width, weight, bias = x.shape[-1], self.qkv.weight, self.qkv.bias
            q = functional.linear(x[:, :1], weight[:width], bias[:width])
            k, v = functional.linear(x, weight[width:], bias[width:]).chunk(2, -1)
        else:
            q, k, v = self.qkv(x).chunk(3, -1)
        q, k, v = (t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in (q, k, v))
        attended = functional.scaled_dot_product_attention(q, k, v)
        return self.proj(attended.transpose(1, 2).flatten(2))


class _Block(nn.Module):
    def __init__(self, index: int, width: int, heads: int, drop_path: float) -> None:
        super().__init__()

        def site(kind: str) -> ResidualSite:
            name = f"blocks.{index}.{kind}"
            return ResidualSite(
                SiteInfo(name=name, block=index, kind=kind, width=width, read_only_output=True)
            )

        self.norm1 = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.attn = _Attention(width, heads)
        self.attn_residual = site("attn")
        self.norm2 = nn.LayerNorm(width, eps=1e-6, elementwise_affine=False)
        self.mlp = Mlp(width, 4 * width, act_layer=_TanhGELU)
        self.mlp_residual = site("mlp")
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor, class_token_only: bool = False) -> Tensor:
        f = self.attn(self.norm1(x), class_token_only)
        x = self.attn_residual(x[:, :1] if class_token_only else x, self.drop_path(f))
        return self.mlp_residual(x, self.drop_path(self.mlp(self.norm2(x))))

    def may_skip_patches(self) -> bool:
        """Whether computing the class token alone is exact, and hides nothing from a hook."""
        watched = any(m._forward_hooks or m._forward_pre_hooks for m in self.modules())
        stock = type(self.attn.qkv) is nn.Linear and type(self.mlp) is Mlp  # no LoRA, no experts
        updates = self.attn_residual.update, self.mlp_residual.update
        return not watched and stock and all(is_tokenwise(update) for update in updates)


class ViT(nn.Module):
    """Maps images `[batch, 3, size, size]` to logits. `create_model` describes the arguments."""

    def __init__(
        self,
        *,
        num_classes: int,
        image_size: int,
        patch_size: int,
        width: int,
        depth: int,
        heads: int,
        policy: Policy,
        final_norm: bool = True,
        drop_path: float = 0.0,
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        if image_size % patch_size:
            raise InputError(f"patch_size {patch_size} does not divide image_size {image_size}")
        if width % heads:
            raise InputError(f"heads {heads} does not divide width {width}")
        self.image_size, self.checkpointing = image_size, checkpointing
        self.patch_embed = nn.Conv2d(3, width, patch_size, stride=patch_size)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, (image_size // patch_size) ** 2, width))
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.blocks: Any = nn.ModuleList(_Block(i, width, heads, drop_path) for i in range(depth))
        self.norm = nn.LayerNorm(width) if final_norm else nn.Identity()
        self.head = nn.Linear(width, num_classes)
        apply_policy(self, policy)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-2:] != (self.image_size, self.image_size):
            raise InputError(
                f"this ViT takes images of {self.image_size} px, not {tuple(images.shape[-2:])}"
            )
        x = self.patch_embed(images).flatten(2).transpose(1, 2) + self.pos_embed
        x = torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], dim=1)
        for block in self.blocks:
            # The head reads the class token alone, so the last block need not update the patches.
            class_token_only = block is self.blocks[-1] and block.may_skip_patches()
            if self.checkpointing and torch.is_grad_enabled():
                x = checkpoint(block, x, class_token_only, use_reentrant=False)
            else:
                x = block(x, class_token_only)
        return self.head(self.norm(x[:, 0]))

    def get_classifier(self) -> nn.Module:
        """The last layer, whose input is the final features. timm's models have this too."""
        return self.head
