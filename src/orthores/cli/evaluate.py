"""`validate` and `test`: print a checkpoint's scores, and keep those of a test with its run."""

from collections.abc import Mapping
from pathlib import Path

from orthores.cli.fit import read_words, shown_if_asked
from orthores.config.layers import Assignment, last_value
from orthores.data.summary import DataSummary
from orthores.errors import InputError
from orthores.residual.spec import short_name
from orthores.runs.config import RunConfig
from orthores.runs.hardware import resolve_hardware
from orthores.runs.scoring import open_checkpoint, score, section_of
from orthores.scores import Score
from orthores.storage.evaluations import Evaluation, Finding

_SCORING = ("data", "task", "trainer.limit_test_batches", "trainer.precision")
_SAME_SCORES = ("data.batch_size", "data.max_device_batch", "data.num_workers", "data.cache_dir")


def validate(args: list[str]) -> int:
    return _score("validate", args)


def test(args: list[str]) -> int:
    return _score("test", args)


def _score(command: str, args: list[str]) -> int:
    given = read_words(command, args)
    if (named := last_value(given, "ckpt_path")) is None:
        raise InputError(f"{command} needs --ckpt_path FILE; without it the weights are random")
    evaluation = Evaluation.of(Path(str(named)), command, args) if command == "test" else None
    opened = open_checkpoint(Path(str(named)), given, command)
    config = shown_if_asked(opened.config, args)
    with config.explaining():
        hardware = resolve_hardware(config.trainer)
    data, summary = opened.open_data(command)
    task = opened.build_task(summary)
    score(opened, hardware, task, data, command)

    values, split = task.last_scores, "val" if command == "validate" else "test"
    if not values:
        raise InputError(f"trainer.limit_{split}_batches leaves nothing to score")
    if hardware.is_first_rank:
        arch, step = opened.checkpoint.architecture["arch"], opened.checkpoint.step
        print(f"{arch} under {short_name(task.policy)}, step {step}, on {config.data.name}")
        for note in summary.notes:
            print(note)
        decimals = {"samples": 0} | {one.name: one.decimals + 2 for one in task.scores}
        for name, value in values.items():
            print(f"{split}_{name:<{max(map(len, values))}} {value:.{decimals.get(name, 6)}f}")
        if evaluation and not config.trainer.fast_dev_run:
            evaluation.keep([finding_for("test", config, given, summary, task.scores, values)])
    return 0


def finding_for(
    name: str,
    config: RunConfig,
    given: list[Assignment],
    summary: DataSummary,
    scores: tuple[Score, ...],
    values: Mapping[str, float],
) -> Finding:
    """Its name goes on with what the command changes in the run's own data and task."""
    flags = [a.flag for a in given if a.is_under(*_SCORING) and not a.is_under(*_SAME_SCORES)]
    # Data that cannot be told by its content is told by its options.
    basis = summary.basis or {"validation": section_of(config.settings, "data").digest}
    return Finding(" ".join([name, *flags]), basis, scores, values)
