"""The paper's pre-activation ResNet."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from orthores.errors import InputError, require_choice, require_positive, require_rate
from orthores.models.weights import LARGE_IMAGE, Init, initialise
from orthores.residual.installing import apply_policy
from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.site import ResidualSite

SIZES = {
    "resnetv2_18": {"depth": [2, 2, 2, 2], "bottleneck": False},
    "resnetv2_34": {"depth": [3, 4, 6, 3], "bottleneck": False},
    "resnetv2_50": {"depth": [3, 4, 6, 3], "bottleneck": True},
    "resnetv2_101": {"depth": [3, 4, 23, 3], "bottleneck": True},
    "resnetv2_152": {"depth": [3, 8, 36, 3], "bottleneck": True},
}


class _Block(nn.Module):
    def __init__(
        self, index: int, inputs: int, width: int, stride: int, bottleneck: bool, drop_path: float
    ) -> None:
        super().__init__()
        self.outputs = outputs = 4 * width if bottleneck else width
        if bottleneck:
            layers = [(inputs, width, 1, stride), (width, width, 3, 1), (width, outputs, 1, 1)]
        else:
            layers = [(inputs, width, 3, stride), (width, outputs, 3, 1)]
        self.branch = nn.Sequential()
        for fan_in, fan_out, kernel, step in layers:
            conv = nn.Conv2d(fan_in, fan_out, kernel, stride=step, padding=kernel // 2)
            self.branch.extend([nn.BatchNorm2d(fan_in), nn.ReLU(inplace=True), conv])
        reshapes = stride != 1 or inputs != outputs
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride=stride) if reshapes else nn.Identity()
        self.drop_path = DropPath(drop_path)
        self.residual = ResidualSite(
            SiteInfo(
                name=f"blocks.{index}.conv",
                block=index,
                kind="conv",
                width=outputs,
                feature_dim=1,
                read_only_output=True,
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(self.shortcut(x), self.drop_path(self.branch(x)))

    def forward_checkpointed(self, x: Tensor) -> Tensor:
        def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
            return nullcontext(), _buffers_restored(self)

        if torch.compiler.is_compiling():  # a compiled recomputation has no side effects
            return checkpoint(self, x, use_reentrant=False)
        return checkpoint(self, x, use_reentrant=False, context_fn=contexts)


@contextmanager
def _buffers_restored(module: nn.Module) -> Iterator[None]:
    """Recomputation would otherwise count each batch twice in BatchNorm's running statistics."""
    saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.data.copy_(value)


class ResNetV2(nn.Module):
    """Maps images `[batch, 3, height, width]` to logits.

    Args:
        num_classes: The number of logits.
        image_size: The side of the input, which only chooses the stem.
        depth: The number of blocks in each stage.
        bottleneck: Three convolutions a block, with a fourfold output, in place of two.
        policy: The residual rule.
        width: The channels of the first stage; 64 unless given.
        stem: The first layers: small (3x3) or imagenet (7x7, stride 2, max pooling). Null gives
            imagenet above 128 px.
        final_norm: A LayerNorm before the head.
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
        depth: Sequence[int],
        bottleneck: bool,
        policy: Policy,
        width: int = 64,
        stem: Literal["small", "imagenet"] | None = None,
        final_norm: bool = False,
        drop_path: float = 0.0,
        init: Init = "default",
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(depth, Sequence) or not depth:
            message = f"depth must be blocks per stage, such as [2, 2, 2, 2], not {depth}"
            raise InputError(message, key="depth")
        require_positive(num_classes=num_classes, image_size=image_size)
        require_positive(width=width, depth=min(depth))
        require_rate(drop_path=drop_path)
        stem = stem or ("imagenet" if image_size > LARGE_IMAGE else "small")
        require_choice("stem", stem, ["small", "imagenet"])
        self.checkpointing = checkpointing
        # Channels-last is faster, but on CPUs torch 2.14 corrupts memory in the backward pass of
        # a strided 1x1 convolution over very few channels.
        self.channels_last = width >= 16
        kernel, stride = (7, 2) if stem == "imagenet" else (3, 1)
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, kernel, stride=stride, padding=kernel // 2),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(3, stride=2, padding=1) if stem == "imagenet" else nn.Identity(),
        )
        self.blocks: Any = nn.ModuleList()
        channels = width
        for stage, count in enumerate(depth):
            for position in range(count):
                stride = 2 if stage > 0 and position == 0 else 1
                index = len(self.blocks)
                block = _Block(index, channels, width * 2**stage, stride, bottleneck, drop_path)
                self.blocks.append(block)
                channels = block.outputs
        self.norm = nn.LayerNorm(channels) if final_norm else nn.Identity()
        self.head = nn.Linear(channels, num_classes)
        if init != "default":
            initialise(self, init)
        apply_policy(self, policy)

    def forward(self, images: Tensor) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        x = self.stem(images.contiguous(memory_format=layout))
        recompute = self.checkpointing and torch.is_grad_enabled()
        for block in self.blocks:
            x = block.forward_checkpointed(x) if recompute else block(x)
        return self.head(self.norm(x.mean((2, 3))))

    def get_classifier(self) -> nn.Module:
        """The last layer, whose input is the final features. timm's models have this too."""
        return self.head
