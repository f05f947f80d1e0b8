"""Nothing that trained a model scores it, and nothing that validated it tests it."""

import json
import shutil

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule, Trainer
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import orthores
from orthores.cli import main
from orthores.data import DataModule
from orthores.errors import InputError
from orthores.reports.discovery import read_comparison
from orthores.reports.held_out import held_out_table
from orthores.storage.evaluations import Evaluation, Finding
from orthores.training import ImageClassifier
from tests.commands import VIT, checkpoint_of, fit, last, output, refusal, result_of, srun
from tests.data import reading
from tests.language.samples import TINY, ids_of, opened, printed, prose

PETS = [flag for flag in VIT if "subset" not in flag]
PETS += ["--data.name=folder", "--data.batch_size=8", "--trainer.max_epochs=1"]
TEXT = [*TINY, "--data.name=text", "--trainer.max_steps=4"]


def write_noise(folder, count, seed):
    draw = np.random.default_rng(seed)
    for kind in "cat", "dog":
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            image = Image.fromarray(draw.integers(256, size=(8, 8, 3), dtype="u1"))
            image.save(folder / kind / f"{seed}_{index}.png")
    return folder


def scored(capsys, run, *flags, command="validate"):
    """The number of examples, and the loss."""
    said = output(capsys, command, f"--ckpt_path={last(run)}", *flags)
    split = "test" if command == "test" else "val"
    return printed(said, f"{split}_samples"), printed(said, f"{split}_loss")


def forget_what_was_seen(run):
    """As a checkpoint of an earlier format, which has no such record."""
    stored = checkpoint_of(run)
    del stored["orthores"]["seen"]
    torch.save(stored, last(run))


# Images.


@pytest.mark.parametrize(("size", "suffix"), [(8, ".png"), (8, ".bmp"), (130, ".png")])
def test_copies_of_training_images_are_counted_and_not_scored(tmp_path, size, suffix):
    for seed, split in enumerate(["train", "val", "test"]):
        write_noise(tmp_path / split, 3, seed)
    clean = reading.opened("folder", tmp_path, image_size=size)
    for source, target in ("train", "val"), ("train", "test"), ("val", "test"):
        original = min((tmp_path / source / "cat").iterdir())
        Image.open(original).save(tmp_path / target / f"dog/from_{source}{suffix}")
    data = reading.opened("folder", tmp_path, image_size=size)
    for split in "val", "test":
        found, expected = (reading.identities(one.whole_loader(split)) for one in (data, clean))
        assert found == expected
    assert data.notes == [
        "left out of val: 1 of 7 images, which are also trained on",
        "left out of test: 1 of 8 images, which are also trained on",
        "left out of test: 1 of 7 images, which are also used for validation",
    ]


def test_copies_on_both_sides_of_a_drawn_split_are_not_scored(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype="u1")
    np.savez(tmp_path / "set.npz", x=pixels[np.arange(60) % 40], y=np.arange(60) % 2)
    data = reading.opened("folder", tmp_path, val_fraction=0.3)
    train, val = ({*(data._splits[name].rows % 40)} for name in ("train", "val"))
    assert 0 < len(val) < 18 and not train & val


def test_a_named_set_is_scored_as_published(tmp_path, capsys):
    write_noise(tmp_path / "set/train", 8, 0), write_noise(tmp_path / "set/test", 2, 0)
    fit(tmp_path / "run", *PETS, "--data.name=cifar10", f"--data.root={tmp_path / 'set'}")
    assert result_of(tmp_path / "run")["val_samples"] == scored(capsys, tmp_path / "run")[0] == 4


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A run on 40 images, of which 12 validate."""
    home = tmp_path_factory.mktemp("pets")
    options = f"--data.root={write_noise(home / 'pets', 20, 0)}", "--data.val_fraction=0.3"
    fit(home / "run", *PETS, *options)
    return home


@pytest.fixture
def home(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "home")


def test_a_moved_and_grown_folder_is_scored_on_its_unseen_images(home, capsys):
    run, moved = home / "run", f"--data.root={home / 'pets'}"
    count, loss = scored(capsys, run, moved)
    assert (count, loss) == (12, pytest.approx(result_of(run)["val_loss"], abs=1e-5))
    new = scored(capsys, run, f"--data.root={write_noise(home / 'new', 2, 1)}")
    write_noise(home / "pets", 2, 1)
    assert scored(capsys, run, moved) == pytest.approx(
        (16, (12 * loss + 4 * new[1]) / 16), abs=1e-5
    )
    assert scored(capsys, run, moved, command="test") == pytest.approx(new, abs=1e-5)


def test_a_start_from_a_checkpoint_validates_on_nothing_that_it_trained_on(home, capsys):
    again = [*PETS, f"--data.root={home / 'pets'}", f"--init_from={last(home / 'run')}"]
    held = [*again, "--data.val_fraction=0.3", "--data.holdout=0.3", f"--run_dir={home / 'held'}"]
    assert "also trained on, so none can be scored" in refusal(capsys, "fit", *held)

    other = [*again, "--data.val_fraction=0.5", "--data.split_seed=1", "--data.image_size=132"]
    other += ["--model.patch_size=4", "--trainer.limit_train_batches=2"]
    first, second = (
        reading.opened("folder", home / "pets", **options)._splits["val"].rows
        for options in ({"val_fraction": 0.3}, {"val_fraction": 0.5, "split_seed": 1})
    )
    stopped = fit(home / "next", *other, "--trainer.max_time=00:00:00:00")
    assert stopped["status"] == "interrupted"
    unseen = len(np.intersect1d(first, second))
    assert fit(home / "next", *other)["val_samples"] == unseen == scored(capsys, home / "next")[0]


def test_older_weights_learn_what_they_saw_from_their_data_or_refuse(home, capsys):
    run, root = home / "run", f"--data.root={home / 'pets'}"
    write_noise(home / "pets", 2, 1)
    expected = scored(capsys, run, root)
    forget_what_was_seen(run)
    assert scored(capsys, run, root) == expected
    stored = checkpoint_of(run)
    stored["orthores"]["config"]["data"]["root"] = str(home / "gone")
    torch.save(stored, last(run))
    command = ["validate", f"--ckpt_path={last(run)}", root]
    assert "do not record their training images" in refusal(capsys, *command)
    new = f"--data.root={write_noise(home / 'new', 2, 1)}"
    assert scored(capsys, run, new, "--data.splits.val=.")[0] == 4


def test_a_trainer_of_your_own_refuses_training_images(home, tmp_path):
    module = ImageClassifier.load_from_checkpoint(last(home / "run"))
    data = orthores.data.create_datamodule("folder", root=str(home / "pets"), val_fraction=0.6)
    trainer = Trainer(accelerator="cpu", barebones=True, default_root_dir=tmp_path)
    with pytest.raises(InputError, match="also trained on"):
        trainer.validate(module, data)


# A split that validated is no test.


class SameTwice(DataModule):
    def dataset(self, split):
        draw = torch.Generator().manual_seed(int(split == "train"))
        return TensorDataset(torch.randn(16, 3, 8, 8, generator=draw), torch.arange(16) % 2)

    def facts(self):
        return {"num_classes": 2, "image_size": 8}


@pytest.mark.parametrize("data", ["digits", f"{__name__}.SameTwice"])
def test_test_and_a_study_refuse_the_split_that_validates(tmp_path, capsys, data):
    options = [*PETS, f"--data.name={data}", "--trainer.limit_train_batches=2"]
    fit(tmp_path / "run", *options)
    command = ["test", f"--ckpt_path={last(tmp_path / 'run')}"]
    assert "data.holdout" in refusal(capsys, *command)
    if data == "digits":
        assert "used for validation" in refusal(capsys, *command, "--data.holdout=0.1")
    (tmp_path / "study.yaml").write_text("test: true\narms: {a: {model.policy: Linear}}")
    sweep = ["sweep", tmp_path / "study.yaml", "--out", tmp_path / "out", *options]
    assert "no test split" in refusal(capsys, *sweep) and not (tmp_path / "out").exists()


def test_a_stored_test_of_the_validation_split_is_not_reported(home):
    result, scores = result_of(home / "run"), ImageClassifier.scores
    for name, loss in ("same", result["val_loss"]), ("other", 0.5):
        values = {"samples": 12, "loss": loss, "acc1": 50.0, "acc5": 100.0}
        Evaluation.of(last(home / "run"), "test", [name]).keep([Finding(name, {}, scores, values)])
    comparison = read_comparison(home / "run")
    assert {row["Set"] for row in held_out_table(comparison).rows} == {"other"}
    assert "used the validation split" in " ".join(comparison.all_warnings())


# Text.


def write_rows(path, seeds):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": prose(30, seed)}) + "\n" for seed in seeds))


@pytest.mark.parametrize("val", [[0, 10, 11], [10, 1, 2, 11], [10, 11, 0]])
def test_copies_of_training_documents_are_counted_and_not_scored(tmp_path, val):
    for name, seeds in ("clean", [10, 11]), ("leaky", val):
        write_rows(tmp_path / name / "train.jsonl", range(5))
        write_rows(tmp_path / name / "dev.jsonl", seeds)
    clean, leaky = opened("text", tmp_path / "clean"), opened("text", tmp_path / "leaky")
    assert ids_of(leaky, "val") == ids_of(clean, "val")
    assert leaky.notes == [
        f"left out of val: {len(val) - 2} of {len(val)} documents, also trained on"
    ]


def test_a_second_copy_of_a_book_does_not_validate_the_first(tmp_path):
    for name in "book.txt", "book (1).txt":
        (tmp_path / name).write_text(prose(), "utf-8")
    with pytest.raises(InputError, match="also trained on, so none can be scored"):
        opened("text", tmp_path)


@pytest.mark.parametrize("name", ["text", "tokens"])
def test_validation_text_inside_the_training_text_is_refused(tmp_path, name):
    book = prose(4000).encode()
    for split, part in ("train", book), ("val", book[-3000:]):
        (tmp_path / f"{split}.txt").write_bytes(part.decode(errors="ignore").encode())
        np.frombuffer(part, "u1").astype("<u2").tofile(tmp_path / f"{split}.bin")
    with pytest.raises(InputError, match=r"val\.\w+: about (9\d|100)% .*data\.max_overlap"):
        opened(name, tmp_path, vocab_size=256)
    assert len(ids_of(opened(name, tmp_path, vocab_size=256, max_overlap=1), "val")) > 2990


@pytest.mark.parametrize("is_older", [False, True])
def test_changed_or_moved_text_is_not_scored_where_it_trained(tmp_path, capsys, is_older):
    book, run = prose(4000), tmp_path / "run"
    texts = {"book": book, "half": book[:9000], "grown": book + prose(90, 1), "new": prose(900, 2)}
    for name, text in texts.items():
        (tmp_path / f"{name}.txt").write_text(text, "utf-8")
    fit(run, *TEXT, f"--data.root={tmp_path}/book.txt")
    if is_older:
        forget_what_was_seen(run)
    validate = ["validate", f"--ckpt_path={last(run)}"]
    for name in "half", "grown":
        assert "also trained on" in refusal(capsys, *validate, f"--data.root={tmp_path}/{name}.txt")
    assert scored(capsys, run, f"--data.root={tmp_path}/new.txt")[0] > 0
    start = ["fit", *TEXT, f"--init_from={last(run)}", f"--run_dir={tmp_path / 'next'}"]
    assert "also trained on" in refusal(capsys, *start, f"--data.root={tmp_path}/half.txt")
    (tmp_path / "book.txt").write_text(texts["half"], "utf-8")
    assert ("do not record" if is_older else "also trained on") in refusal(capsys, *validate)


def test_shuffled_rows_are_scored_without_those_that_trained(tmp_path, capsys):
    files = {"a/train": range(8), "a/val": [8], "b/rows": [20, 3, 21, 5], "c/rows": [20, 21]}
    for name, seeds in files.items():
        write_rows(tmp_path / f"{name}.jsonl", seeds)
    fit(tmp_path / "run", *TEXT, f"--data.root={tmp_path / 'a'}")
    mixed, clean = (scored(capsys, tmp_path / "run", f"--data.root={tmp_path / n}") for n in "bc")
    assert mixed == clean


# A plain LightningDataModule on several ranks.


class Endless(IterableDataset):
    def __iter__(self):
        return iter([(torch.zeros(3, 8, 8), 0)] * 4)


class Plain(LightningDataModule):
    def __init__(self, count: int = 5, kind: str = "whole"):
        super().__init__()
        self.count, self.kind = count, kind
        self.examples = TensorDataset(torch.randn(count + 3, 3, 8, 8), torch.arange(count + 3) % 2)

    def facts(self):
        return {"num_classes": 2, "image_size": 8}

    def train_dataloader(self):
        return DataLoader(self.examples, batch_size=2)

    def val_dataloader(self):
        if self.kind == "stream":
            return DataLoader(Endless(), batch_size=2)
        return DataLoader(self.examples, 4, sampler=SubsetRandomSampler(range(self.count)))


PLAIN = [flag for flag in VIT if not flag.startswith("--data.")] + [f"--data.name={__name__}.Plain"]


@pytest.mark.parametrize("count", [3, 5, 9])
def test_each_example_of_a_plain_module_counts_once_on_two_ranks(tmp_path, capsys, count):
    assert srun("fit", *PLAIN, f"--data.count={count}", "--run_dir", tmp_path) == [0, 0]
    result = result_of(tmp_path)
    assert result["val_samples"] == count
    assert scored(capsys, tmp_path) == pytest.approx((count, result["val_loss"]), abs=1e-5)


def test_a_plain_stream_is_not_scored_on_two_ranks(tmp_path):
    command = ["fit", *PLAIN, "--data.kind=stream", "--run_dir", tmp_path / "run"]
    assert srun(*command, log=tmp_path / "log") == [2, 2]
    assert "each example counts once" in (tmp_path / "log").read_text()
    assert main(list(map(str, command))) == 0
