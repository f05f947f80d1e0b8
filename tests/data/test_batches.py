"""The batch plan, the order of images, and their independence of ranks, workers and restarts."""

import random

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from orthores.data.plan import BatchLimits, EvalSampler, make_plan
from orthores.errors import InputError
from tests.data.layouts import write_tiny_dataset
from tests.data.reading import EVERYTHING, attach, finished, identities, joined, opened

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@given(st.integers(1, 200), st.integers(1, 8), st.integers(1, 64))
def test_the_plan_keeps_the_global_batch_with_the_least_accumulation(share, world_size, limit):
    plan = make_plan(
        train_size=5000,
        global_batch=share * world_size,
        limits=BatchLimits(world_size),
        max_device_batch=limit,
    )
    assert plan.device_batch * plan.accumulation == share
    assert plan.accumulation == min(
        n for n in range(1, share + 1) if share % n == 0 and share // n <= limit
    )
    assert plan.steps_per_epoch == 5000 // (share * world_size)


@pytest.mark.parametrize(("batch", "nearest"), [(128, "126 or 129"), (2, "is 3$")])
def test_an_impossible_split_names_the_nearest_batches(batch, nearest):
    with pytest.raises(InputError, match=f"data.batch_size.*{nearest}"):
        opened("digits", batch_size=batch).plan_batches(3)


def test_an_epoch_can_be_capped():
    data = opened("digits", batch_size=8, max_device_batch=4)
    assert data.plan_batches(1, max_steps_per_epoch=3).steps_per_epoch == 3
    assert len(data.train_dataloader()) == len(list(data.train_dataloader())) == 6


def test_a_batch_larger_than_the_set_is_one_full_step():
    with pytest.warns(UserWarning, match="examples repeat"):
        seen = identities(opened("digits", subset=10, batch_size=32).train_dataloader())
    assert (len(seen), len(set(seen))) == (32, 10)


def test_an_epoch_is_a_fresh_permutation_that_depends_on_the_seed():
    def epoch(seed, step):
        data = attach(opened("digits", subset=48, batch_size=12, seed=seed), step=step)
        return identities(data.train_dataloader())

    first, second, reseeded = epoch(0, 0), epoch(0, 4), epoch(1, 0)
    assert len(set(first)) == 48
    assert set(first) == set(second) == set(reseeded)
    assert second != first != reseeded


@pytest.mark.parametrize(("world_size", "limit"), [(1, 4), (2, None), (3, 2)])
def test_a_step_has_the_same_images_however_it_is_shared(world_size, limit):
    options = {"subset": 50, "batch_size": 12}
    alone = identities(attach(opened("digits", **options), step=5).train_dataloader())
    data = opened("digits", max_device_batch=limit, **options)
    ranks = [
        identities(attach(data, world_size=world_size, rank=rank, step=5).train_dataloader())
        for rank in range(world_size)
    ]
    share = 12 // world_size
    assert len(alone) == 36
    for step in range(3):
        shared = [image for rank in ranks for image in rank[step * share : (step + 1) * share]]
        assert sorted(shared) == sorted(alone[step * 12 : (step + 1) * 12])


def test_every_rank_and_micro_batch_is_augmented_differently():
    data = opened("digits", subset=16, batch_size=8, max_device_batch=2)
    seeds = [
        batch.seed
        for rank in (0, 1)
        for step in (0, 2)
        for batch in attach(data, world_size=2, rank=rank, step=step).train_dataloader()
    ]
    assert len(set(seeds)) == len(seeds) == 16


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 8))
def test_evaluation_covers_every_image_once_in_equal_batches(size, batch, world_size):
    samplers = [EvalSampler(size, batch, world_size, rank) for rank in range(world_size)]
    shapes = {tuple(map(len, sampler)) for sampler in samplers}
    (shape,) = shapes
    assert len(shape) == len(samplers[0])
    assert min(shape) > 0
    indices = np.concatenate([batch for sampler in samplers for batch in sampler])
    assert sorted(indices[indices >= 0]) == list(range(size))
    assert world_size > 1 or indices.tolist() == list(range(size))


def test_a_rank_without_an_image_gets_filler():
    data = attach(opened("digits", val_subset=2, batch_size=3), world_size=3, rank=2)
    ((images, labels),) = finished(data, data.val_dataloader())
    assert images.shape == (1, 3, 8, 8)
    assert labels.tolist() == [-1]


@pytest.mark.parametrize("name", ["cifar10", "imagenet"])
def test_batches_do_not_depend_on_workers_restarts_or_global_generators(name, tmp_path):
    write_tiny_dataset(name, tmp_path)

    def epoch(step, workers):
        options = {"batch_size": 4, "max_device_batch": 2, "image_size": 24, "augment": EVERYTHING}
        data = attach(opened(name, tmp_path, num_workers=workers, **options), step=step)
        return joined(finished(data, data.train_dataloader()))

    def global_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = global_states()
    whole = epoch(4, workers=0)
    assert global_states() == before
    torch.manual_seed(99)
    for resumed, unbroken in zip(epoch(5, workers=2), whole, strict=True):
        assert torch.equal(resumed, unbroken[4:])


class Recorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def training_step(self, batch):
        self.seen.append(batch)
        return self.weight * batch[0].mean()

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # makes Lightning call iter() early
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore")
def test_a_real_trainer_resumes_in_the_middle_of_an_epoch(tmp_path):
    def fit(steps, checkpoint=None):
        data = opened("digits", subset=24, batch_size=8, max_device_batch=4, augment=EVERYTHING)
        model, trainer = Recorder(), pl.Trainer(max_steps=steps, accumulate_grad_batches=2, **QUIET)
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return model.seen

    unbroken = fit(8)
    resumed = fit(4) + fit(8, tmp_path / "4.ckpt")
    assert len(unbroken) == 16
    torch.testing.assert_close(joined(resumed), joined(unbroken), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        ({"accumulate_grad_batches": 3}, "accumulate_grad_batches is 3.*needs 1"),
        ({"devices": 2, "strategy": "ddp"}, "use_distributed_sampler must be false"),
    ],
)
def test_a_trainer_that_would_change_the_batches_is_refused(trainer, message):
    data = opened("digits")
    data.trainer = pl.Trainer(**trainer, **QUIET)
    with pytest.raises(InputError, match=message):
        data.train_dataloader()
