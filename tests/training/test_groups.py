"""Parameter groups, against torch's optimizers stepped apart and timm's layer decay."""

import copy
import io
import warnings
from functools import partial

import pytest
import timm
import torch
import yaml
from lightning.pytorch import LightningModule, Trainer
from timm.optim import param_groups_layer_decay
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

import orthores
from orthores.config.reading import shipped_configs
from orthores.errors import InputError
from orthores.policies import HyperConnections, Orthogonal, ReZero, SiteInfo
from orthores.retrofitting.values import ORDER_ATTRIBUTE
from orthores.training import Muon
from orthores.training.groups import groups_from_config
from orthores.training.optimization import (
    build_optimizer,
    build_scheduler,
    describe_groups,
    group_rates,
)
from orthores.training.schedules import MultiStep, RunLength
from tests.commands import VIT, fit, tables_of
from tests.tiny import images, tiny_model

ADAMW = partial(AdamW, lr=0.01, weight_decay=0.05)
OVERLAYS = {
    name: yaml.safe_load((shipped_configs() / f"optimizers/{name}.yaml").read_text())
    for name in ("muon", "no_decay", "layer_decay")
}
MUON = OVERLAYS["muon"]["groups"]


def vit(policy=Orthogonal()):
    return tiny_model("vit_nano", policy)


def build(net, groups=None, factory=ADAMW, **options):
    options["groups"] = groups_from_config(groups)
    return build_optimizer(net, factory, check=True, **options)


def setting(net, optimizer, key):
    values = {p: group[key] for group in optimizer.param_groups for p in group["params"]}
    assert sum(len(group["params"]) for group in optimizer.param_groups) == len(values)
    return {name: values[parameter] for name, parameter in net.named_parameters()}


def loss_of(net):
    return net(images()).square().mean()


def train(net, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.step(lambda: loss_of(net).backward())


def assert_same_weights(net, other):
    torch.testing.assert_close(net.state_dict(), other.state_dict(), rtol=0, atol=0)


def trained_apart(steps, clip=None):
    """Muon and AdamW as objects of their own, at a rate that halves after two steps."""
    net = vit()
    hidden = [p for p in net.blocks.parameters() if p.ndim == 2]
    rest = [p for p in net.parameters() if p not in set(hidden)]
    muon = Muon(hidden, lr=0.01, weight_decay=0.05, adjust_lr_fn="match_rms_adamw")
    optimizers = ADAMW(rest, fused=True), muon
    schedulers = [LambdaLR(o, lambda step: 0.5 if step >= 2 else 1) for o in optimizers]
    for _ in range(steps):
        net.zero_grad()
        loss_of(net).backward()
        if clip:
            nn.utils.clip_grad_norm_(rest + hidden, clip)
        for stepper in *optimizers, *schedulers:
            stepper.step()
    return net


class WithMuon(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = vit()

    def training_step(self, batch, batch_idx):
        return loss_of(self.net)

    def configure_optimizers(self):
        optimizer, schedule = build(self.net, MUON), MultiStep(milestone_steps=[2], decay=0.5)
        scheduler = build_scheduler(optimizer, schedule, RunLength(4, 1), [])
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_clips_schedules_and_resumes_two_optimizers_as_if_apart(tmp_path):
    options = {"accelerator": "cpu", "barebones": True, "gradient_clip_val": 0.1}
    trainer, loader = Trainer(max_epochs=1, **options), DataLoader([0])
    trainer.fit(WithMuon(), loader)
    trainer.save_checkpoint(tmp_path / "1.ckpt")
    module, trainer = WithMuon(), Trainer(max_epochs=4, **options)
    trainer.fit(module, loader, ckpt_path=tmp_path / "1.ckpt", weights_only=True)
    assert_same_weights(module.net, trained_apart(4, clip=0.1))
    rates = group_rates(trainer.optimizers[0])
    assert rates == {"train/lr": 0.005, "lr/default": 0.005, "lr/hidden": 0.005}


def test_a_grad_scaler_unscales_for_both_and_skips_both():
    net, scaler = vit(), torch.amp.GradScaler("cpu")
    optimizer = build(net, MUON)
    for factor in 1, torch.inf, 1:
        optimizer.zero_grad()
        scaler.scale(factor * loss_of(net)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same_weights(net, trained_apart(2))


@pytest.mark.parametrize("factory", [ADAMW, partial(torch.optim.Adagrad, lr=0.01)])
def test_state_can_be_saved_copied_and_cleared(factory):
    net = vit()
    optimizer, file = build(net, MUON, factory), io.BytesIO()
    fresh = copy.deepcopy(optimizer.state_dict()["state"])
    train(net, optimizer, 2)
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    loaded, copied = copy.deepcopy(net), copy.deepcopy((net, optimizer))
    resumed = build(loaded, MUON, factory)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    for pair in (net, optimizer), (loaded, resumed), copied:
        train(*pair, 2)
        assert_same_weights(pair[0], net)

    optimizer.load_state_dict(optimizer.state_dict() | {"state": fresh})
    train(net, optimizer, 2)
    train(loaded, build(loaded, MUON, factory), 2)
    assert_same_weights(loaded, net)


def test_without_groups_it_is_the_optimizer_of_the_release():
    net = vit(ReZero())
    rules = [p for name, p in net.named_parameters() if ".update." in name]
    rest = [p for name, p in net.named_parameters() if ".update." not in name]
    old = ADAMW([{"params": rest}, {"params": rules, "weight_decay": 0.0}], fused=True)
    new = build(net)
    assert type(new) is AdamW
    assert group_rates(new) == group_rates(old) == {"train/lr": 0.01}
    assert [group.pop("name") for group in new.param_groups] == ["default", "default/rules"]
    assert new.param_groups == old.param_groups


def test_the_first_group_that_fits_takes_a_parameter():
    net, temperature = vit(), nn.Parameter(torch.ones(()))
    groups = {
        "head": {"match": ["head.*", "temperature"], "lr": 0.5, "options": {"betas": [0.5, 0.6]}},
        "dropped": None,
        "vectors": {"max_ndim": 1, "lr_scale": 2, "weight_decay": 0},
        "rest": {"match": "*", "optimizer": "torch.optim.SGD", "lr_scale": 3},
    }
    optimizer = build(net, groups, extra={"temperature": temperature})
    assert describe_groups(optimizer) == [
        "vectors: AdamW, 11 tensors, 336 parameters, lr 0.02, weight decay 0",
        "head: AdamW, 3 tensors, 86 parameters, lr 0.5, weight decay 0.05",
        "rest: SGD, 11 tensors, 6,992 parameters, lr 0.03, weight decay 0.05",
    ]
    assert optimizer.param_groups[2]["betas"] == (0.5, 0.6)
    assert group_rates(optimizer)["train/lr"] == 0.01


@pytest.mark.parametrize(
    ("group", "decay_policy", "expected"),
    [({"lr": 1}, False, 0), ({"lr": 1}, True, 0.05), ({"weight_decay": 0.3}, False, 0.3)],
)
def test_a_rule_decays_only_when_asked(group, decay_policy, expected):
    net = vit(ReZero())
    optimizer = build(net, {"all": {"match": "*", **group}}, decay_policy=decay_policy)
    decays = setting(net, optimizer, "weight_decay")
    assert {decay for name, decay in decays.items() if ".update." in name} == {expected}


@pytest.mark.parametrize("order", [("muon", "no_decay"), ("no_decay", "muon")])
def test_the_overlays_compose_and_layer_decay_is_timms(order):
    net = timm.create_model("vit_tiny_patch16_224", img_size=16, depth=3, embed_dim=12)
    theirs = AdamW(param_groups_layer_decay(net, 0.05, layer_decay=0.75))
    scales, decays = (setting(net, theirs, key) for key in ("lr_scale", "weight_decay"))
    scales |= {"norm.weight": 1, "norm.bias": 1}  # with the head; timm has it with the last block
    orthores.retrofit(net, Orthogonal(), torch.randn(1, 3, 16, 16))
    groups = {k: v for name in order for k, v in OVERLAYS[name]["groups"].items()}
    ours = build(net, groups, **OVERLAYS["layer_decay"])
    assert setting(net, ours, "lr") == pytest.approx({k: 0.01 * v for k, v in scales.items()})
    assert setting(net, ours, "weight_decay") == decays
    hidden = {k for k, name in setting(net, ours, "name").items() if name.startswith("hidden/")}
    layers = "attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"
    assert hidden == {f"blocks.{i}.{layer}.weight" for i in range(3) for layer in layers}


@pytest.mark.parametrize("arch", ["vit_nano", "resnetv2_18"])
def test_blocks_are_found_without_weights_and_leave_out_rules(arch):
    with torch.device("meta"):
        net = tiny_model(arch, ReZero())
    optimizer = build(net, {"inner": {"in_blocks": True}}, layer_decay=0.5)
    for name, group in setting(net, optimizer, "name").items():
        if name.startswith("blocks."):
            layer = f"block{name.split('.')[1]}"
            assert group == (f"default/{layer}/rules" if ".update." in name else f"inner/{layer}")
        else:
            assert group == f"default/{'head' if name[:4] in ('head', 'norm') else 'embedding'}"


def site(block):
    return orthores.ResidualSite(SiteInfo(name=str(block), block=block, kind="mlp", width=2))


def test_a_layer_between_blocks_goes_with_the_next():
    blocks = [nn.Sequential(nn.Linear(2, 2), nn.ModuleList([site(i)])) for i in range(2)]
    net = nn.Sequential(nn.Linear(2, 2), blocks[0], nn.Linear(2, 2), blocks[1], nn.Linear(2, 2))
    rates = setting(net, build(net, factory=partial(SGD, lr=8), layer_decay=0.5), "lr")
    assert [rate for name, rate in rates.items() if "weight" in name] == [1, 2, 4, 4, 8]


class DefinedOutOfOrder(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.unused = nn.Linear(2, 2), nn.Linear(2, 2)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(2, 1, 2) for _ in range(2))
        self.between, self.embedding = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return self.head(self.blocks[0](self.between(self.blocks[1](self.embedding(x)))))


@pytest.mark.parametrize("has_own_sites", [False, True])
def test_layers_decay_in_the_order_in_which_they_run(has_own_sites):
    net = orthores.retrofit(DefinedOutOfOrder(), Orthogonal(), torch.randn(3, 2, 2))
    if has_own_sites:  # then `fit` leaves only an outline of the input
        delattr(net, ORDER_ATTRIBUTE)
    rates = setting(net, build(net, factory=partial(SGD, lr=8), layer_decay=0.5), "lr")
    layers = "embedding", "blocks.1.linear1", "between", "blocks.0.linear1", "head", "unused"
    assert [rates[f"{layer}.weight"] for layer in layers] == [1, 2, 4, 4, 8, 1]


def test_blocks_that_are_not_modules_are_not_guessed():
    net = nn.Sequential(nn.Linear(2, 2), site(0), nn.Linear(2, 2), site(1))
    with pytest.raises(InputError, match=r"groups\.hidden\.in_blocks: cannot tell"):
        build(net, MUON)
    with pytest.raises(InputError, match="layer_decay: cannot tell"):
        build(net, layer_decay=0.5)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"ndim": 1, "rate": 1}, "g.rate is not an option"),
        ({"lr": 1}, "g.match, ndim, max_ndim or in_blocks must say"),
        ({"match": []}, "g.match must be"),
        ({"ndim": True}, "g.ndim: expected a whole number"),
        ({"in_blocks": "maybe"}, "g.in_blocks: expected true or false"),
        ({"ndim": 1, "lr": float("nan")}, "g.lr must be"),
        ({"ndim": 1, "weight_decay": -1}, "g.weight_decay must be"),
        ({"ndim": 1, "optimizer": "Adamw"}, "g.optimizer: cannot import torch.optim.Adamw"),
        ({"ndim": 1, "optimizer": "torch.nn.Linear"}, "g.optimizer .* not a subclass"),
        ({"ndim": 1, "options": {"lr": 1}}, "g.options.lr belongs"),
        ({"ndim": 1, "options": {"beta": 1}}, "g: AdamW: .*'beta'"),
        ({"ndim": 1, "options": {"betas": [2, 0.9]}}, "g: AdamW: "),
        ({"ndim": 1, "optimizer": "Muon"}, "g: Muon takes only matrices"),
        ({"ndim": 1, "optimizer": "LBFGS"}, "g: LBFGS: .*closure"),
        ({"ndim": 1, "optimizer": "Rprop", "weight_decay": 1}, "g.weight_decay: .*no weight decay"),
        ({"match": ["norm.*", "haed.*"]}, r"g.match: 'haed.\*' matches no .* head.bias"),
        ({"match": "norm.*", "ndim": 2}, "g: no parameter named .* has ndim=2"),
        ({"match": ["norm.*", "head.bias"]}, "g: .*'head.bias'.* already in groups.first"),
    ],
)
def test_a_bad_group_is_refused_by_name(group, message):
    with pytest.raises(InputError, match=f"^groups.{message}"):
        build(vit(), {"first": {"match": "head.*"}, "g": group})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factory": Muon}, "configs/optimizers/muon.yaml"),
        ({"factory": torch.optim.SparseAdam}, "optimizer: SparseAdam: .*dense"),
        ({"factory": partial(SGD, nesterov=True)}, "optimizer: SGD: Nesterov"),
        ({"factory": partial(SGD, lr=0), "groups": {"g": {"ndim": 1, "lr": 1}}}, "above 0"),
        ({"groups": {"default": {"ndim": 1}}}, "groups.default: this name is kept"),
        ({"layer_decay": 0}, "layer_decay must be"),
    ],
)
def test_a_bad_optimizer_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        build(vit(), **options)


def test_the_check_leaves_weights_and_random_numbers_alone():
    class Shaking(SGD):
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.normal_()

    net, untouched = vit(), vit()
    state = torch.get_rng_state()
    build_optimizer(net, Shaking, check=True)
    assert torch.equal(state, torch.get_rng_state())
    assert_same_weights(net, untouched)


@pytest.mark.parametrize("options", [{}, {"layer_decay": 0.5}, {"decay_policy": True}])
def test_a_rule_has_its_own_rate_in_whatever_group(options):
    net, groups = vit(HyperConnections()), {"vectors": {"max_ndim": 1, "lr": 0.04}, **MUON}
    plain, scaled = (build(net, groups, policy_lr_scale=s, **options) for s in (1, 0.25))
    rates = setting(net, plain, "lr")
    expected = {name: rate / (4 if ".update." in name else 1) for name, rate in rates.items()}
    assert setting(net, scaled, "lr") == expected != rates
    assert setting(net, scaled, "weight_decay") == setting(net, plain, "weight_decay")


def test_a_run_trains_and_logs_the_rule_at_that_rate(tmp_path):
    result = fit(tmp_path, *VIT, "--model.policy=ReZero", "--policy_lr_scale=0.25")
    curves = tables_of(tmp_path)
    assert curves["lr/default/rules"] == [(step, rate / 4) for step, rate in curves["train/lr"]]
    assert result["settings"]["policy_lr_scale"] == 0.25


def test_a_rate_for_a_rule_without_parameters_or_below_zero_is_named():
    with pytest.warns(UserWarning, match="policy_lr_scale has no effect"):
        build(vit(), policy_lr_scale=0.1)
    with pytest.raises(InputError, match="policy_lr_scale must be 0 or more"):
        build(vit(ReZero()), policy_lr_scale=-1)


def test_a_group_that_loses_parameters_to_an_earlier_one_says_so():
    net, vectors, rule = vit(HyperConnections()), {"max_ndim": 1}, {"match": "*.update.*"}
    with pytest.warns(UserWarning, match=r"groups.rule does not get .*scales.* groups.vectors"):
        build(net, {"vectors": vectors, "rule": rule})
    with warnings.catch_warnings(action="error"):
        build(net, {"rule": rule, "vectors": vectors, "rest": {"match": "*"}})
        build(net, {"exception": {"match": "*.update.scales"}, "rule": rule})
