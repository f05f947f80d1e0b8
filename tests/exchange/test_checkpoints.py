"""Our checkpoints and the authors'."""

import argparse

import numpy as np
import pytest
import torch

import orthores
from orthores.policies import Linear, Orthogonal, Switch
from orthores.residual.spec import to_spec
from tests.models.test_reference import recorded


def test_our_checkpoint_evaluates_under_the_rule_in_force(tmp_path, monkeypatch):
    net = orthores.create_model("timm/test_vit", num_classes=2, policy=Orthogonal()).eval()
    images = torch.randn(2, 3, 32, 32)
    entry = {
        "format_version": 1,
        "architecture": net.architecture | {"pretrained": True},
        "policy": to_spec(Switch(epoch=2)),
        "classes": ["a", "b"],
        "preprocessing": None,
        "progress": {"step": 20, "epoch": 2, "seed": 0},
    }
    weights = {f"net.{name}": tensor for name, tensor in net.state_dict().items()}
    torch.save({"state_dict": weights, "orthores": entry}, tmp_path / "last.ckpt")
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail())

    loaded = orthores.load(tmp_path / "last.ckpt")
    orthores.save(loaded, tmp_path / "export")
    for model in loaded, orthores.load(tmp_path / "export"):
        assert torch.equal(model(images), net(images))
        assert model.class_names == ["a", "b"]


def write_authors_file(path, weights, **args):
    defaults = {
        "model": "vit",
        "preset": "S",
        "dataset": "cifar10",
        "orthogonal_residual": True,
        "orthogonal_method": "feature",
        "orthogonal_eps": 1e-6,
    }
    content = {"model": weights, "opt": {}, "args": argparse.Namespace(**defaults | args)}
    torch.save(content | {"train_steps": 1, "epoch": 0}, path)
    return path


@pytest.mark.parametrize(
    ("arch", "args", "rule"),
    [
        ("vit_s", {"orthogonal_method": "channel"}, "feature"),
        ("resnetv2_18", {"model": "resnet18", "orthogonal_residual": False}, "linear"),
    ],
)
def test_the_authors_files_give_their_recorded_logits(arch, args, rule, tmp_path):
    record, images, weights = recorded(arch)
    weights = {f"module.{name}": tensor for name, tensor in weights.items()}
    net = orthores.load(write_authors_file(tmp_path / "theirs.pt", weights, **args))

    expected = record["expected"][rule]["logits"]
    np.testing.assert_allclose(net(images).detach(), expected, rtol=1e-3, atol=2e-6)
    assert net.preprocessing["mean"] == [0.4914, 0.4822, 0.4465]


def narrow_resnet():
    net = orthores.create_model(
        "resnetv2_18", num_classes=3, width=2, depth=[1, 1, 1, 1], final_norm=True
    )
    prefixes = {"stem": "pre", "norm": "linear.0", "head": "linear.1"}
    prefixes |= {f"blocks.{i}": f"stage{i + 1}.0" for i in range(4)}
    weights = {
        theirs + name.removeprefix(ours).replace("branch", "residual"): tensor
        for name, tensor in net.state_dict().items()
        for ours, theirs in prefixes.items()
        if name.startswith(ours)
    }
    return net.eval(), weights


def test_global_needs_the_users_word(tmp_path):
    net, weights = narrow_resnet()
    path = write_authors_file(
        tmp_path / "theirs.pt", weights, model="resnet18", orthogonal_method="global"
    )
    with pytest.raises(orthores.InputError, match="runs the feature-wise rule when asked"):
        orthores.load(path)
    images = torch.randn(2, 3, 8, 8)
    for policy in Linear(), Orthogonal(scope="global"):
        orthores.apply_policy(net, policy)
        assert torch.equal(orthores.load(path, policy=policy)(images), net(images))


def test_their_eps_is_kept(tmp_path):
    weights = narrow_resnet()[1]
    path = write_authors_file(tmp_path / "a.pt", weights, model="resnet18", orthogonal_eps=1e-3)
    assert orthores.find_sites(orthores.load(path))[0].policy == Orthogonal(eps=1e-3)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"orthogonal_method": "negative"}, "orthogonal_method is 'negative'"),
        ({"orthogonal_prob": 0}, "orthogonal_prob is 0, which may change the rule"),
        ({"orthogonal_residual": None}, "neither true nor false"),
        ({"model": "dit"}, "args.model is 'dit'"),
        ({"model": "vit"}, "do not fit args.model"),
        ({"model": "resnet50"}, "weights do not fit"),
    ],
)
def test_args_that_cannot_be_followed_are_refused(args, message, tmp_path):
    path = write_authors_file(tmp_path / "theirs.pt", narrow_resnet()[1], **args)
    with pytest.raises(orthores.InputError, match=f"theirs.pt: .*{message}"):
        orthores.load(path)


def test_pickled_code_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    path = write_authors_file(tmp_path / "theirs.pt", {}, extra=Trap())
    with pytest.raises(orthores.InputError, match="pickled objects"):
        orthores.load(path)
    assert not (tmp_path / "sprung").exists()
    assert argparse.Namespace not in torch.serialization.get_safe_globals()


def test_other_files_are_named(tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "bare.pt")
    (tmp_path / "text.ckpt").write_text("hello")
    for name, message in ("bare.pt", "not an orthores"), ("text.ckpt", "damaged"), ("x", "no such"):
        with pytest.raises(orthores.InputError, match=f"{name}: .*{message}"):
            orthores.load(tmp_path / name)
