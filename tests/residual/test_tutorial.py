"""The stateful rule that the docs walk through trains, and passes the contract."""

import sys

from orthores.cli import main
from tests.commands import VIT, tables_of
from tests.test_docs import blocks, commands


def test_a_rule_with_a_state_of_your_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "momentum.py").write_text(blocks("own_rule.md", "python")[-1])
    train, (check,) = commands(blocks("own_rule.md", "sh")[-1])
    assert main([*train, *VIT, "--run_dir=run"]) == 0
    kept = [value for _, value in tables_of(tmp_path / "run")["policy_kept/blocks.1.mlp"]]
    assert kept[0] == 0.5 != kept[-1]
    exec(check, {})
