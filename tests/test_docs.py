"""The documentation's examples run, and its links lead somewhere."""

import re
import shlex
import sys

import pandas as pd
import pytest
from scipy import stats

from orthores.cli import main
from tests.commands import ROOT, VIT, result_of
from tests.studies.tiny import TINY, fit_in_this_process

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def commands(block):
    return [shlex.split(line)[2:] for line in block.replace("\\\n", "").splitlines()]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def test_the_readmes_rule(tmp_path, monkeypatch):
    monkeypatch.setattr("orthores.cli.sweep.run_locally", fit_in_this_process)
    monkeypatch.setattr("orthores.cli.sweep.report_on", lambda folder: None)
    monkeypatch.setattr("orthores.studies.study._TUNE_TRIALS", 3)
    (tmp_path / "half.py").write_text(blocks("../README.md", "python")[0])
    (command,) = commands(blocks("../README.md", "sh")[-1])
    shorter = ["--trainer.max_steps=2", "--model.depth=1", "--data.val_tokens=256"]
    assert main([*command, *shorter, "--seeds", "0"]) == 0
    (run,) = tmp_path.glob("runs/compare/Half/*/seed_0")
    assert set(result_of(run)["sites"].values()) == {"Half()"}


def test_the_readmes_map_of_the_source():
    names = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "README.md").read_text())
    missing = [name for name in names if not (ROOT / "src/orthores" / name).exists()]
    assert names and missing == ["src/orthores/"]


def test_a_rule_of_your_own(tmp_path, capsys):
    rule, load, _ = blocks("own_rule.md", "python")
    check, train, _ = map(commands, blocks("own_rule.md", "sh"))
    (tmp_path / "clipped.py").write_text(rule)
    assert [main(command) for command in train] == [0, 0]
    assert "under Clipped(budget=0.05), step 88" in capsys.readouterr().out
    exec(check[0][0], {})
    exec(load, {})


def test_a_model_and_a_loss_of_your_own(tmp_path, capsys):
    model, loss, *_ = blocks("extending.md", "python")
    (tmp_path / "my_model.py").write_text(model)
    (tmp_path / "my_loss.py").write_text(loss)
    (describe, with_model), (with_loss,), _ = map(commands, blocks("extending.md", "sh"))
    assert main(describe) == 0 and "blocks.3.mlp" in capsys.readouterr().out
    assert main([*with_model, "--trainer.max_epochs=2", "--run_dir=model"]) == 0
    assert result_of(tmp_path / "model")["val_acc1"] > 25
    assert main([*with_loss, *VIT, "--run_dir=loss"]) == 0
    assert result_of(tmp_path / "loss")["settings"]["task.weight"] == 0.01


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_fair_comparison_and_its_figures(tmp_path, monkeypatch):
    monkeypatch.setattr("orthores.cli.sweep.run_locally", fit_in_this_process)
    (tmp_path / "study.yaml").write_text(blocks("comparing.md", "yaml")[0])
    _, (sweep, status), figures = map(commands, blocks("comparing.md", "sh"))
    assert main([*sweep, *TINY, "--seeds", "0"]) == 0
    assert [main(command) for command in (status, *figures)] == [0] * 6
    assert len(list(tmp_path.glob("runs/study/figures/*.pdf"))) == 4


def test_a_network_data_set_and_task_of_your_own(tmp_path, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    (tmp_path / "mine.py").write_text("\n".join(blocks("extending.md", "python")[-2:]))
    train, test = commands(blocks("extending.md", "sh")[-1])
    assert main([*train, "--task=mine.Detect", "--run_dir=detect"]) == 0
    assert result_of(tmp_path / "detect")["val_auroc"] > 0.8
    assert [main(train), main(test)] == [0, 0]
    assert float(capsys.readouterr().out.split("test_mae")[1]) < 1  # always 0 would give 1.5


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("page", "index", "outcome"),
    [
        ("method.md", 0, "not torch.allclose(feature_wise, whole_sample)"),
        ("python.md", 0, "(result.status, result.steps) == ('done', 88)"),
        ("python.md", 1, "orthores.find_sites(net)[0].progress.step == 5"),
        ("python.md", 2, "trainer.global_step == 11"),
        ("python.md", 3, "trainer.global_step == 4"),
    ],
)
def test_python_examples(page, index, outcome):
    names = {"__name__": "example"}
    exec(blocks(page, "python")[index], names)
    assert eval(outcome, names)


@pytest.mark.parametrize(("page", "shown"), [("policies.md", "ReZero"), ("configs.md", "vit_b")])
def test_config_examples(tmp_path, capsys, page, shown):
    (tmp_path / "example.yaml").write_text(blocks(page, "yaml")[0])
    assert main(["describe", "--config=example.yaml"]) == 0
    assert shown in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_shipped_paths_exist(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    for name in re.findall(r"\b(?:configs|examples)/[a-z0-9_/]+\.\w+", text):
        assert (ROOT / name).exists(), name


@pytest.mark.parametrize(
    ("table", "comparisons", "decimals", "chosen"),
    [
        ("depth_cpu/runs.csv", 6, 4, None),
        ("depth_rate_cpu/runs.csv", 1, 4, None),
        ("compare_cpu/runs.csv", 2, 4, None),
        ("ingredients_cpu/runs.csv", 1, 4, None),
        ("cifar10_cpu/test_runs.csv", 1, 2, None),
        ("ladder_cpu/runs.csv", 2, 4, "Setting == '267k' and Arm != 'mhc'"),
        ("warmup_cpu/runs.csv", 2, 4, "Arm in ('linear', 'orthogonal')"),
    ],
)
def test_published_differences_follow_from_the_committed_runs(table, comparisons, decimals, chosen):
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8").replace("−", "-")
    runs = pd.read_csv(ROOT / "docs/results" / table)
    runs = runs.query(chosen) if chosen else runs
    assert set(runs["Status"]) == {"done"}
    for _, group in runs.groupby("Setting") if "Setting" in runs else [("", runs)]:
        scores = group.pivot(index="Seed", columns="Arm", values="Score").rename(columns=str.lower)
        for arm, own in scores.drop(columns="linear").items():
            paired = stats.ttest_rel(own, scores["linear"])
            low, high = paired.confidence_interval(1 - 0.05 / comparisons)
            gap, low, high = (f"{value:+.{decimals}f}" for value in ((low + high) / 2, low, high))
            assert f"{gap} [{low}, {high}]" in page, arm
        # The page has every row of a whole table, but two tables give only the linear loss.
        shown = scores[["linear"]] if table.startswith(("ingredients", "depth_cpu")) else scores
        if not chosen:
            for arm, own in shown.items():
                assert f"| {own.mean():.{decimals}f} ± {own.std():.{decimals}f} |" in page, arm


def test_the_published_change_of_the_lead_follows_from_the_committed_runs():
    runs = pd.read_csv(ROOT / "docs/results/ingredients_cpu/runs.csv")
    scores = runs.pivot(index="Seed", columns=["Arm", "Setting"], values="Score")
    gaps = scores["orthogonal"] - scores["linear"]
    change = stats.ttest_rel(gaps["3_start"], gaps["2_rotary"])
    low, high = change.confidence_interval()
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert f"{(low + high) / 2:+.4f} [{low:+.4f}, {high:+.4f}]" in page
    assert change.confidence_interval(1 - 0.05 / 4).low < 0


def test_the_ladder_and_the_budget(tmp_path, capsys):
    (budget,), (sweep,), _ = map(commands, blocks("scaling.md", "sh"))
    assert main(["describe", *budget[1:]]) == 0
    assert "A budget of 0.25 tokens for each" in capsys.readouterr().out
    (tmp_path / "ladder.yaml").write_text(blocks("scaling.md", "yaml")[0])
    assert main([*sweep, "--dry_run"]) == 0
    assert "0 of 36 runs" in capsys.readouterr().out
