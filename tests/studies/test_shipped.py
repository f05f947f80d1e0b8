import re
import shlex
from pathlib import Path

import pytest
import torch
import yaml

import orthores
from orthores.cli import estimate, main
from orthores.config.reading import shipped_configs
from orthores.reports.paper.published import _rows, published_score
from orthores.studies.study import read_study
from tests.commands import ROOT

# Runs, and the rows of published.csv that the study's arms must be recognised as.
STUDIES = {
    "cifar10_cpu": (12, None),  # its first tuning runs
    "curves": (10, "main"),
    "dynamics": (10, "main"),
    "epsilon": (30, "main"),
    "final_norm": (30, "final_norm"),
    "initialisation": (30, "initialisation"),
    "layers": (24, "layers"),
    "learned": (15, "main"),
    "learning_rate": (60, "learning_rate"),
    "main": (260, "main"),
    "probability": (33, None),
    "quickstart": (4, None),
    "representation": (6, "main"),
    "switch_continuous": (36, "switch_continuous"),
    "switch_reset": (36, "switch_reset"),
}


def test_every_other_study_file_can_be_read():
    paths = sorted((shipped_configs() / "studies").glob("*.yaml"))
    assert set(STUDIES) <= {path.stem for path in paths}
    assert all(read_study(path).cells for path in paths if path.stem not in STUDIES)


@pytest.mark.parametrize("name", STUDIES)
def test_dry_run_and_published_values(name, tmp_path, capsys, monkeypatch):
    plans = []
    show = estimate.print_commands
    monkeypatch.setattr(estimate, "print_commands", lambda plan: [plans.append(plan), show(plan)])
    monkeypatch.chdir(tmp_path)
    # For a cluster, whose data need not be here.
    assert main(["sweep", f"configs/studies/{name}.yaml", "--dry_run", "--slurm"]) == 0
    lines = capsys.readouterr().out.splitlines()
    commands = [shlex.split(line) for line in lines if line.startswith("orthores fit")]
    count, source = STUDIES[name]
    assert len({command[-1] for command in commands}) == count
    assert not list(tmp_path.iterdir()) and not plans[0].warnings

    sizes = {"tiny_imagenet": 64, "imagenet": 224}
    found = []
    for run in (run for run in plans[0].runs if run.seed == 0):
        size = sizes.get(run.settings["data.name"], 32)
        settings = run.settings.updated({"data.image_size": size})
        settings["plan.device_batch"] = settings["data.batch_size"]  # as on one device
        if value := published_score(settings, rate_varies=name == "learning_rate"):
            found.append((settings["model.arch"], settings["data.name"], value.table, value.mean))
    rows = [
        (row["model"], row["dataset"], int(row["table"]), float(row["top1_mean"]))
        for row in _rows()
        if row["study"] == source
    ]
    if source == name:
        assert sorted(row for row in found if row[2] == rows[0][2]) == sorted(rows)
    else:
        assert set(found) <= set(rows) and bool(found) == bool(rows)


def test_the_manuals_study_and_commands_dry_run(tmp_path, capsys, monkeypatch):
    pages = "studies.md", "reproduce.md", "clusters.md"
    manual = "".join((ROOT / "docs" / page).read_text(encoding="utf-8") for page in pages)
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    commands = re.findall(r"^python train.py (sweep .*)", manual.replace("\\\n", ""), re.MULTILINE)
    counts = []
    for command in "sweep mine.yaml", *commands:
        assert main([*shlex.split(command), "--dry_run"]) == 0
        counts.append(capsys.readouterr().out.count("\northores fit "))
    assert counts == [18, 4, 10, 10, 8, 10]


def test_the_shapes_of_the_gamma_study_are_as_named_and_of_equal_size():
    counts = []
    for label, options in shapes_of("gamma").items():
        with torch.device("meta"):
            net = orthores.create_model(options.pop("arch", "vit_s"), num_classes=100, **options)
        assert label == f"gamma_{round(net.head.in_features / len(net.blocks))}"
        counts.append(sum(parameter.numel() for parameter in net.parameters()))
    assert max(counts) < 1.025 * min(counts)


@pytest.mark.parametrize("name", ["depth_cpu", "depth_400m"])
def test_the_shapes_of_a_depth_study_are_as_named_and_of_equal_size(name):
    counts = []
    for label, options in shapes_of(name).items():
        with torch.device("meta"):
            net = orthores.create_model("gpt_nano", vocab_size=2, context=2, heads=1, **options)
        assert label == f"depth={len(net.blocks)}"
        counts.append(sum(parameter.numel() for parameter in net.blocks.parameters()))
    assert max(counts) < 1.005 * min(counts)


def shapes_of(name):
    study = yaml.safe_load((shipped_configs() / "studies" / f"{name}.yaml").read_text())
    return {
        label: {key.removeprefix("model."): value for key, value in settings.items()}
        for label, settings in study["grid"]["shape"].items()
    }
