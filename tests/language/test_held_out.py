"""Scores that chose nothing: `test` and `lm-eval`, kept with the run and compared in a report."""

import csv
import json
import math
import shutil
import statistics
from functools import partial

import pytest

import orthores
from orthores.cli import main
from orthores.policies import HyperConnections
from orthores.reports.discovery import read_comparison
from orthores.reports.held_out import held_out_table
from orthores.storage.evaluations import read_evaluation
from tests.commands import ROOT, fit, last, output, refusal
from tests.language.samples import (
    STOCK,
    TINY,
    nats_of,
    printed,
    prose,
    write_byte_tokenizer,
    write_llama,
)
from tests.studies.tiny import fit_in_this_process

TEXT, OTHER = prose(120), prose(30, seed=1)
ITEMS = [
    {"query": prose(2 + seed, seed).strip(), "choices": ["the", "and turns"], "gold": seed % 2}
    for seed in range(5)
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    },
    "cloze": {"output_type": "loglikelihood", "doc_to_target": " {{choices[gold]}}"},
    "whole": {"output_type": "loglikelihood_rolling", "doc_to_target": "query"},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "a.txt").write_text(TEXT, "utf-8")
    (folder / "other.txt").write_text(OTHER, "utf-8")
    (folder / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in ITEMS))
    source = {"data_files": {"test": str(folder / "items.jsonl")}, "cache_dir": str(folder / "hf")}
    for name, task in TASKS.items():
        shared = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        text = "" if name == "whole" else "{{query}}"
        (folder / f"{name}.yaml").write_text(
            json.dumps({"task": name, "doc_to_text": text, **shared, **task})
        )
    return folder


@pytest.fixture(scope="module")
def text(files):
    return [*TINY, "--data.name=text", f"--data.root={files / 'a.txt'}"]


@pytest.fixture(scope="module")
def trained(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    options = "--data.holdout=0.2", "--data.val_tokens=16", "--model.positions=rotary"
    fit(folder, *text, *options, "--model.policy=HyperConnections")
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def kept(run):
    return [read_evaluation(path)["findings"] for path in run.glob("evaluations/*.json")]


def test_the_test_split_is_scored_and_kept(run, capsys):
    ids = list(TEXT.encode())
    expected = nats_of(orthores.load(last(run)), ids[int(0.9 * len(ids)) :]).mean()
    for _ in range(2):
        shown = output(capsys, "test", "--ckpt_path", last(run))
    ((finding,),) = kept(run)
    assert [printed(shown, "test_loss"), finding.values["loss"]] == pytest.approx([expected] * 2)


@pytest.mark.parametrize("command", ["validate", "test"])
@pytest.mark.parametrize("context", [8, 20])
def test_other_text_is_scored_in_full_at_any_context(run, files, capsys, command, context):
    other = f"--data.root={files / 'other.txt'}", f"--data.context={context}"
    shown = output(capsys, command, "--ckpt_path", last(run), *other)
    net = orthores.load(last(run))
    wide = orthores.create_model(**net.architecture | {"context": 20}, policy=HyperConnections())
    wide.load_state_dict(net.state_dict())
    expected = nats_of(wide, list(OTHER.encode()), context).mean()
    assert printed(shown, "_loss") == pytest.approx(expected, abs=1e-5)


def test_a_folder_needs_no_training_text(run, tmp_path, capsys):
    (tmp_path / "bench").mkdir()
    (tmp_path / "bench/valid.txt").write_text(TEXT, "utf-8")
    (tmp_path / "bench/test.txt").write_text(OTHER, "utf-8")
    shown = output(capsys, "test", "--ckpt_path", last(run), f"--data.root={tmp_path / 'bench'}")
    expected = nats_of(orthores.load(last(run)), list(OTHER.encode())).mean()
    assert printed(shown, "test_loss") == pytest.approx(expected, abs=1e-5)


def test_what_cannot_be_scored_is_refused(text, tmp_path, capsys, monkeypatch):
    harness = pytest.importorskip("orthores.exchange.harness")
    without_its_own = partial(harness._Tasks, include_defaults=False)  # thousands, slow to list
    monkeypatch.setattr(harness, "_Tasks", without_its_own)
    fit(tmp_path, *text)
    checkpoint = "--ckpt_path", last(tmp_path)
    assert "data.holdout" in refusal(capsys, "test", *checkpoint)
    assert "learned 8 positions" in refusal(capsys, "validate", *checkpoint, "--data.context=9")
    assert "cannot load" in refusal(capsys, "lm-eval", *checkpoint, "--tasks=no_such_task")


def harness(capsys, run, files, *args):
    out, tasks = run / "harness.json", f"--include_path={files}"
    output(capsys, "lm-eval", "--ckpt_path", last(run), tasks, f"--out={out}", *args)
    return json.loads(out.read_text())["results"]


def test_the_harness_scores_as_its_own_wrapper_does(files, tmp_path, capsys):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    tokenizer = write_byte_tokenizer(tmp_path / "hub")
    stock = write_llama(tmp_path / "hub", max_position_embeddings=24)
    model = f"--model.arch=hf/{tmp_path / 'hub'}", "--model.pretrained=true"
    frozen = "--model.policy=Linear", "--optimizer.lr=1e-12", "--schedule.final_lr=0"
    fit(tmp_path / "run", *STOCK, *model, *frozen, f"--data.root={files / 'a.txt'}")
    ours = harness(capsys, tmp_path / "run", files, "--tasks", *TASKS, "--batch_size=3")
    wrapper = HFLM(stock, tokenizer=tokenizer, prefix_token_id=tokenizer.eos_token_id)
    manager = TaskManager(include_path=files, include_defaults=False)
    theirs = simple_evaluate(wrapper, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0)
    for task, scores in theirs["results"].items():
        expected = {k: v for k, v in scores.items() if k.endswith(",none") and "stderr" not in k}
        assert expected and {k: ours[task][k] for k in expected} == pytest.approx(expected, 1e-4)


def test_the_right_answers_bits_per_byte_under_a_rule_with_a_state(run, files, capsys):
    found = harness(capsys, run, files, "--tasks=choose,cloze", "--limit=1")
    net, question, answer = orthores.load(last(run)), ITEMS[0]["query"].encode(), b" the"
    nats = nats_of(net, list(question + answer)[-9:])[-4:].sum()
    bits = [found[task]["answer_bits_per_byte,none"] for task in ("choose", "cloze")]
    assert bits == pytest.approx([nats / math.log(2) / 4] * 2, rel=1e-5)
    (findings,) = kept(run)
    assert sorted(finding.name for finding in findings) == ["choose --limit=1", "cloze --limit=1"]


def test_further_training_outdates_a_kept_score(run, capsys):
    output(capsys, "test", "--ckpt_path", last(run))
    assert held_out_table(read_comparison(run)).rows
    fit(run, f"--config={run / 'config.yaml'}", "--trainer.max_steps=12", "--extend=true")
    assert not held_out_table(read_comparison(run)).rows


def test_a_study_scores_each_seed_once_and_its_report_compares_the_arms(
    text, files, tmp_path, monkeypatch, capsys
):
    launched = []

    def launch(runs, **_):
        launched.extend(run.command[0] for run in runs)
        return fit_in_this_process(runs)

    monkeypatch.setattr("orthores.cli.sweep.run_locally", launch)
    monkeypatch.setattr("orthores.reports.report._group_contents", lambda *_: ())  # slow to draw
    study = {
        "base": str(ROOT / "configs/quickstart_text.yaml"),
        "arms": {"linear": {"model.policy": "Linear"}, "ours": {"model.policy": "Orthogonal"}},
        "seeds": [0, 1],
        "test": True,
        "lm_eval": {"tasks": ["choose"], "include_path": str(files)},
    }
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    command = ["sweep", str(tmp_path / "study.yaml"), f"--out={tmp_path}/out", *text[1:]]
    assert "has no test split" in refusal(capsys, *command)
    for _ in range(2):
        assert main([*command, "--data.holdout=0.2", "--stream.enabled=false"]) == 0
    assert sorted(launched) == ["fit"] * 4 + ["lm-eval"] * 4 + ["test"] * 4

    def loss(arm, seed):
        net = orthores.load(tmp_path / f"out/{arm}/seed_{seed}/checkpoints/best.ckpt")
        return nats_of(net, list(ids := TEXT.encode())[int(0.9 * len(ids)) :]).mean()

    rows = list(csv.DictReader((tmp_path / "out/report/held_out.csv").read_text().splitlines()))
    assert {row["Set"] for row in rows} == {"test", "choose"}
    row = next(row for row in rows if (row["Set"], row["Arm"]) == ("test", "ours"))
    gap = statistics.mean(loss("ours", seed) - loss("linear", seed) for seed in (0, 1))
    assert float(row["Δ score mean"]) == pytest.approx(gap, abs=1e-5)


def test_the_harness_says_which_prompts_were_cut(run, files, capsys):
    command = "lm-eval", "--ckpt_path", last(run), f"--include_path={files}", "--tasks=cloze,whole"
    shown = output(capsys, *command, "--limit=2")
    assert "cloze: 100.0% of the prompts did not fit" in shown and "whole: " not in shown
