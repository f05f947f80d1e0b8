"""`lm-eval`: a language model's scores on the tasks of EleutherAI's lm-evaluation-harness."""

import argparse
import json
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from orthores.cli.arguments import Arguments
from orthores.cli.generate import add_model_arguments, open_model
from orthores.errors import InputError
from orthores.residual.site import find_sites
from orthores.residual.spec import short_name
from orthores.storage.evaluations import Evaluation
from orthores.storage.files import write_text

_CHANGING_SCORES = ("limit", "num_fewshot", "context", "tokenizer")


def check_arguments(args: list[str]) -> argparse.Namespace:
    parser = Arguments("lm-eval", "Score a language model with lm-evaluation-harness.")
    add = parser.add_argument
    add_model_arguments(parser)
    add("--tasks", nargs="+", required=True, help="the harness's names, such as piqa,arc_easy")
    add("--include_path", type=Path, help="a folder with task files of your own")
    add("--limit", type=int, help="score only this many items of each task")
    add("--num_fewshot", type=int, help="solved examples before each item (default: the task's)")
    add("--batch_size", type=int, default=16, help="windows or prompts in one pass (default: 16)")
    add("--out", type=Path, help="the file for the harness's JSON")
    options = parser.parse_args(args)
    for name, least in ("limit", 1), ("batch_size", 1), ("num_fewshot", 0):
        value = getattr(options, name)
        if value is not None and value < least:
            raise InputError(f"--{name} must be {least} or more, not {value}")
    if options.include_path and not options.include_path.is_dir():
        raise InputError(f"--include_path: {options.include_path} is not a folder")
    if options.out:  # before the work that would be lost
        if options.out.is_dir():
            raise InputError(f"--out: {options.out} is a folder; name a file")
        options.out.parent.mkdir(parents=True, exist_ok=True)
    if not find_spec("lm_eval"):
        raise InputError("lm-eval needs the harness: pip install 'orthores[lm-eval]'")
    return options


def main(args: list[str]) -> int:
    options = check_arguments(args)

    from lm_eval.utils import handle_non_serializable, make_table

    from orthores.exchange.harness import run_harness

    is_the_runs = options.policy is None
    evaluation = Evaluation.of(options.ckpt_path, "lm-eval", args) if is_the_runs else None
    model = open_model(options)
    rule = short_name(find_sites(model.net)[0].policy)
    results, findings = run_harness(
        model,
        [name for names in options.tasks for name in names.split(",") if name],
        options.include_path,
        options.batch_size,
        limit=options.limit,
        num_fewshot=options.num_fewshot,
        model_args={"path": str(options.ckpt_path), "policy": rule, "context": model.context},
    )
    print(f"{options.ckpt_path} under {rule}, with a context of {model.context}")
    print(make_table(results))
    for task, share in results["share_of_cut_prompts"].items():
        print(
            f"{task}: {share:.1%} of the prompts did not fit in the context, so their start was "
            "cut, with any shots in it"
        )
    if evaluation:
        given = {name: getattr(options, name) for name in _CHANGING_SCORES}
        flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
        evaluation.keep(
            [replace(one, name=" ".join([one.name, *flags])) for one in findings if one.scores]
        )
    if options.out:
        write_text(options.out, json.dumps(results, indent=2, default=handle_non_serializable))
    return 0
