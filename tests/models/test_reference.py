"""Our models against outputs recorded from the authors'."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import orthores
from orthores.policies import Linear, Orthogonal

RULES = {"linear": Linear(), "feature": Orthogonal(), "global": Orthogonal(scope="global")}


def recorded(arch):
    record = json.loads((Path(__file__).parent / "reference" / f"{arch}.json").read_text())
    random = np.random.RandomState(record["seed"])
    size = record["image_size"]
    images = torch.tensor(random.standard_normal((4, 3, size, size))).float()
    weights = {
        name: torch.tensor(mean + std * random.standard_normal(shape)).float()
        for name, shape, mean, std in record["tensors"]
    }
    return record, images, weights


@pytest.mark.parametrize("arch", ["vit_s", "resnetv2_18", "resnetv2_50"])
def test_reproduces_the_authors_outputs(arch):
    record, images, weights = recorded(arch)
    net = orthores.create_model(arch, num_classes=10, image_size=record["image_size"]).eval()
    orthores.load_authors_weights(net, weights)
    for rule, expected in record["expected"].items():
        orthores.apply_policy(net, RULES[rule])
        net.zero_grad()
        logits = net(images)
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(record["labels"]))
        loss.backward()
        grad_norm = torch.cat([p.grad.flatten() for p in net.parameters()]).double().norm()

        assert sum(p.numel() for p in net.parameters()) == expected["parameters"]
        # The absolute term is for the one logit of 1e-5, a difference of terms near 1.
        np.testing.assert_allclose(logits.detach(), expected["logits"], rtol=1e-3, atol=2e-6)
        assert loss.item() == pytest.approx(expected["loss"], rel=1e-3)
        assert grad_norm.item() == pytest.approx(expected["grad_norm"], rel=1e-3)
        sites = orthores.measure_stream(net, images).values()
        for statistic, values in expected.get("sites", {}).items():
            np.testing.assert_allclose([site[statistic] for site in sites], values, rtol=1e-3)


def test_reads_real_state_dicts_and_refuses_those_of_another_model():
    _, _, weights = recorded("resnetv2_18")
    weights["linear.0.weight"], weights["linear.0.bias"] = torch.rand(2, 512)
    weights["linear.1.weight"] = weights.pop("linear.weight")
    weights["linear.1.bias"] = weights.pop("linear.bias")
    weights["stage1.0.residual_eps"] = torch.tensor([1e-6])
    weights["pre.1.num_batches_tracked"] = torch.tensor(7)
    wrapped = {f"module.{name}": tensor for name, tensor in weights.items()}

    net = orthores.create_model("resnetv2_18", num_classes=10, final_norm=True)
    orthores.load_authors_weights(net, wrapped)
    assert torch.equal(net.norm.weight, weights["linear.0.weight"])

    other = orthores.create_model("resnetv2_18", num_classes=10)
    before = other.head.weight.clone()
    with pytest.raises(ValueError, match=r"2 unexpected \(norm.bias, norm.weight\)"):
        orthores.load_authors_weights(other, wrapped)
    assert torch.equal(other.head.weight, before)
