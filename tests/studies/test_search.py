"""`auto` in `tune`, and `compare`, which is a front to it."""

import json
import math
import shlex
import subprocess
import sys

import pytest

from orthores.cli import main, sweep
from orthores.config.identity import Settings
from orthores.errors import InputError
from orthores.reports.discovery import read_comparison
from orthores.studies.plan import CheckedRun
from tests.commands import ROOT, assert_same_run, experiment_of, fit, output, refusal
from tests.reports.synthetic import amend, write_run
from tests.studies.test_tune import CODE, Bench, settings_in
from tests.studies.tiny import TINY, fit_in_this_process

RECIPE = {"optimizer.lr": 0.01, "policy_lr_scale": 1.0, "model.drop_path": 0.4}
# By width: the best rate, and the best factor on the rate of the rule's parameters.
PEAKS = {
    1: (0.0101, None),
    2: (0.041, 1 / 15),
    3: (10.0, None),
    4: (0.00125, None),
    5: (0.0138, None),
    6: (0.0072, None),
}


def check(_, args):
    settings = RECIPE | settings_in(args)
    if settings["model.drop_path"] >= 1:
        raise InputError("drop_path must be below 1")
    return CheckedRun(Settings(settings), has_rule_parameters=settings["model.width"] == 2)


def finish(run):
    settings = RECIPE | settings_in(run.args)
    rate, factor = PEAKS[settings["model.width"]]
    score = 80 - abs(math.log(settings["optimizer.lr"] / rate)) + settings["model.drop_path"]
    score -= abs(math.log(settings["policy_lr_scale"] / (factor or 1)))
    diverges = settings["model.width"] == 4 and settings["optimizer.lr"] > 0.002
    write_run(run.folder, "Linear", run.seed, score, status="diverged" if diverges else "done")
    amend(run.folder, settings=settings, own_code=CODE)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path)
    bench.finish = finish
    monkeypatch.setattr(sweep.Checker, "check", check)
    monkeypatch.setattr(sweep, "run_locally", bench.launch)
    monkeypatch.setattr(sweep, "report_on", lambda folder: None)
    return bench


def searched(bench, widths, tune="optimizer.lr: auto", more=""):
    arms = ", ".join(f"w{width}: {{model.width: {width}}}" for width in widths)
    bench.study.write_text(f"tune: {{{tune}}}\narms: {{{arms}}}\n{more}")
    assert bench.sweep() == 0
    return read_comparison(bench.out)


def tried(arm):
    return [tuple(trial.values.values()) for trial in arm.trials]


def test_it_goes_outward_until_the_best_lies_between_two_worse(bench):
    comparison = searched(bench, [1, 2, 4])
    centred, learned, diverging = comparison.groups[0].arms
    assert tried(centred) == [(0.01,), (0.005,), (0.02,), (0.0141,)]
    assert tried(learned) == [
        *((rate, 1) for rate in (0.01, 0.005, 0.02, 0.04, 0.08, 0.0566)),
        *((0.04, factor) for factor in (1 / 4, 4, 1 / 16, 1 / 64, 1 / 8)),
    ]
    assert learned.tuned == {"optimizer.lr": 0.04, "policy_lr_scale": 1 / 16}
    assert diverging.tuned == {"optimizer.lr": 0.00125}
    assert len(bench.rounds[0]) == 9 and not comparison.all_warnings()
    assert bench.sweep() == 0 and not bench.rounds


def test_it_finds_a_best_that_lies_between_two_of_its_steps(bench):
    above, below = searched(bench, [5, 6], more="tune_trials: 3").groups[0].arms
    assert (above.tuned, below.tuned) == ({"optimizer.lr": 0.0141}, {"optimizer.lr": 0.00707})
    assert bench.rounds[-1] == ["w5/lr=0.0141/seed_0", "w6/lr=0.00707/seed_0"]


def test_it_stops_at_its_limit_and_goes_on_when_that_is_raised(bench):
    comparison = searched(bench, [1, 3], more="tune_trials: 4")
    assert len(comparison.groups[0].arms[1].trials) == 4
    assert "raise tune_trials" in comparison.all_warnings()[0]
    searched(bench, [1, 3], more="tune_trials: 5")
    assert bench.rounds == [["w3/tuning/lr=0.08/seed_1000"], ["w3/lr=0.08/seed_0"]]


def test_it_starts_from_the_best_listed_value_and_stays_within_an_options_range(bench):
    tune = "optimizer.lr: [0.001, 0.01], model.drop_path: auto"
    (arm,) = searched(bench, [1], tune).groups[0].arms
    assert tried(arm) == [(0.001, 0.4), (0.01, 0.4), (0.01, 0.2), (0.01, 0.8)]


def test_an_arm_may_say_where_its_own_search_starts(bench, capsys):
    arm = "model.width: 1, optimizer.lr: 0.02"
    bench.study.write_text(f"arms: {{a: {{{arm}, tune: {{optimizer.lr: auto}}}}}}")
    assert bench.sweep() == 0
    (searching,) = read_comparison(bench.out).groups[0].arms
    assert tried(searching) == [(0.02,), (0.01,), (0.04,), (0.005,), (0.0141,)]
    bench.study.write_text(f"tune: {{optimizer.lr: auto}}\narms: {{a: {{{arm}}}}}")
    assert "would overrule" in refusal(capsys, "sweep", bench.study, "--out", bench.out)


def test_an_option_without_a_positive_value_is_refused(bench, capsys):
    bench.study.write_text("tune: {layer_decay: auto}\narms: {a: {model.width: 1}}")
    assert "the option is not set" in refusal(capsys, "sweep", bench.study, "--out", bench.out)


RULE = """
from dataclasses import dataclass
from torch import nn
from orthores.policies import Policy

class Scaled(nn.Module):
    def forward(self, x, f):
        return x + 0.5 * f

@dataclass(frozen=True)
class Halved(Policy):
    def build(self, site):
        return Scaled()
"""
SMALL = ["--config", "configs/quickstart.yaml", *TINY, "--model.depth", "1", "--seeds", "0", "1"]


def test_compare_trains_only_the_rule_that_is_new_or_edited(tmp_path, monkeypatch, capsys):
    arms = []

    def launch(runs, **_):
        arms.extend(run.cell.name for run in runs)
        return fit_in_this_process(runs)

    def compare(*rules):
        arms.clear()
        sys.modules.pop("halved_rule", None)
        assert main(["compare", *rules, *SMALL, "--out", str(tmp_path / "out")]) == 0
        return set(arms)

    monkeypatch.setattr(sweep, "run_locally", launch)
    monkeypatch.setattr("orthores.studies.study._TUNE_TRIALS", 3)
    monkeypatch.syspath_prepend(tmp_path)
    with monkeypatch.context() as without_report:
        without_report.setattr(sweep, "report_on", lambda folder: None)
        (tmp_path / "halved_rule.py").write_text(RULE)
        assert compare("halved_rule.Halved") == {"Linear", "Halved"}
        (tmp_path / "halved_rule.py").write_text(RULE.replace("0.5", "0.25"))
        assert compare("halved_rule.Halved") == {"Halved"}
    assert compare("halved_rule.Halved", "configs/policies/orthogonal.yaml") == {"Orthogonal"}
    verdicts = json.loads((tmp_path / "out/report/verdict.json").read_text())
    assert [(one["arm"], one["low"] is None) for one in verdicts] == [
        ("Halved", False),
        ("Orthogonal", False),
    ]
    assert verdicts[-1]["reason"] in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["Linear"], "name a rule"),
        (["Orthogonl"], "Orthogonal"),
        (["configs/quickstart.yaml"], "give it as --config"),
        (["Orthogonal", "--out", "configs"], "compare did not make"),
    ],
)
def test_compare_names_what_is_wrong(words, cause, capsys):
    assert cause in refusal(capsys, "compare", *words)


NOTES_ITS_PROCESS = """
import os, pathlib
from lightning.pytorch import Callback

RUNS = []
NEVER_CLOSED = open("notes.txt", "a")

class Notes(Callback):
    def on_train_start(self, trainer, task):
        RUNS.append(os.getppid())
        NEVER_CLOSED.write(str(task.seed))
        pathlib.Path(trainer.default_root_dir, "parents").write_text(str(RUNS))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="runs are forked on Linux only")
def test_runs_fork_from_one_worker_and_give_the_numbers_of_a_lone_fit(tmp_path, monkeypatch):
    (tmp_path / "notes.py").write_text(NOTES_ITS_PROCESS)
    (tmp_path / "study.yaml").write_text("arms: {a: {model.drop_path: 0.1}}\nseeds: [0, 1]")
    options = [*TINY, "--model.depth", "1", "--trainer.callbacks", "notes.Notes"]
    command = [sys.executable, ROOT / "train.py", "sweep", "study.yaml", "--out", "out", *options]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    first, second = (tmp_path / f"out/a/seed_{seed}" for seed in (0, 1))
    assert (first / "parents").read_text() == (second / "parents").read_text()
    assert "seed 1" in second.with_suffix(".log").read_text()
    assert (tmp_path / "notes.txt").read_text() == "01"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    fit(tmp_path / "lone", *options, "--model.drop_path=0.1", "--seed_everything=1")
    assert_same_run(second, tmp_path / "lone")


@pytest.mark.parametrize("mlp", ["relu2", "swiglu"])
def test_the_depths_have_blocks_of_equal_size(mlp, tmp_path, capsys):
    words = ["Orthogonal", "--depths", "2", "12", "--model.width", "48", "--model.mlp", mlp]
    words += ["--data.name", "python_docs", "--seeds", "0", "--dry_run", "--out", tmp_path]
    commands = [shlex.split(line) for line in output(capsys, "compare", *words).splitlines()]
    firsts = [c[2:] for c in commands if c[0] == "orthores" and "Linear/tuning/lr=0.02" in c[-3]]
    nets = [experiment_of(*flags).task.net for flags in firsts]
    nets.append(experiment_of("--config=configs/compare.yaml", *words[4:10]).task.net)
    assert [len(net.blocks) for net in nets] == [2, 12, 4]
    sizes = [sum(parameter.numel() for parameter in net.blocks.parameters()) for net in nets]
    assert sizes == pytest.approx([sizes[-1]] * 3, rel=0.005)
