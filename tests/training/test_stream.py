"""What StreamMonitor logs, from the Trainer to TensorBoard and the report."""

import re
import warnings
from copy import deepcopy
from dataclasses import dataclass, replace

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EMAWeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch import nn
from torch.utils.data import DataLoader

from orthores import ResidualSite, apply_policy, create_model, find_sites, load_runs, measure_stream
from orthores.policies import Policy, SiteInfo
from orthores.reports.discovery import read_comparison
from orthores.reports.statistic_figures import statistic_figures
from orthores.reports.streams import read_streams
from orthores.training import StreamMonitor
from tests.commands import ROOT, VIT, fit, refusal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.tensor([-0.1, 0.02, 0.08]))

    def forward(self, x, f):
        return x + self.gate * f


@dataclass(frozen=True)
class Gated(Policy):
    def build(self, site):
        return Gate()


class Mine(LightningModule):
    def __init__(self):
        super().__init__()
        info = SiteInfo(name="only", block=0, kind="mlp", width=3, prefix_tokens=1)
        self.site = ResidualSite(info)
        apply_policy(self, Gated())

    def forward(self, x):
        return self.site(x, x.sin())

    def training_step(self, batch, batch_idx):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def first_feature(x, f, y):
    return y[..., 0]


def events_of(folder, *callbacks):
    data = torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(0))
    logger = TensorBoardLogger(folder)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = Trainer(max_epochs=2, logger=logger, callbacks=list(callbacks), **quiet)
    trainer.fit(Mine(), DataLoader(data, batch_size=2))
    return EventAccumulator(logger.log_dir).Reload()


def curve(events, tag):
    return {point.step: point.value for point in events.Scalars(tag)}


def test_tensorboard_gets_every_statistic_and_a_vectors_spread(tmp_path):
    events = events_of(tmp_path, StreamMonitor(statistics=[first_feature]))
    gate = [curve(events, f"policy_gate{end}/only")[0] for end in ("", ".min", ".max", ".std")]
    assert gate == pytest.approx([0, -0.1, 0.08, 0.0056**0.5], abs=1e-7)
    entries = [curve(events, f"policy_gate.{index}/only")[0] for index in range(3)]
    assert entries == pytest.approx([-0.1, 0.02, 0.08])
    assert list(curve(events, "first_feature.cls/only")) == [0, 1, 2, 3, 4]

    (config,) = events.Tensors("custom_scalars__config__")
    rows = Layout.FromString(config.tensor_proto.string_val[0]).category
    assert [row.title for row in rows[:2]] == [
        "Stream norm ‖x‖², with a line to its transition: MLP",
        "cos(x, f): MLP",
    ]
    assert [row.closed for row in rows] == [False, False] + [True] * (len(rows) - 2)
    assert re.match(rows[0].chart[0].multiline.tag[0], "transition/only")
    charted = {
        tag
        for row in rows
        for tag in events.Tags()["scalars"]
        if re.match(row.chart[0].multiline.tag[0], tag)
    }
    expected = "update_cos", "first_feature", "cos.cls", "update_norm.patches", "policy_gate.min"
    assert {f"{name}/only" for name in expected} <= charted


def test_under_averaging_every_point_is_of_the_trained_weights(tmp_path, capsys):
    plain = events_of(tmp_path / "plain", StreamMonitor(every_n_steps=3))
    assert "running average" not in capsys.readouterr().out
    averaged = events_of(tmp_path / "ema", EMAWeightAveraging(), StreamMonitor(every_n_steps=3))
    assert capsys.readouterr().out.count("not from their running average") == 1
    assert "stream_weights/text_summary" in averaged.Tags()["tensors"]
    for tag in "update_norm/only", "policy_gate/only":
        assert list(curve(averaged, tag)) == [0, 3, 4]
        assert curve(averaged, tag) == curve(plain, tag)


def test_the_example_reaches_the_report(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    statistics = "--stream.statistics=[examples.statistic.largest_feature_share]"
    fit(tmp_path, *VIT, statistics, "--trainer.callbacks+=EMAWeightAveraging")
    logged = load_runs(tmp_path).stream.query("statistic == 'largest_feature_share'")
    (group,) = read_comparison(tmp_path).groups
    plot = next(statistic_figures("", group, read_streams(group)))
    by_step = plot.figure.axes[-2]
    assert by_step.get_ylabel() == "largest_feature_share"
    assert by_step.lines[0].get_ydata() == pytest.approx(logged.groupby("step")["value"].mean())
    assert "weights being trained" in plot.caption


def test_a_bad_path_is_refused_before_a_run_exists(tmp_path, capsys):
    flags = "--stream.statistics=[nowhere.size]", f"--run_dir={tmp_path}/run"
    assert "statistics: cannot import nowhere.size" in refusal(capsys, "fit", *VIT, *flags)
    assert not (tmp_path / "run").exists()


def test_a_site_that_runs_twice_is_measured_for_each_call():
    net, ids = create_model("gpt_nano", vocab_size=16, context=8, depth=1), torch.arange(8)[None]
    net.blocks.append(net.blocks[0])
    found = measure_stream(net, ids)
    assert list(found) == [f"blocks.0.{k}{c}" for c in ("", ".call2") for k in ("attn", "mlp")]
    net.blocks[1] = deepcopy(net.blocks[0])
    for site in find_sites(net.blocks[1]):
        site.info = replace(site.info, name=f"{site.info.name}.call2")
    assert found == measure_stream(net, ids)


def test_a_first_token_that_dominates_is_named_and_shown_apart():
    net, ids = create_model("gpt_nano", vocab_size=16, context=8, depth=1), torch.arange(8)[None]
    with warnings.catch_warnings(action="error"):
        measure_stream(net, ids)
    net.token_embed.weight.data[0] *= 1000
    with pytest.warns(UserWarning, match="one token dominates the mean x_norm_sq"):
        found = measure_stream(net, ids, class_token_apart=True)["blocks.0.attn"]
    squares = (net.token_embed.weight[:8] + net.pos_embed.weight).square().sum(1)
    parts = found["x_norm_sq.first"], found["x_norm_sq.others"]
    assert parts == pytest.approx((squares[0].item(), squares[1:].mean().item()))
