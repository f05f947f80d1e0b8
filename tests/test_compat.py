"""A private name that a library drops makes the code that leans on it fail, and is named."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from lightning.fabric.utilities import distributed
from lightning.pytorch import LightningModule, Trainer
from torch.utils.tensorboard import SummaryWriter

from orthores import compat
from orthores.runs.logs import EventWriter
from orthores.training import Task

EPOCH_LOOP = lambda trainer: trainer.fit_loop.epoch_loop  # noqa: E731
CASES = {
    "_signal_connector": (lambda trainer: trainer, compat.leave_signals_alone),
    "register_signal_handlers": (lambda t: type(t._signal_connector), compat.leave_signals_alone),
    "_broadcast_sigterm_tensor": (lambda t: type(EPOCH_LOOP(t)), compat.leave_signals_alone),
    "_batches_that_stepped": (EPOCH_LOOP, compat.align_logging_step),
    "_accelerator_connector": (lambda trainer: trainer, compat.replaces_samplers),
    "_on_before_batch_transfer": (lambda _: LightningModule, lambda _: Task(torch.nn.Identity())),
    "_destroy_dist_connection": (lambda _: distributed, lambda _: compat.skip_collective_exit()),
    "_get_file_writer": (lambda _: SummaryWriter, lambda _: EventWriter("unused")),
    "_are_functorch_transforms_active": (
        lambda _: torch._C,
        lambda _: compat.in_functorch_transform(),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_dropped_name_is_an_error(monkeypatch, name):
    (owner_in, use), trainer = CASES[name], Trainer(accelerator="cpu", barebones=True)
    monkeypatch.delattr(owner_in(trainer), name)
    with pytest.raises(AttributeError, match=name):
        use(trainer)


@pytest.mark.parametrize(
    "use", [compat.has_forward_hooks, partial(compat.continue_wandb_run, run_id="a")]
)
def test_an_object_without_its_private_part_is_an_error(use):
    with pytest.raises(AttributeError):
        use(SimpleNamespace())
