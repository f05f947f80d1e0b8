"""What a finished run adds for reports: final features and transition points."""

import numpy as np
import torch
from torch import Tensor, nn

from orthores.models.factory import output_layers
from orthores.residual.probe import call_model, side_pass
from orthores.runs.experiment import Experiment
from orthores.storage.checkpoint import read_checkpoint
from orthores.storage.files import atomic_file
from orthores.storage.run_folder import RunFolder
from orthores.storage.tables import read_table
from orthores.training.task import fixed_inputs
from orthores.training.tensorboard_pages import Norms

MAX_FEATURE_ROWS = 10_000


def store_features(folder: RunFolder, experiment: Experiment, limit: int) -> None:
    """The head's input for the first validation examples, if the network says what its head is."""
    task, data, device = experiment.task, experiment.data.for_trainer(), experiment.hardware.device
    heads, limit = output_layers(task.net), min(limit, MAX_FEATURE_ROWS)
    if not heads:
        return
    # Callbacks swap weights as training ends, as for an average, but not if no step was left.
    task.load_state_dict(read_checkpoint(folder.last).content["state_dict"])
    rows: list[Tensor] = []

    def keep(head: nn.Module, args: tuple[Tensor, ...]) -> None:
        rows.append(args[0].flatten(1).float().cpu().clone())  # a view would keep all the tokens

    with heads[0].register_forward_pre_hook(keep), side_pass(task.to(device)):
        for batch in experiment.data.whole_loader("val"):
            batch = data.transfer_batch_to_device(
                data.on_before_batch_transfer(batch, 0), device, 0
            )
            call_model(task.net, fixed_inputs(task, data.on_after_batch_transfer(batch, 0)))
            if not rows:  # the network uses the head's weights without calling it
                return
            if sum(map(len, rows)) >= limit:
                break
    if task.global_rank == 0:  # a sharded network needs the others too
        with atomic_file(folder.features) as file:
            np.save(file, torch.cat(rows)[:limit].numpy())


def repeat_train_end(folder: RunFolder, experiment: Experiment) -> None:
    """Lightning calls no hook if no step is left, though this may be the one that had failed."""
    task = experiment.task
    task.load_state_dict(read_checkpoint(folder.last).content["state_dict"])
    task.to(experiment.hardware.device).on_train_end()
    for logger in task.loggers:
        logger.finalize("success")


def read_stream_norms(folder: RunFolder) -> Norms:
    norms: Norms = {}
    for step, site, statistic, value in read_table(folder.stream).rows():
        if statistic == "x_norm_sq":
            norms.setdefault(site, {})[int(step)] = float(value)
    return norms
