"""What result.json says a run cost."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional

from orthores import InputError, ResidualSite
from orthores.models.cost import forward_flops
from orthores.policies import HyperConnections, Linear, SiteInfo
from orthores.runs.hardware import peak_flops, peak_memory, reset_peak_memory
from tests.commands import VIT, fit, output, tables_of, weights_of
from tests.language.samples import STOCK, TINY, prose, write_mixtral
from tests.tiny import tiny_gpt, token_ids


def test_a_result_counts_parameters_time_and_memory(tmp_path):
    result = fit(tmp_path, *VIT, "--trainer.max_epochs=1", "--data.max_device_batch=8")
    weights = [value for name, value in weights_of(tmp_path).items() if ".update." not in name]
    assert result["parameters"] == sum(value.numel() for value in weights)
    assert result["seconds_per_step"] * result["images_per_second"] == pytest.approx(16)
    assert result["peak_memory_bytes"] > 4 * result["parameters"]
    assert result["changes"] == []


def test_the_peak_outlasts_the_tensor():
    cpu = torch.device("cpu")
    reset_peak_memory(cpu)
    size = peak_memory(cpu) + 2**20
    torch.ones(size, dtype=torch.uint8)
    assert peak_memory(cpu) >= size


def test_a_run_counts_its_flops_and_its_share_of_the_peak(tmp_path, monkeypatch):
    monkeypatch.setattr("orthores.runs.record.peak_flops", lambda device, dtype: 10**9)
    result = fit(tmp_path, *TINY, "--model.policy=Linear", "--data.val_tokens=64")
    s, d, blocks = 8, 16, 2
    window = blocks * (24 * s * d * d + 4 * s * s * d + 2 * s * d) + 2 * s * d * 256
    assert result["flops"] == 3 * window * 8 * 8
    curves = tables_of(tmp_path)
    expected = curves["train/tokens_per_second"][0][1] / s * 3 * window / 10**9
    assert curves["train/share_of_peak"][0][1] == pytest.approx(expected)


def test_a_card_has_a_peak_only_under_its_whole_name(monkeypatch):
    peaks = {"A100-SXM4-80GB": 312e12, "H100 80GB HBM3": 989e12, "H100 NVL": 835e12, "A40": 150e12}
    unlisted = "H100 PCIe", "RTX A4000", "GB200", "GeForce RTX 4090 Laptop GPU"
    for name in *peaks, *unlisted, "A100-SXM4-40GB MIG 1g.5gb":
        monkeypatch.setattr("torch.cuda.get_device_name", lambda _, name=name: f"NVIDIA {name}")
        assert peak_flops(torch.device("cuda"), torch.bfloat16) == peaks.get(name)
        assert peak_flops(torch.device("cuda"), torch.float32) is None


def test_flops_are_counted_under_the_models_own_rule():
    rules = Linear(), HyperConnections(mixing="sinkhorn")
    linear, mhc = (forward_flops(tiny_gpt(rule), token_ids(1)) for rule in rules)
    tokens, sites, n, d = 6, 4, 4, 16
    products = 2 * n * d * n * (n + 2) + 2 * n * (n + 1) * d
    others = 4 * n * d + 2 * 40 * n * n  # writing, the streams' norm, and Sinkhorn's rounds
    assert mhc["branches"] == linear["branches"] and linear["rule"] == tokens * sites * d
    assert mhc["rule"] == pytest.approx(tokens * sites * (products + others), rel=0.05)


class Multiplying(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.matrix, self.lstm = nn.Parameter(torch.ones(3, 4, 4)), nn.LSTM(4, 8)
        self.site, self.product = (
            ResidualSite(SiteInfo(name="a", block=0, kind="mlp", width=4)),
            product,
        )

    def forward(self, x):
        return self.product(self, self.site(x, x))


@pytest.mark.parametrize(
    ("product", "multiply_adds"),
    [
        (lambda net, x: net.matrix[0] @ x[0, 0], 4 * 4),
        (lambda net, x: net.lstm(x), 2 * 5 * 4 * 8 * (4 + 8)),
        (lambda net, x: functional.bilinear(x, x, net.matrix.half().float()), None),
        (lambda net, x: torch.cdist(x, x, p=1), None),
    ],
)
def test_a_count_of_flops_is_whole_or_absent(product, multiply_adds):
    net, x = Multiplying(product), torch.ones(2, 5, 4)
    if multiply_adds:
        assert forward_flops(net, x)["branches"] == 2 * multiply_adds
    else:
        with pytest.raises(InputError, match="whose FLOPs are not known"):
            forward_flops(net, x)


def test_describe_counts_the_chosen_experts_and_their_memory(tmp_path, capsys):
    write_mixtral(tmp_path)
    stock = *STOCK, f"--model.arch=hf/{tmp_path}", "--data.tokenizer=bytes", "--model.policy=Linear"
    (tmp_path / "a.txt").write_text(prose(120))
    shown = output(capsys, "describe", *stock, f"--data.root={tmp_path / 'a.txt'}")
    s, d, hidden, experts, chosen = 8, 16, 64, 4, 2
    attention = 8 * s * d * d + 4 * s * s * d
    mixture = 2 * s * d * experts + chosen * 3 * 2 * s * d * hidden
    counted = int(re.search(r"([\d,]+) an example forward", shown)[1].replace(",", ""))
    assert counted == pytest.approx(attention + mixture + 2 * s * d + 2 * s * d * 256, rel=1e-3)
    assert "MiB a rank" in shown


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_matrix_that_a_cpus_attention_keeps_is_estimated_apart(capsys, precision):
    sizes = "--model.width=256", "--model.heads=16", "--data.context=1024", "--model.dropout=0.1"
    shown = output(capsys, "describe", *TINY, *sizes, f"--trainer.precision={precision}")
    parts = {name: float(size) for size, name in re.findall(r"([\d.]+) for ([^,\n]+)", shown)}
    matrices = 2 * 8 * 16 * 1024**2 * 2 / 2**30  # one in 16 bits for each block, window and head
    assert parts["activations"] < matrices < parts["attention on a CPU"]


def test_describe_estimates_a_ranks_memory_without_taking_it(capsys):
    def estimate(*flags):
        large = ["--model.width=4096", "--model.depth=2", "--data.context=2048"]
        shown = output(capsys, "describe", *TINY, *large, "--model.heads=32", *flags)
        parts = {name: float(size) for size, name in re.findall(r"([\d.]+) for ([^,\n]+)", shown)}
        return parts, int(re.search(r"parameters +([\d,]+)", shown)[1].replace(",", ""))

    whole, count = estimate("--trainer.devices=2")
    sharded, _ = estimate("--trainer.devices=8", "--trainer.strategy=fsdp")
    for name, size in ("weights", 4), ("gradients", 4), ("the optimizer", 8):
        assert whole[name] == pytest.approx(count * size / 2**30, abs=0.01)
        assert sharded[name] == pytest.approx(whole[name] / 8, abs=0.01)
    saved = 4 * 2048 * 4096 * 2 * 16 * 4 / 2**30  # a block keeps about 16 streams' worth
    assert saved < whole["activations"] < 1.6 * saved
    assert sharded["activations"] < whole["activations"] / 3
