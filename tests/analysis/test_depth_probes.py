import math

import pytest
import torch
from torch.nn import functional

import orthores
from tests.commands import VIT, experiment_of, fit, last


def test_each_probe_equals_a_pass_that_is_written_out(tmp_path):
    options = [*VIT, "--model.depth=3", "--model.policy=Linear", "--optimizer.lr=0.01"]
    fit(tmp_path / "run", *options)
    table = orthores.inspect(last(tmp_path / "run"), out=tmp_path, depth_probes=True)
    found = table.set_index(["site", "statistic"])["value"]
    assert (tmp_path / "depth_probes.png").exists()

    net = orthores.load(last(tmp_path / "run")).eval().requires_grad_(False)
    images, labels = experiment_of(*options).data.fixed_batch(21)
    x = net.patch_embed(images).flatten(2).mT + net.pos_embed
    x = torch.cat([net.cls_token.expand(21, -1, -1), x], 1)
    first, second, third = net.blocks

    def loss(stream):
        return functional.cross_entropy(net.head(net.norm(stream[:, 0])), labels).item()

    entering = second(first(x))
    angle = torch.cosine_similarity(x, entering, -1).acos().mean().item() / math.pi
    update, without = third(entering) - entering, third(second(x)) - second(x)
    change = ((without - update).norm(dim=-1) / update.norm(dim=-1)).mean().item()
    swapped = loss(first(second(third(x)))) / loss(third(entering)) - 1
    for probe, expected in ("angle_to", angle), ("if_skipped", change), ("if_swapped", swapped):
        assert found["blocks.2.attn", f"{probe}.blocks.0.attn"] == pytest.approx(expected, abs=1e-5)
