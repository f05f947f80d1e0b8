"""Workers in real processes: signals to the group, the exit, and a parent's death."""

import multiprocessing
import os
import select
import signal
import time
from contextlib import contextmanager, suppress

import pytest

from orthores.errors import InputError
from tests.data.layouts import put, write_tiny_dataset
from tests.data.reading import opened

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
PATIENCE = 60


def train(channel):
    os.setsid()
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
    batches = iter(opened("digits", num_workers=2, batch_size=16).train_dataloader())
    next(batches)
    channel.send("started")
    channel.recv()
    time.sleep(0.2)  # long enough for a worker that obeyed the signal to be gone
    channel.send(len([next(batches) for _ in range(20)]))
    train.still_open = batches  # the exit must cope with live workers


@contextmanager
def training_process():
    """The process, a channel to it, and a check that it and its workers have all ended."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    watched, inherited = os.pipe()
    process = context.Process(target=train, args=(theirs,))
    process.start()
    os.close(inherited)
    theirs.close()
    try:
        assert ours.recv() == "started"
        yield process, ours, lambda: bool(select.select([watched], [], [], PATIENCE)[0])
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        os.close(watched)


def test_workers_outlast_signals_to_the_group_and_not_the_exit():
    with training_process() as (process, channel, all_ended):
        for number in SIGNALS:
            os.killpg(process.pid, number)
        channel.send("go on")
        assert channel.recv() == 20
        assert all_ended()
        process.join()
        assert process.exitcode == 0


def test_workers_end_with_a_killed_parent():
    with training_process() as (process, _, all_ended):
        process.kill()
        assert all_ended()


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_image_is_one_clean_message(tmp_path, workers):
    write_tiny_dataset("imagenet", tmp_path)
    broken = put(tmp_path / "val/n01443537/broken.JPEG", b"")
    with pytest.raises(InputError) as caught:
        list(opened("imagenet", tmp_path, num_workers=workers, image_size=8).val_dataloader())
    assert str(caught.value) == f"{broken}: the file is empty"
