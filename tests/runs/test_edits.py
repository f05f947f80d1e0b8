"""No command gives a result that other code or other inputs made.

Each command is a process of its own, since a process keeps the modules that it has imported.
"""

import json
import os
import shutil
import sys
from unittest import mock
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest

import orthores
from orthores.cli import main, sweep
from orthores.studies import slurm
from tests.commands import LOOPBACK, VIT, forked, result_of, status_of
from tests.studies.tiny import fit_in_this_process

RULE = """
from dataclasses import dataclass
from torch import nn
from orthores.policies import Policy

class Scaled(nn.Module):
    def forward(self, x, f):
        return x + 1.0 * f

@dataclass(frozen=True)
class Mine(Policy):
    def build(self, site):
        return Scaled()
"""
EDITED = RULE.replace("1.0 * f", "-50.0 * f")
FIT = ["fit", *VIT, "--model.policy=mine.Mine"]
STOP = "--trainer.max_time=00:00:00:00"
STUDY = "arms: {linear: {model.policy: Linear}, mine: {model.policy: mine.Mine}}"
SWEEP = ["sweep", "study.yaml", "--out=out", *VIT]


def _in_folder(folder, function, args):
    os.chdir(folder)
    os.environ.update(LOOPBACK)
    sys.dont_write_bytecode = True  # an edit may keep a file's size and second
    sys.stdout = sys.stderr = (folder / "log").open("w", buffering=1)
    sys.exit(function(args))


def _main_with_quick_sweeps(args):
    with mock.patch.object(sweep, "run_locally", fit_in_this_process):
        return main(args)


class Project:
    """A researcher's working folder."""

    def __init__(self, folder):
        self.folder = folder
        self.write("mine.py", RULE)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def run(self, *args, status=0, function=_main_with_quick_sweeps):
        found = status_of(forked(_in_folder, self.folder, function, list(args)))
        said = (self.folder / "log").read_text()
        assert found == status, said
        return said

    def fit(self, *args):
        """The folder of the run."""
        return self.folder / self.run(*args).rpartition("Run folder:")[2].split()[0]

    def loss(self, *args):
        return result_of(self.fit(*args))["val_loss"]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run of each version of the rule, in the folders `old` and `new`."""
    project = Project(tmp_path_factory.mktemp("trained"))
    for name, text in ("old", RULE), ("new", EDITED):
        project.write("mine.py", text)
        project.fit(*FIT, f"--run_dir={name}")
    return project.folder


@pytest.fixture(scope="module")
def losses(trained):
    old, new = (result_of(trained / name)["val_loss"] for name in ("old", "new"))
    assert old != pytest.approx(new, abs=1e-3)
    return {"old": old, "new": new}


def stored_files(run):
    with ZipFile(run / f"source/{result_of(run)['sources'][-1]}.zip") as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


# Training.


def test_an_edit_trains_a_new_version_and_undoing_it_leads_back(project, losses):
    first = project.fit(*FIT)
    project.write("mine.py", EDITED)
    second = project.fit(*FIT)
    assert second.name.startswith(f"{first.name}-code-")
    assert [result_of(run)["val_loss"] for run in (first, second)] == [losses["old"], losses["new"]]
    for text, folder in (f"# A remark\n{RULE}", first), (EDITED, second):
        project.write("mine.py", text)
        said = project.run(*FIT)
        assert "already ended" in said and f"{folder.name}\n" in said


def test_a_named_folder_is_refused_after_an_edit_and_stays_as_it_was(project, trained):
    run = shutil.copytree(trained / "old", project.folder / "run")
    before = result_of(run)
    project.write("mine.py", EDITED)
    said = project.run(*FIT, "--run_dir=run", status=2)
    assert "change to mine.py" in said and "edited true" in said and "edited false" in said
    assert result_of(run) == before

    project.run(*FIT, "--run_dir=run", "--new_if_edited=false")
    assert result_of(run)["val_loss"] == before["val_loss"]
    assert "declared to be the same after a change to mine.py" in result_of(run)["changes"][0]
    assert "already ended" in project.run(*FIT, "--run_dir=run")


def test_a_stopped_run_goes_on_under_another_rule_only_if_the_user_says_so(project, losses):
    stopped = project.fit(*FIT, STOP)
    project.write("mine.py", EDITED)
    assert "change to mine.py" in project.run(*FIT, status=2)
    assert result_of(stopped)["steps"] == 1

    mixed = shutil.copytree(stopped, project.folder / "mixed")
    assert project.loss(*FIT, "--new_if_edited=true") == losses["new"]
    project.fit(*FIT, "--run_dir=mixed", "--new_if_edited=false")
    assert result_of(mixed)["changes"] == ["At step 1, the run went on after a change to mine.py."]
    assert len(result_of(mixed)["sources"]) == 2 and stored_files(mixed)["mine.py"] == EDITED

    project.write("mine.py", RULE)
    assert project.fit(*FIT) == stopped and result_of(stopped)["val_loss"] == losses["old"]


def test_a_run_stores_and_depends_on_only_what_it_imported(project):
    late = "        from parts import late\n        return x + late.GAIN * f"
    project.write("mine.py", RULE.replace("        return x + 1.0 * f", late))
    project.write("parts/late.py", "from constants import GAIN")
    project.write("constants.py", "GAIN = 1.0")
    project.write("keys.py", 'KEY = "made-up"')
    project.write("plot.py", "DPI = 100")
    first = project.fit(*FIT)
    stored = stored_files(first)
    own = {name for name in stored if not name.startswith("orthores/")}
    assert own == {"mine.py", "parts/late.py", "constants.py"}
    assert {"orthores/models/vit.py", "orthores/training/task.py"} <= stored.keys()
    assert not [name for name in stored if "gpt.py" in name or "/reports/" in name]

    project.write("plot.py", "DPI = 300")
    assert project.fit(*FIT) == first
    project.write("constants.py", "GAIN = 2.0")
    assert project.fit(*FIT) != first


def test_other_starting_weights_under_the_same_name_train_a_new_version(project, trained):
    command = ["fit", *VIT, "--init_from=start.ckpt"]
    found = []
    for name in "old", "new":
        shutil.copy(trained / name / "checkpoints/last.ckpt", project.folder / "start.ckpt")
        found.append(project.loss(*command))
    assert found[0] != found[1] == project.loss(*command, "--run_dir=fresh")


TABLE = """
import numpy, torch
from orthores.data import DataModule

class Table(DataModule):
    def dataset(self, split):
        rows = torch.from_numpy(numpy.load("train.npy" if split == "train" else "val.npy"))
        images = rows[:, 1:, None, None].float().expand(-1, -1, 8, 8)
        return torch.utils.data.TensorDataset(images, rows[:, 0].long())

    def facts(self):
        return {"num_classes": 2, "image_size": 8}
"""


def test_a_few_corrected_labels_train_a_new_version(project):
    project.write("own.py", TABLE)
    rows = np.random.default_rng(0).normal(size=(700, 4))
    rows[:, 0] = rows[:, 1] > 0
    wrong = rows[100:].copy()
    wrong[101:109, 0] = 1 - wrong[101:109, 0]
    np.save(project.folder / "train.npy", rows[:100])
    command = ["fit", *(flag for flag in VIT if "subset" not in flag), "--data.name=own.Table"]
    command += ["--data.batch_size=50", "--data.num_workers=0"]
    found = []
    for validation in wrong, rows[100:]:
        np.save(project.folder / "val.npy", validation)
        found.append(project.loss(*command))
    assert found[0] != found[1] == project.loss(*command, "--run_dir=fresh")


def _fit_edit_and_fit_again(args):
    assert main(args) == 0
    with open("mine.py", "w") as file:  # noqa: PTH123
        file.write(EDITED)
    return main(args)


def test_a_process_that_holds_an_older_module_refuses(project):
    said = project.run(*FIT, function=_fit_edit_and_fit_again, status=2)
    assert "mine.py has been edited since this process imported it" in said


def _fit_each_cell(cells):
    """As in a notebook, whose classes have no file."""
    sys.modules["__main__"] = module = type(sys)("__main__")
    options = dict(flag[2:].split("=") for flag in VIT)
    options = {
        key: value if value == "cpu" else json.loads(value) for key, value in options.items()
    }
    for cell in cells:
        exec(cell, vars(module))
        result = orthores.fit(options=options | {"model.policy": module.Mine()})
        print("scored", result.scores["loss"])


def test_a_class_that_a_notebook_defines_again_trains_a_new_version(project, losses):
    lines = project.run(RULE, EDITED, RULE, function=_fit_each_cell).splitlines()
    scored = [float(line.split()[1]) for line in lines if line.startswith("scored")]
    assert scored == [losses["old"], losses["new"], losses["old"]]
    assert len(list(project.folder.glob("runs/*"))) == 2


# Sweeps.


def test_an_edit_to_my_rule_retrains_my_arm_alone(project, losses):
    project.write("study.yaml", STUDY)
    project.run(*SWEEP)
    project.write("mine.py", EDITED)
    assert "mine/seed_0 began before a change to mine.py" in project.run(*SWEEP, status=2)

    project.run(*SWEEP, "--new_if_edited=true")
    arms = sorted(path.parts[-3] for path in project.folder.glob("out/*/*/result.json"))
    assert arms == ["linear", "mine", "mine"]
    (new,) = project.folder.glob("out/mine/seed_0-code-*/")
    assert result_of(new)["val_loss"] == losses["new"]
    counted = pd.read_csv(project.folder / "out/report/runs.csv")
    scores = [result_of(run)["val_acc1"] for run in (project.folder / "out/linear/seed_0", new)]
    assert list(counted["Score"]) == pytest.approx(scores)
    assert scores[1] != result_of(project.folder / "out/mine/seed_0")["val_acc1_best5"]


def _sweep_that_is_edited_before_its_runs_start(args):
    def after_an_edit(launch):
        def launching(*args, **options):
            with open("mine.py", "w") as file:  # noqa: PTH123
                file.write(EDITED)
            return launch(*args, **options)

        return launching

    create = slurm.create_executor
    with (
        mock.patch.object(sweep, "run_locally", after_an_edit(sweep.run_locally)),
        mock.patch.object(slurm, "run_on_cluster", after_an_edit(slurm.run_on_cluster)),
        mock.patch.object(slurm, "create_executor", lambda *args: create(*args, cluster="local")),
        mock.patch.object(sweep, "report_on"),
    ):
        return main(args)


@pytest.mark.parametrize("launch", ["--trainer.devices=2", "--slurm"])
def test_a_sweep_trains_with_the_code_that_it_began_with(project, losses, launch):
    project.write("study.yaml", "arms: {mine: {model.policy: mine.Mine}}")
    project.run(*SWEEP, launch, function=_sweep_that_is_edited_before_its_runs_start)
    run = project.folder / "out/mine/seed_0"
    assert (project.folder / "mine.py").read_text() == EDITED
    assert result_of(run)["val_loss"] == pytest.approx(losses["old"], abs=1e-4)
    assert stored_files(run)["mine.py"] == RULE


# Scoring.

CHECKPOINT = "--ckpt_path=run/checkpoints/best.ckpt"
USES = [["validate"], ["test"], ["inspect", "--out=inspected"], ["export", "--out=exported"]]


def _use_the_weights(uses):
    statuses = [main([*use, CHECKPOINT]) for use in uses]
    for stored in "run/checkpoints/best.ckpt", "export":
        try:
            orthores.load(stored)
            statuses.append(0)
        except orthores.InputError as error:
            print(f"error: {error}")
            statuses.append(2)
    (status,) = set(statuses)
    return status


def test_weights_are_used_only_by_code_that_computes_their_function(project):
    run = project.folder / "run"
    project.fit(*FIT, "--run_dir=run", "--data.holdout=0.1")
    project.run("export", CHECKPOINT, "--out=export")
    project.write("mine.py", RULE.replace("x + 1.0 * f", "(f + 2 * x) - x"))
    project.run(*USES, function=_use_the_weights)
    (score,) = run.glob("evaluations/*.json")
    stored = score.read_bytes()

    for folder in "inspected", "exported":
        shutil.rmtree(project.folder / folder)
    project.write("mine.py", RULE.replace("1.0 * f", "1.01 * f"))
    said = project.run(*USES, function=_use_the_weights, status=2)
    assert said.count("mine.py has been edited") == len(USES) + 2
    assert said.count(f"run/source/{result_of(run)['sources'][0]}.zip") == len(USES) + 1
    assert score.read_bytes() == stored and not (project.folder / "exported").exists()


def test_the_code_that_a_compiler_writes_is_no_edit(tmp_path):
    project = Project(tmp_path)
    command = [*FIT, "--model.depth=1", "--model.compile=true", "--run_dir=run"]
    assert ", compiled." in project.run(*command, STOP)
    assert "Continuing from step" in project.run(*command)
    packages = {name.partition(".")[0] for name in result_of(tmp_path / "run")["own_code"]}
    assert packages == {"mine", "orthores"}
