"""Checkpoints are written beside training, once for best and last, and always in a safe order."""

import threading

import pytest
import torch

from orthores.runs import checkpointing as writer
from orthores.training import ImageClassifier
from tests.commands import VIT, checkpoint_of, fit


def test_training_goes_on_during_a_write_and_does_not_change_it(tmp_path, monkeypatch):
    fit(tmp_path / "short", *VIT, "--schedule=MultiStep", "--trainer.max_epochs=1")
    later_step, serialised = threading.Event(), []
    serialise, loss = writer.serialise, ImageClassifier.loss

    def slow(checkpoint):
        assert later_step.wait(60)
        serialised.append(checkpoint)
        return serialise(checkpoint)

    def announcing(task, batch):
        if task.global_step == 7:
            later_step.set()
        return loss(task, batch)

    monkeypatch.setattr(writer, "serialise", slow)
    monkeypatch.setattr(ImageClassifier, "loss", announcing)
    fit(tmp_path / "run", *VIT, "--schedule=MultiStep")
    assert [checkpoint["global_step"] for checkpoint in serialised] == [4, 8]
    expected = checkpoint_of(tmp_path / "short")
    torch.testing.assert_close(serialised[0]["state_dict"], expected["state_dict"], rtol=0, atol=0)
    states = (c["optimizer_states"][0]["state"] for c in (serialised[0], expected))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.fixture
def slow_disk(monkeypatch):
    """Saves steps 1 to 5 while the first is being written. 1 and 3 are the best so far."""

    def save_all(write):
        begun, free, done = threading.Event(), threading.Event(), []

        def held(content, path):
            begun.set()
            assert free.wait(60)
            write(content, path)

        monkeypatch.setattr(writer, "serialise", lambda checkpoint: checkpoint["step"])
        monkeypatch.setattr(writer, "write_checkpoint", held)
        saves = writer.CheckpointWriter()
        for step in range(1, 6):
            paths = ["best", "last"] if step in (1, 3) else ["last"]
            saves.submit({"step": step}, paths, lambda step=step: done.append(step))
            assert begun.wait(60)
        free.set()
        return saves, done

    return save_all


def test_a_slow_disk_skips_old_saves_but_never_the_best(slow_disk):
    written = []
    saves, done = slow_disk(lambda step, path: written.append((step, path)))
    saves.wait()
    assert written == [(1, "best"), (1, "last"), (3, "best"), (5, "last")]
    assert done == [1, 5]


def test_nothing_is_written_after_a_failure(slow_disk):
    def full(step, path):
        if (step, path) == (1, "best"):
            raise OSError("full")

    saves, done = slow_disk(full)
    with pytest.raises(OSError, match="full"):
        saves.wait()
    saves.wait()
    assert done == []


def test_tied_weights_are_copied_once():
    weight = torch.ones(3)
    copied = writer.host_copy({"a": weight.detach(), "b": [weight.detach()]})
    weight.zero_()
    assert copied["a"] is copied["b"][0] and copied["a"].sum() == 3
