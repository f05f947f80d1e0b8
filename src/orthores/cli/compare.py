"""`compare RULE...`: write a study of these rules against the linear one, and sweep it."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from orthores.cli import sweep
from orthores.cli.arguments import Arguments
from orthores.config.layers import read_arguments, read_files
from orthores.config.reading import find_config, parse_yaml
from orthores.data.batch_loader import usable_cores
from orthores.errors import InputError
from orthores.residual.policy import Policy
from orthores.residual.rules.basic import Linear
from orthores.residual.spec import from_spec, short_name, to_spec
from orthores.runs.configuring import read_config, read_policy
from orthores.runs.shapes import SHAPE, shapes_of_equal_size
from orthores.storage.files import write_text
from orthores.studies.local import visible_gpus

_RECIPE = "configs/compare.yaml"
_SEEDS = list(range(10))
_FIRST_LINE = "# `compare` writes this file anew each time. To change it, sweep a copy.\n"


def main(argv: list[str]) -> int:
    own, overrides = sweep.split_overrides(argv, "config", "depths")
    options = _parser().parse_args(own)
    files = [find_config(name).resolve() for name in options.config or [_RECIPE]]
    stems = [file.stem for file in files] if options.config else []
    options.out = (options.out or Path("runs", "_".join(["compare", *stems]))).expanduser()
    given = {one.key for one in read_arguments(overrides)}
    study = {
        "title": "Rules against the linear one",
        "base": [str(file) for file in files],
        "tune": {"optimizer.lr": "auto"},
        "arms": _arms([Linear(), *map(_policy, options.rules)]),
        "seeds": options.seeds or _SEEDS,
    }
    if options.depths:
        recipe = read_config([*read_files(files), *read_arguments(overrides)])
        study["grid"] = {"shape": shapes_of_equal_size(recipe, options.depths)}
        overrides = _without(overrides, SHAPE)  # they have set the size
    if "new_if_edited" not in given:
        overrides += ["--new_if_edited", "true"]
    if options.jobs is None and options.slurm is None and not visible_gpus():
        options.jobs = usable_cores()  # a small model gains little from a second thread
    options.study = _written(study, options.out)
    return sweep.sweep(options, overrides)


def _without(overrides: list[str], keys: Collection[str]) -> list[str]:
    pairs = zip(overrides[::2], overrides[1::2], strict=True)
    return [word for pair in pairs if pair[0].removeprefix("--") not in keys for word in pair]


def _policy(word: str) -> Policy:
    if not word.endswith((".yaml", ".yml")):
        return from_spec(parse_yaml(word, word), "rule")
    assignments = read_files([word])
    if others := [one.key for one in assignments if not one.is_under("model.policy")]:
        raise InputError(f"{word}: sets {others[0]}, and not only a rule; give it as --config")
    return read_policy(assignments)


def _arms(policies: list[Policy]) -> dict[str, Any]:
    arms: dict[str, Any] = {}
    for policy in policies:
        name, arm = short_name(policy), {"model.policy": to_spec(policy)}
        if arms.setdefault(name, arm) != arm:
            raise InputError(f"two different rules are both called {name}; rename one class")
    if len(arms) == 1:
        raise InputError("Linear is the baseline; name a rule to compare with it")
    return arms


def _written(study: dict[str, Any], out: Path) -> Path:
    path = out / "study.yaml"
    is_ours = path.is_file() and path.read_bytes().startswith(_FIRST_LINE.encode())
    if not is_ours and (out.is_file() or any(out.glob("*"))):
        raise InputError(f"--out {out} holds something that compare did not make; choose another")
    out.mkdir(parents=True, exist_ok=True)
    write_text(path, _FIRST_LINE + yaml.safe_dump(study, sort_keys=False))
    return path


def _parser() -> argparse.ArgumentParser:
    parser = Arguments(
        "compare",
        "Tune each rule and the linear one, run their seeds, and say which is better. A rule that "
        "you add or edit later is trained alone. Any other flag goes to every run's fit.",
    )
    parser.add_argument(
        "rules",
        nargs="+",
        metavar="RULE",
        help="a class such as half.Half, a file in configs/policies, or YAML such as "
        "'{class_path: LayerScale, start: 0.5}'",
    )
    parser.add_argument(
        "--config", action="append", metavar="FILE", help=f"the recipe (default: {_RECIPE})"
    )
    parser.add_argument(
        "--depths",
        type=int,
        nargs="+",
        metavar="BLOCKS",
        help="compare at each of these depths, in blocks that together have the recipe's size",
    )
    sweep.add_options(parser, out="runs/compare", jobs="one for each GPU, or else for each core")
    return parser
