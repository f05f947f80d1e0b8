"""Small models, and every shipped policy."""

import torch

import orthores
from orthores.config.layers import fold_policy, read_arguments
from orthores.config.reading import shipped_configs
from orthores.residual.spec import from_spec

SHAPES = {
    "vit_nano": {"width": 16, "depth": 2, "heads": 2, "patch_size": 4},
    "resnetv2_18": {"width": 4, "depth": [1, 1]},
}
OVERLAYS = {
    path.stem: from_spec(fold_policy(read_arguments(["--config", str(path)]), "none"))
    for path in sorted((shipped_configs() / "policies").glob("*.yaml"))
}


def tiny_model(arch, policy, **options):
    torch.manual_seed(0)
    options = SHAPES[arch] | options
    return orthores.create_model(arch, num_classes=5, image_size=8, policy=policy, **options)


def images(count=4):
    return torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(2))


def logits_and_gradients(net):
    """The gradients are the backbone's, so that policies with parameters compare too."""
    torch.manual_seed(3)
    net.zero_grad()
    logits = net(images().to(next(net.parameters()).dtype))
    logits.square().sum().backward()
    gradients = {name: p.grad for name, p in net.named_parameters() if ".update." not in name}
    return {"logits": logits.detach(), **gradients}
