"""A whole task: flow matching (Lipman et al., 2023) with a small DiT (Peebles and Xie, 2023).

python train.py fit --config examples/flow_matching.yaml
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.utils import save_image

from orthores import ResidualSite
from orthores.policies import SiteInfo
from orthores.training import Score, Task


class Block(nn.Module):
    """The time and the class shift and scale what each branch reads, and gate what it gives."""

    def __init__(self, index: int, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.attn = nn.MultiheadAttention(width, 4, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.attn_site, self.mlp_site = (
            ResidualSite(
                SiteInfo(name=f"blocks.{index}.{kind}", block=index, kind=kind, width=width)
            )
            for kind in ("attn", "mlp")
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift1, scale1, gate1, shift2, scale2, gate2 = self.modulation(condition).chunk(6, -1)
        read = self.norm(x) * (1 + scale1) + shift1
        x = self.attn_site(x, gate1 * self.attn(read, read, read, need_weights=False)[0])
        return self.mlp_site(x, gate2 * self.mlp(self.norm(x) * (1 + scale2) + shift2))


class DiT(nn.Module):
    """Maps a noisy grey image, its time and its class to a velocity. Patches are 2 x 2."""

    def __init__(self, num_classes: int, image_size: int, width: int = 64, depth: int = 4) -> None:
        super().__init__()
        self.embed, self.label = nn.Linear(4, width), nn.Embedding(num_classes, width)
        self.position = nn.Parameter(0.5 * torch.randn((image_size // 2) ** 2, width))
        self.time = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(Block(index, width) for index in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4))

    def forward(self, images: Tensor, time: Tensor, labels: Tensor) -> Tensor:
        x = self.embed(functional.unfold(images, 2, stride=2).mT) + self.position
        condition = (self.time(4 * time[:, None]) + self.label(labels))[:, None]
        for block in self.blocks:
            x = block(x, condition)
        return functional.fold(self.head(x).mT, images.shape[-2:], 2, stride=2)


class FlowMatching(Task):
    """Learns the velocity along straight paths from noise, at time 0, to an image, at time 1.

    Args:
        sampling_steps: Euler steps from noise to a sample.
    """

    scores = (Score("mse", mode="min"),)

    def __init__(self, num_classes: int, image_size: int, sampling_steps: int = 32, **options: Any):
        super().__init__(**options)
        self.num_classes, self.image_size = num_classes, image_size
        self.sampling_steps = sampling_steps

    def on_path(self, batch: Any) -> tuple[tuple[Tensor, Tensor, Tensor], Tensor]:
        """The network's arguments at a random time, and the true velocity."""
        images, labels = batch[0].mean(1, keepdim=True), batch[1]
        noise, time = torch.randn_like(images), torch.rand(len(images), device=images.device)
        return (noise.lerp(images, time[:, None, None, None]), time, labels), images - noise

    def inputs(self, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        return self.on_path(batch)[0]

    def evaluate(self, batch: Any) -> dict[str, Tensor]:
        arguments, velocity = self.on_path(batch)
        return {"mse": (self.net(*arguments) - velocity).square().flatten(1).mean(1)}

    def loss(self, batch: Any) -> Tensor:
        return self.evaluate(batch)["mse"].mean()

    @torch.no_grad()
    def sample(self, labels: Tensor) -> Tensor:
        shape = len(labels), 1, self.image_size, self.image_size
        x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.device)
        for step in range(self.sampling_steps):
            time = x.new_full((len(x),), step / self.sampling_steps)
            x = x + self.net(x, time, labels) / self.sampling_steps
        return x

    def on_train_end(self) -> None:
        # Every rank samples, since each may hold only a shard of the network.
        samples = self.eval().sample(torch.arange(self.num_classes, device=self.device).repeat(6))
        if self.trainer.is_global_zero:
            path = Path(self.trainer.default_root_dir) / "samples.png"
            save_image(
                functional.interpolate(samples, scale_factor=6),
                path,
                nrow=self.num_classes,
                normalize=True,
            )
