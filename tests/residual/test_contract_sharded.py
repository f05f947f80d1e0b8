"""Every rule on two sharded ranks, against one process, in float64."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from orthores import apply_policy
from orthores.policies import Switch
from orthores.residual.policy import arguments_of
from orthores.runs import sharded_strategy
from orthores.runs.sharded_strategy import SHARDABLE, ShardedStrategy
from orthores.training import Muon, Task
from orthores.training.groups import find_blocks
from tests.commands import LOOPBACK, forked, free_port, status_of
from tests.residual.test_contract import CASES, moved
from tests.tiny import ALL_OVERLAYS

PLANTED = "blocks as units"
TRIALS = [(arch, name, torch.optim.AdamW) for arch, name in CASES]
TRIALS += [
    ("gpt", "layer_scale", optimizer) for optimizer in SHARDABLE[1:] if optimizer is not Muon
]


class Squares(Task):
    def loss(self, batch):
        self.net.eval()  # a rank's random draws are its own
        return self(batch).square().mean()


def trained(arch, name, optimizer, rank=None):
    """After two clipped steps of two passes each."""
    net, inputs = moved(arch, name, checkpointing=arch == "vit")
    if isinstance(policy := ALL_OVERLAYS[name], Switch):  # so that it happens
        apply_policy(net, Switch(**arguments_of(policy) | {"epoch": None, "step": 1}))
    inputs = inputs.double() if arch == "vit" else inputs
    batches = [inputs, inputs.flip(-1)] * 2
    options = {"max_epochs": 1, "accumulate_grad_batches": 2, "gradient_clip_val": 1e-3}
    if rank is not None:
        batches = [batch.chunk(2)[rank] for batch in batches]
        strategy = ShardedStrategy(cluster_environment=LightningEnvironment())
        options |= {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
    task = Squares(net.double(), optimizer=partial(optimizer, lr=0.01, weight_decay=0.1), seed=0)
    Trainer(accelerator="cpu", barebones=True, **options).fit(task, DataLoader(batches, None))
    weights = net.state_dict()
    assert any(isinstance(weight, DTensor) for weight in weights.values()) == (rank is not None)
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in weights.items()}


def shard_by_block(net, owner, mesh, bf16):
    """The usual wrapping, with the norms and the rules left to the root."""
    for block in find_blocks(net).values():
        branches = {*block.attn.parameters(), *block.mlp.parameters()}
        fully_shard(block, mesh=mesh, ignored_params=set(block.parameters()) - branches)
    fully_shard(net, mesh=mesh)


def one_rank(rank, port, path):
    os.environ.update(LOOPBACK, MASTER_PORT=str(port), LOCAL_RANK=str(rank))
    found = {str(trial): trained(*trial, rank) for trial in TRIALS}
    with (
        mock.patch.object(sharded_strategy, "shard", shard_by_block),
        mock.patch.object(ShardedStrategy, "post_backward"),  # trusting the root to average them
    ):
        found[PLANTED] = trained("gpt", "attention_residuals", torch.optim.AdamW, rank)
    torch.save(found, path / str(rank))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    path, port = tmp_path_factory.mktemp("sharded"), free_port()
    processes = [forked(one_rank, rank, port, path) for rank in range(2)]
    assert [status_of(process) for process in processes] == [0, 0]
    return [torch.load(path / str(rank)) for rank in range(2)]


@pytest.mark.parametrize("trial", TRIALS, ids=lambda t: f"{t[0]}-{t[1]}-{t[2].__name__}")
def test_two_sharded_ranks_get_the_weights_of_one_process(ranks, trial):
    expected = trained(*trial)
    for found in ranks:
        torch.testing.assert_close(found[str(trial)], expected, rtol=0, atol=1e-8)


def test_a_wrong_wrapping_is_caught(ranks):
    expected = trained("gpt", "attention_residuals", torch.optim.AdamW)
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(ranks[0][PLANTED], expected, rtol=0, atol=1e-4)
