"""nanoGPT's and llm.c's files, and the windows that are cut from any tokens."""

import os
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from orthores.data.plan import computed_order
from orthores.errors import InputError
from tests.commands import refusal
from tests.language.samples import ids_of, opened, text_of, write_shard


@pytest.fixture
def counting(tmp_path):
    """Each token is its own position, in shards of uneven sizes."""
    for number, ids in enumerate(np.split(np.arange(1003), [5, 5, 400])):
        write_shard(tmp_path / f"set_train_{number:06}.bin", ids)
    return tmp_path


def epoch_of(data, epoch):
    loader = data.train_dataloader()
    object.__setattr__(loader.sampler, "current_step", lambda: epoch * len(loader))
    return [torch.cat(part) for part in zip(*loader, strict=True)]


def test_training_windows_follow_from_the_seed_and_the_epoch(counting):
    data = opened("tokens", counting, vocab_size=1003, batch_size=3)
    inputs, targets = epoch_of(data, 0)
    assert torch.equal(inputs, inputs[:, :1] + torch.arange(8)) and torch.equal(targets, inputs + 1)
    assert len(targets.unique()) == targets.numel() == 888
    assert torch.equal(epoch_of(data, 0)[0], inputs)
    other = opened("tokens", counting, vocab_size=1003, batch_size=3, seed=1)
    assert not torch.equal(epoch_of(other, 0)[0], inputs)
    later = [epoch_of(data, epoch)[1] for epoch in range(1, 40)]
    assert len({int(targets[0, 0]) % 8 for targets in later}) == 8
    assert torch.cat(later).unique().tolist() == list(range(1, 902))  # validation starts at 902


@pytest.mark.parametrize("cap", [None, 37])
@pytest.mark.parametrize("ranks", [1, 2, 3, 16])
def test_validation_has_each_target_once(counting, ranks, cap):
    data = opened("tokens", counting, vocab_size=1003, batch_size=2 * ranks, val_tokens=cap)
    data.plan_batches(ranks)
    sampler, seen = data._eval_sampler("val"), []
    for rank in range(ranks):
        object.__setattr__(sampler, "rank", rank)
        for indices in sampler:
            inputs, targets = data.batch_reader("val")[indices]
            assert torch.equal(inputs[targets >= 0] + 1, targets[targets >= 0])
            seen += targets[targets != -100].tolist()
    assert sorted(seen) == list(range(903, 1003))[:cap]


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_the_computed_order_is_a_shuffle(size):
    assert sorted(computed_order(size, 0, 0)(np.arange(size))) == list(range(size))


def test_the_computed_order_favours_no_example():
    firsts = np.array([computed_order(20, seed, 0)(np.arange(2)) for seed in range(1000)])
    for values in firsts[:, 0], (firsts[:, 1] - firsts[:, 0]) % 20 - 1:
        counts = np.bincount(values)
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 44  # chi-squared, p = 0.001
    order = computed_order(10**9, 0, 0)(np.arange(4000))
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.06
    assert order.mean() == pytest.approx(5e8, rel=0.04)


def test_ten_billion_tokens_take_no_memory(tmp_path):
    (tmp_path / "train.bin").touch()
    os.truncate(tmp_path / "train.bin", 2 * 10**10)  # a sparse file
    tracemalloc.start()
    try:
        data = opened("tokens", tmp_path, vocab_size=50304)
        batches = [
            next(iter(loader)) for loader in (data.train_dataloader(), data.val_dataloader())
        ]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        (tmp_path / "train.bin").unlink()
    assert data.split_size("train") > 10**9 and peak < 2**22
    assert [batch[0].shape for batch in batches] == [(4, 8), (4, 8)]


@pytest.mark.parametrize("header", [True, False])
def test_a_large_vocabulary_has_four_bytes_a_token(tmp_path, header):
    ids = np.arange(100_000, 100_100, dtype="<u4")
    write_shard(tmp_path / "a.bin", ids, "<u4") if header else ids.tofile(tmp_path / "a.bin")
    assert ids_of(opened("tokens", tmp_path, vocab_size=128_256)) == ids.tolist()


def write_nanogpt(folder, meta):
    np.array([0, 1, 2] * 9, "<u2").tofile(folder / "train.bin")
    np.array([2, 2, 0], "<u2").tofile(folder / "val.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta))


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<i4", "<i8"])
def test_a_numpy_array_has_its_own_type(tmp_path, dtype):
    np.save(tmp_path / "train.npy", np.arange(100, 400).astype(dtype))
    assert ids_of(opened("tokens", tmp_path, vocab_size=400)) == list(range(100, 400))


def test_nanogpts_characters(tmp_path):
    write_nanogpt(tmp_path, {"vocab_size": 3, "itos": dict(enumerate("xé\n")), "stoi": {}})
    data = opened("tokens", tmp_path)
    assert (text_of(data, "train"), text_of(data, "val")) == ("xé\n" * 9, "\n\nx")
    assert data.fixed_batch(1)[2].tolist() == [[1, 1, 0, 0, 0, 0, 0, 0]]
    assert opened("tokens", tmp_path, vocab_size=64).facts()["vocab_size"] == 64
    with pytest.raises(InputError, match="at least the vocabulary's 3"):
        opened("tokens", tmp_path, vocab_size=2)


def test_meta_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_nanogpt(tmp_path, {"vocab_size": 3, "itos": Touch()})
    with pytest.raises(InputError, match=r"meta\.pkl: .* asks to run \w+\.mkdir"):
        opened("tokens", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-2], "is cut short; the 603 tokens that its header counts"),
        (lambda content: content[:100], "is cut short within its header"),
        (lambda content: content + b"\0\0", "is too long"),
        (lambda content: content[1024:-1], "is cut short; 1,205 bytes are not whole uint16"),
        (lambda content: b"", "is cut short"),
        (lambda content: content[:4] + b"\2" + content[5:], "is a shard of version 2"),
        (lambda content: content[:1030] + b"\xff\xff" + content[1032:], "token 3 is 65535"),
    ],
)
def test_a_bad_shard_is_named(counting, capsys, change, message):
    path = counting / "set_train_000003.bin"
    path.write_bytes(change(path.read_bytes()))
    options = ["--data.name=tokens", f"--data.root={counting}", "--data.vocab_size=1003"]
    assert f"{path}: {message}" in refusal(capsys, "check-data", *options)


def test_bare_ids_need_their_vocabulary_size(counting):
    with pytest.raises(InputError, match=r"data\.vocab_size is needed"):
        opened("tokens", counting)
