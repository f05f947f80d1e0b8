"""The transition point stands on TensorBoard's norm curve before the run has ended."""

from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from orthores import ResidualSite
from orthores.policies import SiteInfo
from orthores.runs.logs import BoardLogger
from orthores.storage.run_folder import RunFolder
from orthores.training import StreamMonitor
from orthores.training.tensorboard_pages import TransitionMarks
from tests.commands import VIT, assert_same_run, fit, flags, marks_of, result_of, start, status_of
from tests.runs.mishaps import FLAG

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# A peak of 5 at step 4, then a higher one of 15 at step 25.
NORMS = [1, 2, 3, 4, 5, 5, 4, 3, 2, 1, *range(1, 16), 15, 15, *range(14, 4, -1)]
NORMS[24] = 14.5


class Scripted(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.site = ResidualSite(SiteInfo(name="only", block=0, kind="mlp", width=1))

    def forward(self, x):
        return self.site(x * NORMS[self.global_step] ** 0.5, x)

    def training_step(self, batch, batch_idx):
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_a_mark_appears_is_withdrawn_and_moves(tmp_path):
    seen = {}

    def look(trainer, *_):
        seen[trainer.global_step] = marks_of(tmp_path).get("transition/only")

    Trainer(
        max_epochs=1,
        accelerator="cpu",
        logger=BoardLogger(RunFolder(tmp_path), []),
        callbacks=[StreamMonitor(every_n_steps=1), LambdaCallback(on_train_batch_end=look)],
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Scripted(), DataLoader(torch.ones(len(NORMS) - 1, 1, 1)))
    assert seen[4] is None
    assert seen[9] == [(0, pytest.approx(5)), (4, pytest.approx(5))]
    assert seen[22] == [(0, 1)]  # rising again
    assert seen[32] == [(0, pytest.approx(15)), (25, pytest.approx(15))]


def test_a_long_curve_that_goes_back_to_a_checkpoint_ends_with_its_own_point():
    marks, trainer = TransitionMarks(), SimpleNamespace(loggers=[], is_global_zero=True)
    for trainer.global_step in *range(450), *range(301, 503):
        marks.add(trainer, {"x_norm_sq/a": 400.0 - abs(trainer.global_step - 350)})
    assert marks.finish(trainer)["a"].step == 350


def test_a_stopped_run_has_marks_and_goes_on_with_the_same(tmp_path):
    long = {"trainer.max_epochs": 10, "stream.every_n_steps": 1, "optimizer.lr": 0.1}
    command = [*VIT, FLAG, *flags(long | {"optimizer.weight_decay": 2.0})]
    fit(tmp_path / "unbroken", *command)
    folder = tmp_path / "broken"
    assert status_of(start("fit", *command, f"--run_dir={folder}", MISHAP="step 30 SIGTERM")) == 143
    assert any(line[-1][0] for line in marks_of(folder).values())
    fit(folder, *command)
    assert_same_run(folder, tmp_path / "unbroken")
    shown = {tag: line[-1][0] for tag, line in marks_of(folder).items() if line[-1][0]}
    found = result_of(folder)["transitions"]
    assert shown == {f"transition/{site}": at["step"] for site, at in found.items() if at}
