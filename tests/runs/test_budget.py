"""A run's length as tokens, tokens a parameter or FLOPs."""

import pytest

from orthores.runs import budget
from tests.commands import VIT, experiment_of, fit, output, refusal, result_of, tables_of
from tests.language.samples import TINY

SHORT = [*TINY, "--data.val_tokens=64"]  # 8 steps of 64 tokens, unless a budget follows
MHC = "--config=configs/policies/mhc.yaml"
PARAMETERS = (256 + 8 + 1) * 16 + 2 * (12 * 16 + 2) * 16


def steps(*flags):
    return experiment_of(*SHORT, *flags, weights=False).length.steps


def test_the_last_length_counts():
    assert steps("--budget.tokens=1280") == 20
    assert steps("--budget.tokens=1280", "--trainer.max_steps=3") == 3
    assert steps("--budget.flops=1e15", "--budget.tokens=1280") == 20


def test_all_rules_get_the_same_tokens_a_parameter(capsys):
    flag = "--budget.tokens_per_parameter=2"
    assert steps(flag) == steps(flag, MHC) == round(2 * PARAMETERS / 64)
    assert f"each of {PARAMETERS:,} parameters (with the" in output(
        capsys, "describe", *SHORT, flag
    )


def test_all_rules_get_the_same_flops(tmp_path):
    results = [
        fit(tmp_path / str(i), *SHORT, *rule, "--budget.flops=4e7")
        for i, rule in enumerate(([], [MHC]))
    ]
    assert results[0]["steps"] > results[1]["steps"]
    for result in results:
        assert abs(result["flops"] - 4e7) <= result["flops"] / result["steps"] / 2


def test_a_budget_is_the_run_of_so_many_steps_and_can_be_extended(tmp_path, capsys, monkeypatch):
    run, command = tmp_path / "budget", [*SHORT, "--budget.tokens_per_parameter=0.025"]
    assert (
        fit(run, *command)["steps"]
        == fit(tmp_path / "steps", *SHORT, "--trainer.max_steps=4")["steps"]
    )
    assert tables_of(run)["train/loss"] == tables_of(tmp_path / "steps")["train/loss"]
    assert fit(run, f"--config={run}/config.yaml")["steps"] == 4
    with monkeypatch.context() as edited:
        edited.setattr(budget, "backbone_size", lambda net: 2 * PARAMETERS)
        assert "its epochs give: 4 -> 8" in refusal(capsys, "fit", *command, "--run_dir", run)
    assert "--extend true" in refusal(
        capsys, "fit", *SHORT, "--budget.tokens=384", "--run_dir", run
    )
    fit(run, *SHORT, "--budget.tokens=384", "--extend=true")
    assert "from 4 to 6 steps" in result_of(run)["changes"][0]


def test_text_that_would_repeat_gets_a_warning():
    with pytest.warns(UserWarning, match="the text will repeat"):
        steps("--budget.tokens=1e6")


def test_what_is_no_length_is_refused(tmp_path, capsys):
    assert "has images, not tokens" in refusal(capsys, "describe", *VIT, "--budget.tokens=1e6")
    assert "less than one step" in refusal(capsys, "describe", *SHORT, "--budget.tokens=9")
    assert "above 0" in refusal(capsys, "describe", *SHORT, "--budget.flops=0")
    (tmp_path / "both.yaml").write_text("budget.tokens: 1e3\ntrainer.max_steps: 5\n")
    message = refusal(
        capsys, "describe", "--data.name=python_docs", "--config", tmp_path / "both.yaml"
    )
    assert "both.yaml" in message and "the only length" in message
