"""Damage to any stored file is refused by name, repaired or harmless, and never silent."""

import csv
import errno
import io
import json
import os
import random
import shutil
import threading
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import orthores
from orthores import InputError, load_runs
from orthores.cli import main
from orthores.config.reading import read_yaml
from orthores.reports.discovery import read_comparison
from orthores.reports.representation import representation_table
from orthores.reports.score_tables import score_table
from orthores.storage.checkpoint import read_checkpoint
from orthores.storage.files import with_checksum
from orthores.storage.run_folder import RunFolder
from orthores.storage.sweep_file import write_sweep
from orthores.storage.tables import append_rows, read_table, record_of
from tests.commands import (
    ROOT,
    VIT,
    assert_same_run,
    board_of,
    fit,
    refusal,
    result_of,
    start,
    status_of,
    tables_of,
)
from tests.reports.synthetic import amend, vit_sites, write_run
from tests.runs.mishaps import FLAG

SAMPLES = ROOT / "tests/samples"
TABLES = ["metrics.csv", "stream.csv"]
EVENTS = "events.out.tfevents.*"


def damages(content, count, seed=0):
    """A flipped bit, a zeroed page and a cut end, each at `count` random places."""
    draw = random.Random(seed)
    for _ in range(count):
        flipped = bytearray(content)
        flipped[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
        yield bytes(flipped)
        at = draw.randrange(len(content))
        yield (content[:at] + bytes(4096) + content[at + 4096 :])[: len(content)]
        yield content[: draw.randrange(len(content))]


def saved_by_a_spreadsheet(table, *, delimiter=",", digits=None, encoding="utf-8", end="\r\n"):
    header, *rows = csv.reader(table.read_text().splitlines())
    for row in rows:
        row[-1] = f"{float(row[-1]):.{digits}G}" if digits else row[-1]
        row[-1] = row[-1].replace(".", ",") if delimiter == ";" else row[-1]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end).writerows([header, *rows])
    table.write_bytes(text.getvalue().encode(encoding))


LAYOUTS = {
    "crlf": {},
    "cr": {"end": "\r"},
    "bom": {"encoding": "utf-8-sig"},
    "semicolons": {"delimiter": ";"},
    "unicode text": {"delimiter": "\t", "encoding": "utf-16"},
}
ROUNDED = {"delimiter": ";", "digits": 9, "encoding": "utf-8-sig"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A sweep of one finished run, its export, and the same run stopped at step 6 of 8."""
    root = tmp_path_factory.mktemp("originals")
    result = fit(root / "sweep/run", *VIT, FLAG)
    entry = {"folder": "run", "group": "", "arm": "a", "seed": 0, "overrides": []}
    entry |= {"settings": result["settings"], "defaults": result["defaults"]}
    described = {"title": "t", "baseline": "a", "varies": [], "warnings": [], "tuning": []}
    write_sweep(root / "sweep", described | {"seeds": [0], "runs": [entry]})
    orthores.save(orthores.load(root / "sweep/run/checkpoints/last.ckpt"), root / "export")
    command = ["fit", *VIT, FLAG, "--run_dir", root / "stopped"]
    assert status_of(start(*command, MISHAP="step 6 SIGTERM")) == 143
    return root


@pytest.fixture
def root(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "copy")


def resume(root):
    """Returns the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(root / "stopped", *VIT, FLAG)
    return " ".join(str(warning.message) for warning in caught)


def same(one, other):
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    if isinstance(one, dict):
        return list(one) == list(other) and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    return one == other


def checkpointed(path):
    return read_checkpoint(path).content


def reported(sweep):
    """All that a report is made of."""
    comparison = read_comparison(sweep)
    (run,) = comparison.groups[0].arms[0].runs
    tables = score_table(comparison), representation_table(comparison)
    content = [comparison.title, run.result, run.metrics().to_csv(), run.stream().to_csv(), tables]
    for warning in comparison.all_warnings():
        warnings.warn(warning, stacklevel=1)
    return content


def exported(folder):
    net = orthores.load(folder)
    site = orthores.find_sites(net)[0]
    return [net.state_dict(), site.policy, site.progress, net.class_names, net.preprocessing]


@pytest.mark.parametrize(
    ("pattern", "read", "argument"),
    [
        ("stopped/checkpoints/last.ckpt", checkpointed, "stopped/checkpoints/last.ckpt"),
        ("export/model.safetensors", exported, "export"),
        ("export/orthores.json", exported, "export"),
        ("sweep/run/config.yaml", read_yaml, "sweep/run/config.yaml"),
        ("stopped/launches.json", lambda run: RunFolder(run).read_launches(), "stopped"),
        ("sweep/sweep.json", reported, "sweep"),
        ("sweep/run/result.json", reported, "sweep"),
        ("sweep/run/features.npy", reported, "sweep"),
    ],
)
def test_no_damage_gives_another_result_in_silence(root, pattern, read, argument):
    path, named = root / pattern, 0
    expected = read(root / argument)
    for damaged in damages(path.read_bytes(), 25):
        path.write_bytes(damaged)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            try:
                found = read(root / argument)
            except (InputError, UserWarning) as error:
                assert path.name in str(error)
                named += 1
                continue
        if path.name == "launches.json":  # a checksum under a damaged name is one more key
            found = [{key: one[key] for key in expected[0]} for one in found]
        assert same(found, expected)
    assert named > 50


@pytest.mark.parametrize("pattern", [*TABLES, ".metrics.csv.gz", EVENTS])
def test_a_report_on_damaged_logs_has_the_true_curves_and_names_the_file(root, pattern):
    expected, paths = reported(root / "sweep"), list((root / "sweep/run").glob(pattern))
    assert paths
    for path, whole in ((path, path.read_bytes()) for path in paths):
        for damaged in damages(whole, 8):
            path.write_bytes(damaged)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                assert reported(root / "sweep") == expected
            named = [path.name in str(warning.message) for warning in caught]
            assert named == ([] if ".gz" in pattern else [True])
        path.write_bytes(whole)


@pytest.mark.parametrize(
    "pattern", [*TABLES, ".stream.csv.gz", EVENTS, "result.json", "launches.json", "config.yaml"]
)
def test_damaged_bookkeeping_never_costs_a_run(originals, root, pattern):
    folder = root / "stopped"
    (path,) = folder.glob(pattern)
    for damaged in damages(path.read_bytes(), 1, seed=pattern):
        shutil.rmtree(folder)
        shutil.copytree(originals / "stopped", folder)
        path.write_bytes(damaged)
        resume(root)
        assert_same_run(folder, root / "sweep/run")
        assert read_yaml(folder / "config.yaml")["optimizer"]["init_args"]["lr"] == 1e-3
        assert RunFolder(folder).read_launches()[-1]["from_step"] == 6


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), ROUNDED], ids=[*LAYOUTS, "rounded"])
def test_a_table_that_a_spreadsheet_saved_is_kept_and_the_record_is_used(root, layout):
    expected, saved = reported(root / "sweep"), {}
    for name in TABLES:
        saved_by_a_spreadsheet(root / "stopped" / name, **layout)
        saved[f"{name}.damaged"] = (root / "stopped" / name).read_bytes()
    assert "the changed file is now metrics.csv.damaged" in resume(root)
    assert_same_run(root / "stopped", root / "sweep/run")
    assert {name: (root / "stopped" / name).read_bytes() for name in saved} == saved
    for name in TABLES:
        saved_by_a_spreadsheet(root / "sweep/run" / name, **layout)
    with pytest.warns(UserWarning, match="so the run's own record of it is used"):
        assert reported(root / "sweep") == expected


@pytest.mark.parametrize("layout", [{}, {"digits": 9}], ids=["exact", "rounded"])
def test_saved_tables_without_their_records_are_cut_at_the_right_step(root, layout):
    for table in (root / "stopped" / name for name in TABLES):
        record_of(table).unlink()
        last = table.read_text().splitlines()[-1].partition(",")[2]
        table.write_text(f"{table.read_text()}7,{last}\n")  # as a kill after the checkpoint leaves
        saved_by_a_spreadsheet(table, **layout)
    assert ("lost rows or digits" in resume(root)) == ("digits" in layout)
    found, expected = tables_of(root / "stopped"), tables_of(root / "sweep/run")
    assert found.keys() == expected.keys()
    for tag in (tag for tag in expected if "second" not in tag):
        assert [step for step, _ in found[tag]] == [step for step, _ in expected[tag]]
        assert dict(found[tag]) == pytest.approx(dict(expected[tag]), rel=1e-8)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("My run\nstep,tag,value\n1,a,1.5\n", 1),
        ("step;tag;value\n1;a;1,5\n", 1),
        ("value,tag,step\n1,a,2\n", 1),
        ('step,tag,value\n1,a,"1,234"\n', 2),
        ("step,tag,value\n1,a,1.5\n2,a,1,5\n", 3),
    ],
)
def test_a_table_without_a_record_is_never_read_in_another_format(tmp_path, text, line):
    (tmp_path / "metrics.csv").write_text(text)
    found = read_table(tmp_path / "metrics.csv")
    assert not found.is_usable and f"metrics.csv cannot be read (line {line} is" in found.problem


def test_a_table_may_hold_any_names_and_added_rows_are_noticed(tmp_path):
    table, rows = tmp_path / "metrics.csv", [["1", 'a\n"b",\t', "1.5e-05"], ["2", "c", "nan"]]
    append_rows(table, rows)
    table.write_text(f"{table.read_text()}3,c,1.0\n")
    assert "has rows that the run's own record lacks" in read_table(table).problem
    record_of(table).unlink()
    assert list(read_table(table).rows()) == [*rows, ["3", "c", "1.0"]]


class SavesTheTable(Callback):
    def on_train_epoch_start(self, trainer, task):
        if trainer.current_epoch == 1:
            saved_by_a_spreadsheet(Path(trainer.default_root_dir, "metrics.csv"), **ROUNDED)


def test_a_table_saved_while_the_run_goes_on_is_put_back(originals, tmp_path):
    with pytest.warns(UserWarning, match="now metrics.csv.damaged"):
        fit(tmp_path, *VIT, "--trainer.callbacks=tests.storage.test_damage.SavesTheTable")
    assert tables_of(tmp_path)["train/loss"] == tables_of(originals / "sweep/run")["train/loss"]


class DeletesTheRecord(Callback):
    def on_train_epoch_start(self, trainer, task):
        if trainer.current_epoch == 1:
            record_of(Path(trainer.default_root_dir, "metrics.csv")).unlink()


def test_a_record_deleted_while_the_run_goes_on_is_made_again(originals, tmp_path):
    fit(tmp_path, *VIT, "--trainer.callbacks=tests.storage.test_damage.DeletesTheRecord")
    (tmp_path / "metrics.csv").unlink()
    losses = [row for row in read_table(tmp_path / "metrics.csv").rows() if row[1] == "train/loss"]
    expected = tables_of(originals / "sweep/run")["train/loss"]
    assert [(int(step), float(loss)) for step, _, loss in losses] == expected


def test_one_changed_digit_is_noticed(root):
    run = root / "sweep/run"
    true = load_runs(run).metrics
    text = (run / "metrics.csv").read_text()
    (run / "metrics.csv").write_text(text.replace("train/loss,2.", "train/loss,3.", 1))
    with pytest.warns(UserWarning, match="metrics.csv has been edited, rounded or damaged"):
        assert load_runs(run).metrics.equals(true)
    record_of(run / "metrics.csv").unlink()
    with pytest.warns(UserWarning, match="own record is lost"):
        assert len(load_runs(run).metrics) == len(true)

    true = result_of(run)["val_acc1_best5"]
    amend(run, val_acc1_best5=true + 10)
    with pytest.warns(UserWarning, match="result.json: is damaged or was edited"):
        assert list(load_runs(root / "sweep").results["status"]) == ["unreadable"]
    with pytest.warns(UserWarning, match="written again from last.ckpt"):
        assert fit(run, *VIT, FLAG)["val_acc1_best5"] == true


def test_a_result_that_lacks_a_key_is_not_trusted(root, capsys):
    run = root / "sweep/run"
    whole = {key: value for key, value in result_of(run).items() if key != "checksum"}
    refused = set()
    for key in whole:
        lacking = with_checksum({k: whole[k] for k in whole if k != key})
        (run / "result.json").write_text(json.dumps(lacking))
        assert read_comparison(root / "sweep").groups
        with warnings.catch_warnings(record=True):
            if RunFolder(run).trusted_result() is None:
                refused.add(key)
    assert {"status", "steps", "label", "settings", "error", "val_acc1", "init_from"} <= refused


def test_zeros_in_a_tensor_are_refused_by_every_command(root, capsys):
    last = root / "stopped/checkpoints/last.ckpt"
    with zipfile.ZipFile(last) as archive:
        tensors = [record for record in archive.infolist() if "/data/" in record.filename]
    at = max(tensors, key=lambda record: record.file_size).header_offset + 512
    content = last.read_bytes()
    last.write_bytes(content[:at] + bytes(1024) + content[at + 1024 :])
    assert torch.load(last, weights_only=True)["global_step"] == 6  # torch does not notice
    for command in ["validate"], ["export", "--out", root / "new"]:
        assert f"{last}: is truncated, damaged" in refusal(capsys, *command, "--ckpt_path", last)
    assert "copy best.ckpt" in refusal(capsys, "fit", *VIT, FLAG, "--run_dir", root / "stopped")
    shutil.copy(last.with_name("best.ckpt"), last)
    resume(root)
    assert_same_run(root / "stopped", root / "sweep/run")


def test_a_record_marked_as_a_folder_is_refused(root):
    last = root / "stopped/checkpoints/last.ckpt"
    content = bytearray(last.read_bytes())
    name = content.rindex(b"archive/data/0")
    content[name - 8] |= 0x10  # the attributes in the zip's index, which no CRC covers
    last.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        read_checkpoint(last)


def test_features_come_from_the_saved_average_after_a_late_kill(tmp_path):
    options = [*VIT, FLAG, "--trainer.callbacks+=EMAWeightAveraging"]
    fit(tmp_path / "unbroken", *options)
    command = ["fit", *options, f"--run_dir={tmp_path / 'killed'}"]
    assert status_of(start(*command, MISHAP="end 8 SIGKILL")) == -9
    assert main(command) == 0
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")


@pytest.mark.parametrize("name", ["metrics.csv", "events.out"])
def test_a_full_disk_names_the_file(root, name, monkeypatch, capsys):
    class Full(io.BytesIO):
        def write(self, content):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open_file(path, mode="r", *args, **kwargs):
        full = path.name.startswith(name) and mode == "ab" and path.exists()
        return Full() if full else path_open(path, mode, *args, **kwargs)

    path_open, tracebacks = Path.open, []
    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_file)
        patch.setattr(threading, "excepthook", tracebacks.append)
        assert main(["fit", *VIT, FLAG, f"--run_dir={root / 'stopped'}"]) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert error.startswith(f"error: {root / 'stopped' / name}") and "No space left" in error
    assert not tracebacks
    resume(root)
    assert board_of(root / "stopped")["train/loss"] == board_of(root / "sweep/run")["train/loss"]


@pytest.mark.parametrize("name", TABLES)
def test_released_tables_open_and_a_lost_end_is_named(tmp_path, name):
    run = shutil.copytree(SAMPLES / "sweep_v1/linear/seed_0", tmp_path / "run")
    whole, expected = (run / name).read_bytes(), reported(run)
    for layout in LAYOUTS.values():
        saved_by_a_spreadsheet(run / name, **layout)
        if "delimiter" in layout:
            with pytest.warns(UserWarning, match=f"{name} cannot be read .* curves are left out"):
                reported(run)
        else:
            with warnings.catch_warnings(action="error", category=UserWarning):
                assert reported(run) == expected
        (run / name).write_bytes(whole)
    for kept in whole[: len(whole) // 3], whole[: whole.index(b"\n", len(whole) // 3) + 1], b"":
        (run / name).write_bytes(kept)
        with pytest.warns(UserWarning, match=f"{name} (is cut short|cannot be read)"):
            reported(run)


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch):
    def scandir(path):  # root would ignore real permissions
        if Path(path).name == "closed":
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path)

    write_run(tmp_path / "open", sites=vit_sites(1))
    write_run(tmp_path / "closed/run", seed=1)
    real = os.scandir
    monkeypatch.setattr(os, "scandir", scandir)
    (warning,) = read_comparison(tmp_path).warnings
    assert f"{tmp_path / 'closed'} cannot be listed (Permission denied)" in warning


def test_a_run_that_changed_on_the_way_is_never_averaged_in_silence(tmp_path):
    change = "At step 500 the run went from 1 rank to 2."
    amend(write_run(tmp_path / "0"), changes=[change])
    other = write_run(tmp_path / "1", seed=1)
    comparison = read_comparison(tmp_path)
    assert f"Linear, seed 0: {change}" in score_table(comparison).caption
    (warning,) = comparison.warnings
    assert "seed 0, is averaged or compared with runs that did not change" in warning
    amend(other, changes=[change])
    comparison = read_comparison(tmp_path)
    assert len(comparison.notes()) == 2 and not comparison.warnings


def test_a_checksum_outlives_an_editors_layout():
    sealed = with_checksum({"b": 0.1, "a": {1: "é"}})
    assert with_checksum(json.loads(json.dumps(sealed, indent=8, sort_keys=True))) == json.loads(
        json.dumps(sealed)
    )


@pytest.mark.parametrize(
    "text",
    [
        "optimizer:\n\xa0\xa0lr: 0.1",
        "optimizer:\n  lr:\xa00.1",
        "seed_everything: 1\noptimizer.lr:\xa00.1",
        "seed_everything: 1\nmodel.policy: Linear\xa0",
        "seed_everything: 1\ntrainer.max_steps: 50\u202f000",
        "seed_everything: 1\nmodel.width\u200b: 12",
    ],
)
def test_an_invisible_character_is_named_with_its_line(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=r"line 2 has an invisible .* space"):
        read_yaml(tmp_path / "a.yaml")


def test_a_no_break_space_may_stand_in_text(tmp_path):
    (tmp_path / "a.yaml").write_text("title: Table\xa02  #\xa0a\nb: '\xa0'", encoding="utf-8")
    assert read_yaml(tmp_path / "a.yaml") == {"title": "Table\xa02", "b": "\xa0"}
