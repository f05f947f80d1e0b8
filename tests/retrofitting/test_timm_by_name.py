import pytest
import timm
import torch

import orthores
from orthores.models.stock import published_memory
from orthores.policies import Linear, ReZero, Unified


@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_one_seed_gives_timms_weights_under_any_policy(name):
    options = {"img_size": 32} if name == "test_vit" else {}
    torch.manual_seed(3)
    stock = timm.create_model(name, num_classes=7, **options).state_dict()
    after = torch.get_rng_state()
    for policy in Linear(), Unified():
        torch.manual_seed(3)
        net = orthores.create_model(f"timm/{name}", num_classes=7, image_size=32, policy=policy)
        assert torch.equal(torch.get_rng_state(), after)
        assert all(torch.equal(net.state_dict()[key], value) for key, value in stock.items())
        assert {site.policy for site in orthores.find_sites(net)} == {policy}


def test_options_reach_the_model():
    net = orthores.create_model(
        "timm/test_vit",
        num_classes=3,
        image_size=8,
        patch_size=2,
        drop_path=0.25,
        checkpointing=True,
    )
    assert net.patch_embed.num_patches == 16
    assert net.blocks[-1].drop_path1.drop_prob == 0.25
    assert net.grad_checkpointing
    expected = published_memory("timm/test_vit")["preprocessing"]
    assert expected["mean"] == expected["std"] == [0.5, 0.5, 0.5]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet_18", {}, "no built-in model named 'resnet_18'; did you mean resnet18"),
        ("resnet18.nope", {}, "no weights named .* resnet18.a1_in1k"),
        ("hf-hub:timm/resnet18.a1_in1k", {}, "no built-in model"),
        ("test_resnet", {"patch_size": 4}, "patch_size is set to 4, but timm/test_resnet has no"),
        ("test_vit", {"image_size": 40}, "patch_size 16 does not divide image_size 40"),
        ("test_convnext", {"image_size": 8}, "at 8 px: .* fails on the example"),
        ("test_vit", {"timm_args": {"wings": 2}}, "timm_args.wings is set to 2, but"),
        ("test_vit", {"timm_args": {"checkpoint_path": "a"}}, "cannot hold checkpoint_path"),
        ("test_vit", {"pretrained": "no_such_file"}, "true, false or a file, not no_such_file"),
    ],
)
def test_bad_requests_are_named(name, options, message):
    with pytest.raises(orthores.InputError, match=message):
        orthores.create_model(f"timm/{name}", num_classes=3, **options)


def test_a_failed_download_is_one_message(monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    with pytest.raises(orthores.InputError, match=r"cannot download .*no route"):
        orthores.create_model("timm/test_vit", num_classes=3, pretrained=True)


@pytest.mark.filterwarnings("error")
def test_rezero_can_train_a_model_whose_branches_timm_starts_at_zero():
    net = orthores.create_model("timm/test_resnet", num_classes=3, image_size=32, policy=ReZero())
    net(torch.randn(4, 3, 32, 32)).square().sum().backward()
    assert all(site.update.alpha.grad != 0 for site in orthores.find_sites(net))

    stock = timm.create_model("test_resnet")
    images = torch.randn(2, 3, 32, 32)
    with pytest.raises(orthores.InputError, match="neither can ever train"):
        orthores.retrofit(stock, ReZero(), images)(images).sum().backward()
    assert not stock.layer1[0].bn2.weight.any()
