"""A run deletes only what it wrote."""

import shutil

import pytest

from tests.commands import ROOT, VIT, checkpoint_of, fit, flags, last

ONE_STEP = "--trainer.max_time=00:00:00:00"
USERS_FILES = [
    "shards-imagenet/000000.tar",
    "shards-0123456789ab/000000.tar",
    ".download.partial",
    ".last.ckpt.7.partial",
    "events.out.tfevents.1.elsewhere.2.0000",
]


def test_a_users_files_outlive_saving_and_resuming(tmp_path):
    run, store = tmp_path / "run", tmp_path / "store"
    saver = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": str(store)}}
    options = [*VIT, *flags({"trainer.callbacks": [saver]})]
    fit(run, *options, ONE_STEP)
    files = [place / name for place in (run, run / "checkpoints", store) for name in USERS_FILES]
    # Another run that shares the folder may be halfway through a save.
    files.append(store / "shards-ba9876543210/weights/__0_0.distcp")
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("the only copy")
    assert fit(run, *options)["status"] == "done"
    assert {file.read_text() for file in files} == {"the only copy"}


@pytest.mark.filterwarnings("ignore::UserWarning")  # the sample has neither logs nor source
def test_replaced_and_abandoned_shards_go_but_not_a_note_among_them(tmp_path):
    run = shutil.copytree(ROOT / "tests/samples/sharded_v2", tmp_path / "run")
    shards = last(run).parent / checkpoint_of(run)["orthores"]["shards"]["folder"]
    abandoned = shutil.copytree(shards, shards.with_name("shards-0123456789ab"))
    (shards / "note.txt").write_text("mine")
    (run / "checkpoints/best.ckpt").unlink()
    longer = ["--trainer.max_steps=3", "--trainer.devices=1", "--extend=true"]
    fit(run, f"--config={run}/config.yaml", *longer, "--new_if_edited=false")
    assert not abandoned.exists()
    assert [path.name for path in shards.iterdir()] == ["note.txt"]
