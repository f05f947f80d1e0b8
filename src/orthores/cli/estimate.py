"""`sweep --dry_run`: a sweep's commands, and what it will cost."""

import io
import shlex
from contextlib import redirect_stdout
from dataclasses import replace

from orthores.config.layers import read_arguments
from orthores.errors import InputError
from orthores.runs.configuring import read_config
from orthores.runs.fit import fit
from orthores.studies.plan import Plan, PlannedRun
from orthores.studies.tuning import tunings


def print_commands(plan: Plan) -> None:
    for run in plan.runs:
        print(f"# {run.name}: {run.result().status}")
        print(shlex.join(["orthores", "fit", *run.args]))
    for arm in tunings(plan):
        if not arm.is_finished:
            print(f"# then {arm.cell.name} at its best, with seeds {list(plan.seeds)}")
    for words in plan.study.evaluations:
        print(f"# then for each seed: {shlex.join(['orthores', *words])}")


def print_totals(plan: Plan, timed_steps: int | None) -> None:
    """Of what is left. An arm that is still to be tuned counts at the cost of its first trial."""
    later = [arm.run(seed) for arm in tunings(plan) if not arm.is_finished for seed in plan.seeds]
    left = [(run, run.checked.steps) for run in later]
    for run in plan.runs:
        result = run.result()
        if not result.has_ended:
            left.append((run, run.checked.steps - result.steps))
    total = f"# Left to train: {sum(steps for _, steps in left):,} steps in {len(left):,} runs"
    if all(run.checked.step_flops for run, _ in left):
        total += (
            f", and {sum(steps * (run.checked.step_flops or 0) for run, steps in left):.2e} FLOPs"
        )
    print(total)
    if timed_steps:
        firsts = {run.cell.name: run for run, _ in reversed(left)}
        pace = {name: _seconds_per_step(run, timed_steps) for name, run in firsts.items()}
        hours = sum(steps * pace[run.cell.name] for run, steps in left) / 3600
        print(f"# About {hours:.3g} hours, one run at a time, without starting and validating")


def _seconds_per_step(run: PlannedRun, steps: int) -> float:
    config = read_config(read_arguments(run.args))
    with redirect_stdout(io.StringIO()):
        result = fit(replace(config, trainer=replace(config.trainer, fast_dev_run=steps)))
    if not (seconds := result.entries["seconds_per_step"]):
        cause = result.error or f"{result.steps} step(s) are too few"
        raise InputError(f"--time_steps: {run.cell.name} gives no time, as {cause}")
    return seconds
