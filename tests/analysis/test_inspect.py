"""`inspect` against the same edits made by hand, and from each kind of source."""

import logging

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy

import orthores
from orthores.analysis import inspecting as command
from orthores.analysis.lens import read_by_head
from orthores.cli import main
from orthores.data import create_datamodule
from orthores.policies import (
    AttentionResiduals,
    GramSchmidt,
    HyperConnections,
    Linear,
    Orthogonal,
)
from tests.commands import VIT, fit, flags, refusal
from tests.language.samples import prose, write_tokenizer
from tests.template import mine
from tests.tiny import images, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SITES = [f"blocks.{block}.{kind}" for block in (0, 1) for kind in ("attn", "mlp")]
DIGITS = {"data.name": "digits", "data.batch_size": 4, "trainer.accelerator": "cpu"}
STATIC = HyperConnections(streams=3, dynamic=False)


def vit(policy):
    torch.manual_seed(0)
    sizes = {"width": 16, "depth": 2, "heads": 2, "patch_size": 4}
    return orthores.create_model("vit_nano", num_classes=10, image_size=8, policy=policy, **sizes)


def by_site(table):
    return table.pivot(index="site", columns="statistic", values="value")


def inspected(net, folder, **options):
    orthores.save(net, folder)
    return by_site(
        orthores.inspect(folder, options=DIGITS, max_examples=6, score="loss", **options)
    )


def along(x, f):
    return x * (x * f).sum(-1, keepdim=True) / (x * x).sum(-1, keepdim=True)


def by_hand(net, policy, pixels, labels, *, at=None, edit=None, stop=4):
    """The mean loss, each site's stream, and a zero that was added to that stream."""
    x = net.patch_embed(pixels).flatten(2).transpose(1, 2) + net.pos_embed
    state = torch.cat([net.cls_token.expand(len(x), -1, -1), x], 1)[None]  # streams first
    state = state.expand(3, -1, -1, -1) if policy == STATIC else state
    layers = [
        layer
        for b in net.blocks
        for layer in ((b.norm1, b.attn, b.attn_residual), (b.norm2, b.mlp, b.mlp_residual))
    ]
    streams, zeros = [], []
    for index, (norm, branch, site) in enumerate(layers[:stop]):
        table = site.update.static if policy == STATIC else torch.ones(1, 3)
        zeros.append(torch.zeros_like(state[0], requires_grad=True))
        state = state + zeros[-1]
        streams.append(x := state.mean(0))
        f = branch(norm(torch.einsum("i,ibtw->btw", table[:, 0], state)))
        f = edit(x, f) if index == at else f
        f = f - along(x, f) if policy == Orthogonal() else f
        state = torch.einsum("ij,ibtw->jbtw", table[:, 1:-1], state)
        state = state + table[:, -1].view(-1, 1, 1, 1) * f
    return cross_entropy(net.head(net.norm(state.mean(0)[:, 0])), labels), streams, zeros


def last_feature(x, f, y):
    return x[..., -1]


@pytest.mark.parametrize("policy", [Linear(), Orthogonal(), STATIC], ids=lambda p: type(p).__name__)
def test_every_value_equals_the_same_made_by_hand(policy, tmp_path):
    net = vit(policy).eval()
    for name, parameter in net.named_parameters():
        if "static" in name or "cls" in name:
            parameter.data += 0.5 * torch.randn_like(parameter)
    found = inspected(net, tmp_path, statistics=[last_feature]).loc[SITES]
    data = create_datamodule("digits")
    data.setup()
    batch = net, policy, *data.fixed_batch(6)  # from all over the split, and in one batch here

    def check(name, expected):
        expected = [torch.as_tensor(value).item() for value in expected]
        assert found[name].tolist() == pytest.approx(expected, rel=2e-5, abs=1e-6), name

    for name, edit in {
        "without_branch": lambda x, f: 0 * f,
        "without_parallel": lambda x, f: f - along(x, f),
        "without_perpendicular": along,
    }.items():
        check(name, [by_hand(*batch, at=index, edit=edit)[0] for index in range(4)])
    check("lens", [by_hand(*batch, stop=index + 1)[0] for index in range(4)])
    loss, streams, zeros = by_hand(*batch)
    check("score", [loss] * 4)
    each = torch.autograd.grad(6 * loss, zeros)
    check("grad_norm", [own.square().sum((1, 2)).mean().sqrt() for own in each])
    check("largest_activation", [x.abs().max() for x in streams])
    check("last_feature", [x[..., -1].mean() for x in streams])
    spectra = [torch.linalg.svdvals(x.flatten(0, 1) - x.mean((0, 1))) ** 2 for x in streams]
    check("effective_rank", [torch.special.entr(s / s.sum()).sum().exp() for s in spectra])
    if policy == STATIC:
        product, products = torch.eye(3), []
        for site in orthores.find_sites(net):  # the paper's matrices act from the left
            products.append(product := site.update.static[:, 1:-1].T @ product)
        check("forward_gain", [matrix.sum(1).abs().max() for matrix in products])
        check("backward_gain", [matrix.sum(0).abs().max() for matrix in products])
    else:
        assert "forward_gain" not in found


def test_a_state_does_not_change_the_scale_of_the_gradient_or_the_lens(tmp_path):
    """At the start, these rules compute what the simpler ones do."""
    for pair in (Linear(), AttentionResiduals()), (Orthogonal(), GramSchmidt(order=2)):
        nets = [vit(policy) for policy in pair]
        for net in nets:
            net.cls_token.data = torch.linspace(-1, 1, 16).view(1, 1, 16)
            if pair[0] == Orthogonal():  # so that no step lies behind the one branch that is left
                for layer in net.blocks[0].mlp.fc2, net.blocks[1].attn.proj, net.blocks[1].mlp.fc2:
                    layer.weight.data.zero_(), layer.bias.data.zero_()
        plain, with_state = (
            inspected(n, tmp_path / str(n.blocks[0].attn_residual.policy)) for n in nets
        )
        for name in "grad_norm", "lens":
            assert with_state[name].tolist() == pytest.approx(plain[name].tolist(), rel=2e-3)


def test_a_site_costs_three_passes_and_the_lens_none(tmp_path, monkeypatch):
    passes, forward = [], type(net := vit(Linear())).forward
    orthores.save(net, tmp_path)
    monkeypatch.setattr(type(net), "forward", lambda *args: passes.append(1) or forward(*args))
    orthores.inspect(tmp_path, options=DIGITS, max_examples=8)
    assert len(passes) == 1 + 2 * (3 * len(SITES) + 4)  # the first checks the stored weights


def test_the_lens_is_left_out_where_the_head_cannot_read():
    def lens(net, score):
        with torch.no_grad():
            return dict(read_by_head(net.eval(), lambda: {"score": score(net(images()))}))

    assert list(lens(tiny_model("resnetv2_18", Linear()), torch.sum)) == ["blocks.1.conv"]
    net = tiny_model("vit_nano", Linear())
    assert set(lens(net, torch.sum)) == set(SITES)
    assert list(lens(net, lambda logits: torch.tensor(logits.numpy().sum()))) == SITES[-1:]
    assert lens(net, lambda logits: logits + net(images().flip(-1))) == {}


class Looped(mine.Net):
    def __init__(self, features: int = 8):
        super().__init__(features, hidden=features)

    def forward(self, x):
        for _ in range(2):
            x = self.site(x, f=self.branch(x))
        return self.head(x)[:, 0]


def test_a_task_and_plain_data_of_your_own_with_a_site_that_runs_twice(tmp_path):
    own = {
        "model.arch": f"{__name__}.Looped",
        "model.policy": "Linear",
        "data.name": "tests.template.mine.PlainWaves",
        "task": "tests.template.mine.Regress",
    }
    fit(tmp_path, *flags(own | {"trainer.max_epochs": 1, "trainer.accelerator": "cpu"}))
    assert set(orthores.load_runs(tmp_path).stream["site"]) == {"only", "only.call2"}
    found = by_site(orthores.inspect(tmp_path, max_examples=17))
    net, data = orthores.load(tmp_path / "checkpoints/last.ckpt"), mine.PlainWaves()
    data.setup("validate")
    x, y = data.val[:16]
    once = (net.head(x + net.branch(x))[:, 0] - y).abs().mean().item()
    assert found["without_branch"].tolist() == pytest.approx([once, once])
    assert found["lens"].tolist() == pytest.approx([once, (net(x) - y).abs().mean().item()])
    assert (found["grad_norm"] > 0).all()


def test_a_sweep_is_drawn_with_its_spread_and_left_as_it_was(tmp_path, monkeypatch, capsys):
    runs, out, figures = tmp_path / "runs", tmp_path / "out", []
    results = {
        (arm, seed): fit(
            runs / f"{arm}{seed}",
            *VIT,
            *flags({"model.policy": arm, "seed_everything": seed, "trainer.max_epochs": 1}),
            "--stream.statistics=[examples.statistic.largest_feature_share]",
        )
        for arm, seed in [("Linear", 0), ("Linear", 1), ("Orthogonal", 0)]
    }
    before = {path: path.read_bytes() for path in runs.rglob("*") if path.is_file()}
    save = command.save_plot
    monkeypatch.setattr(command, "save_plot", lambda p, to: [figures.append(p.figure), save(p, to)])
    assert main(["inspect", str(runs), f"--out={out}", "--score=loss"]) == 0
    assert before == {path: path.read_bytes() for path in runs.rglob("*") if path.is_file()}
    printed = capsys.readouterr()
    assert "21 of the 21 validation examples" in printed.out and "100%" in printed.err

    table = pd.read_csv(out / "inspection.csv")
    scores = table[table["statistic"] == "score"].groupby(["arm", "seed"])["value"].first()
    assert scores.to_dict() == pytest.approx({key: r["val_loss"] for key, r in results.items()})
    panels = {axes.get_title(): axes for axes in figures[0].axes}
    assert "Largest feature share" in panels and all(axes.lines for axes in panels.values())
    linear = table[table["arm"] == "Linear"].set_index(["statistic", "site", "seed"])["value"]
    change = (linear["without_branch"] - linear["score"]).unstack().loc[SITES]
    axes = panels["Without the branch"]
    assert axes.lines[0].get_ydata() == pytest.approx(change.mean(axis=1))
    top = axes.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx((change.mean(axis=1) + change.std(axis=1)).max())
    assert (out / "inspection.png").is_file()


def test_a_pretrained_language_model_has_its_own_loss(tmp_path):
    tokenizer = write_tokenizer(tmp_path / "model")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 8, "initializer_range": 0.5}
    stock = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=len(tokenizer), **sizes)
    )
    stock.eval().save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(prose(), encoding="utf-8")
    text = {"root": str(tmp_path / "text.txt"), "context": 8}
    options = {"data": text | {"name": "text"}, "model.policy": "Fade"}  # which starts as x + f
    table = orthores.inspect(f"hf/{tmp_path}/model", options=options, max_examples=3)
    assert list(table) == ["site", "statistic", "value"]
    whole = torch.tensor(tokenizer(prose())["input_ids"])  # no part of it was trained on
    count = -(-(len(whole) - 1) // 8)
    windows = whole.unfold(0, 9, 8)[[0, count // 3, 2 * count // 3]]
    ids, targets = windows[:, :-1], windows[:, 1:]
    found = by_site(table).loc["blocks.0.mlp"]
    assert found["score"] == pytest.approx(cross_entropy(stock(ids).logits.mT, targets).item())
    stock.transformer.h[0].mlp.register_forward_hook(lambda module, args, f: 0 * f)
    without = cross_entropy(stock(ids).logits.mT, targets).item()
    assert found["without_branch"] == pytest.approx(without) and "x_norm_sq.first" in found


def test_a_pretrained_classifier_keeps_its_head_and_its_class_numbers(tmp_path, monkeypatch):
    stock = timm.create_model("test_resnet")
    nn.init.zeros_(stock.fc.weight)
    stock.fc.bias.data = torch.eye(1000)[7]
    monkeypatch.setattr(timm, "create_model", lambda *args, **options: stock)
    for name in "n01440764", "n01514668", "n01514668":  # ImageNet's classes 0 and 7
        (folder := tmp_path / "val" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.zeros((32, 32, 3), np.uint8)).save(
            folder / f"{len([*folder.iterdir()])}.png"
        )
    options = {"data": {"name": "folder", "root": str(tmp_path), "image_size": 32}}
    found = by_site(orthores.inspect("timm/test_resnet", options=options))
    assert found["score"].iloc[0] == pytest.approx(200 / 3)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--data.name=digits"], "needs a checkpoint, an export, runs, hf/NAME or timm/NAME"),
        (["timm/test_resnet"], "give --data.name"),
        (["timm/test_resnet", "--data.name=digits"], "has classes unknown to"),
        (["timm/test_resnet", "--model.pretrained=false"], "weights would be random"),
        (["EXPORT", "--data.name=digits", "--score=mae"], "has acc1, acc5, loss, not mae"),
        (["EXPORT", "--model.policy=Orthogonal"], "cannot change an export"),
        (["EXPORT", "--trainer.limit_val_batches=1"], "is not an option of inspect"),
        (["EXPORT", "--max_examples=0"], "must be 1 or more"),
        (["none.ckpt"], "no such file"),
    ],
)
def test_bad_input_is_named(args, message, tmp_path, capsys):
    if args[0] == "EXPORT":
        orthores.save(vit(Linear()), tmp_path / "export")
        args = [tmp_path / "export", *args[1:]]
    assert message in refusal(capsys, "inspect", *args, f"--out={tmp_path}/out")


def test_from_python_it_prints_none_of_lightnings_banners(tmp_path, caplog, monkeypatch):
    log = logging.getLogger("lightning.pytorch")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, log.name):
        inspected(vit(Linear()), tmp_path)
        assert not caplog.records and log.level == logging.INFO


def test_the_padding_of_the_last_window_is_in_no_statistic(tmp_path):
    text = prose(2000).encode()[:1700]
    (tmp_path / "book.txt").write_bytes(text)
    data = {"data.name": "text", "data.root": tmp_path / "book.txt", "data.context": 64}
    short = {"trainer.max_steps": 20, "trainer.val_check_interval": 20, "data.batch_size": 4}
    size = {"model.width": 16, "model.depth": 1, "model.heads": 2, "data.val_fraction": 0.1}
    fit(tmp_path / "run", "--config=configs/quickstart_text.yaml", *flags(data | short | size))
    shown = by_site(orthores.inspect(tmp_path / "run/checkpoints/last.ckpt"))["effective_rank"]

    net, streams = orthores.load(tmp_path / "run/checkpoints/last.ckpt"), []
    site = orthores.find_sites(net)[-1]
    site.register_forward_pre_hook(lambda _, args: streams.append(args[0][0].detach()))
    for window in torch.tensor(list(text[1530:-1])).split(64):
        net(window[None])
    shares = torch.linalg.eigvalsh(torch.cat(streams).double().T.cov()).clamp(min=1e-30)
    rank = torch.special.entr(shares / shares.sum()).sum().exp().item()
    assert shown[site.info.name] == pytest.approx(rank, rel=0.01)


def test_several_runs_are_inspected_side_by_side(tmp_path):
    for policy in "Linear", "Orthogonal":
        fit(tmp_path / policy, *VIT, f"--model.policy={policy}")
    table = orthores.inspect(tmp_path / "Linear", tmp_path / "Orthogonal", max_examples=8)
    assert list(table["arm"].unique()) == ["Linear", "Orthogonal"]
