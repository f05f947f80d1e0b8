"""An overflow under a loss scaler costs a step, and not the run. The CPU has a scaler too."""

from functools import partial

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch.amp import GradScaler

from orthores.policies import Orthogonal
from orthores.runs.hardware import LossScaler
from orthores.training import ImageClassifier, TrainingMonitor
from orthores.training.monitor import DivergedError
from tests.commands import SHORT, experiment_of, flags, refusal
from tests.tiny import images, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def train(scaler, optimizer, overflowing, steps=5):
    net = tiny_model("resnetv2_18", Orthogonal())
    batches = [(images() * (1e9 if s in overflowing else 1), torch.arange(4)) for s in range(steps)]
    trainer = Trainer(
        accelerator="cpu",
        plugins=[MixedPrecision("16-mixed", "cpu", scaler("cpu", init_scale=64))],
        callbacks=[TrainingMonitor()],
        max_epochs=1,
        gradient_clip_val=0.5,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    trainer.fit(ImageClassifier(net=net, optimizer=optimizer), loader)
    return net.state_dict()


@pytest.mark.parametrize(
    "optimizer",
    [partial(torch.optim.AdamW, lr=0.01), partial(torch.optim.SGD, lr=0.1, momentum=0.9)],
)
def test_overflows_are_skipped_as_by_the_stock_scaler(optimizer):
    weights = train(LossScaler, optimizer, overflowing={0, 2})
    assert all(tensor.isfinite().all() for tensor in weights.values())
    torch.testing.assert_close(weights, train(GradScaler, optimizer, {0, 2}), rtol=0, atol=0)
    assert not torch.equal(weights["head.bias"], tiny_model("resnetv2_18", Orthogonal()).head.bias)


def test_overflows_without_end_are_a_divergence():
    with pytest.raises(DivergedError, match="at step 21"):
        train(LossScaler, partial(torch.optim.AdamW), overflowing=range(1, 25), steps=25)


@pytest.mark.parametrize(("size", "precision"), [(8, "32-true"), (64, "bf16-mixed")])
def test_auto_avoids_the_convolutions_that_a_cpu_gets_wrong(size, precision, monkeypatch, capsys):
    monkeypatch.setattr("orthores.runs.hardware.has_native_bf16", lambda device: True)
    options = [*flags(SHORT), "--model.arch=timm/test_resnet", f"--data.image_size={size}"]
    assert experiment_of(*options, "--trainer.precision=auto").hardware.precision == precision
    if precision == "32-true":
        assert "wrong on so small" in refusal(capsys, "fit", *options, "--trainer.precision=bf16")
