"""Small models, and every shipped policy."""

import torch

import orthores
from orthores.config.layers import read_files
from orthores.config.reading import shipped_configs
from orthores.policies import SiteInfo, Update
from orthores.runs.configuring import read_policy

SHAPES = {
    "vit_nano": {"width": 16, "depth": 2, "heads": 2, "patch_size": 4},
    "resnetv2_18": {"width": 4, "depth": [1, 1]},
}
ALL_OVERLAYS = {
    path.stem: read_policy(read_files([path]))
    for path in sorted((shipped_configs() / "policies").glob("*.yaml"))
}
_SITE = SiteInfo(name="site", block=0, kind="mlp", width=8, depth=1, count=1)
# The rules that run the branch themselves, and the rules of x and f, which fit every model.
BRANCH_OVERLAYS = {n: p for n, p in ALL_OVERLAYS.items() if isinstance(p.build(_SITE), Update)}
OVERLAYS = {name: policy for name, policy in ALL_OVERLAYS.items() if name not in BRANCH_OVERLAYS}


def tiny_model(arch, policy, **options):
    torch.manual_seed(0)
    options = SHAPES[arch] | options
    return orthores.create_model(arch, num_classes=5, image_size=8, policy=policy, **options)


def tiny_gpt(policy, **options):
    torch.manual_seed(0)
    options = {"width": 16, "depth": 2, "heads": 2} | options
    return orthores.create_model("gpt_nano", vocab_size=11, context=6, policy=policy, **options)


def token_ids(count=4):
    return torch.randint(11, (count, 6), generator=torch.Generator().manual_seed(2))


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
