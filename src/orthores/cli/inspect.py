"""`inspect`: what each site does in a finished model, or in each run of a sweep."""

import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from lightning.pytorch.utilities.data import extract_batch_size
from tqdm import tqdm

from orthores.analysis.figure import depth_figure
from orthores.analysis.inspection import REMOVALS, Inspection, Values
from orthores.cli import plain_messages
from orthores.cli.arguments import Arguments
from orthores.cli.evaluate import loading_weights, open_checkpoint
from orthores.cli.parsing import parse_config
from orthores.cli.report import tolerate_any_text
from orthores.config.layers import COMMAND_LINE, flatten, read_arguments
from orthores.config.reading import parse_yaml
from orthores.config.resolved import Config
from orthores.data.batch_loader import BatchLoader
from orthores.data.examples import spread_indices
from orthores.data.factory import build_feed
from orthores.data.feed import Feed
from orthores.data.summary import DataSummary, TrainedOn
from orthores.errors import InputError
from orthores.exchange import load
from orthores.exchange.export_folder import DESCRIPTION
from orthores.models.factory import find_architecture
from orthores.reports import style
from orthores.reports.discovery import read_comparison
from orthores.reports.report import file_suffixes, save_item
from orthores.reports.table import Cell, Table, number, to_csv, to_terminal
from orthores.residual.site import find_sites
from orthores.residual.spec import from_spec, short_name
from orthores.residual.statistics import Statistic, by_name
from orthores.runs.experiment import build_task, configured_network
from orthores.runs.hardware import build_trainer, misconfiguration_as_input_error, resolve_hardware
from orthores.scores import Score
from orthores.seeds import fixed_randomness
from orthores.storage.atomic import write_text
from orthores.storage.run_folder import RunFolder
from orthores.training.task import Task

_MAX_EXAMPLES, _MAX_TOKENS = 256, 16_384  # unless a cap is given
_PRETRAINED = ("hf/", "timm/")
_SMALL_BATCH = {"data.batch_size": 8}  # where no run says what fits


class _Subject(NamedTuple):
    name: str
    config: Config
    feed: Feed
    summary: DataSummary
    task: Task
    weights: dict[str, Any] | None = None  # the task's, if it does not have them yet


class _Finding(NamedTuple):
    values: Values
    score: Score
    model: str
    examples: str


def main(args: list[str]) -> int:
    parser = Arguments(
        "inspect",
        "Measure each site of a finished model. --config, --data.* and --task options, as for "
        "validate, choose the data, which an export or a pretrained model needs.",
    )
    add = parser.add_argument
    add(
        "--ckpt_path",
        metavar="SOURCE",
        help="a checkpoint, an export, a run, a sweep, hf/NAME or timm/NAME; it may also be the "
        "first word",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="for the table and the figure")
    add(
        "--max_examples",
        type=int,
        help=f"the most validation examples to score (default: {_MAX_EXAMPLES}, or the windows "
        f"of {_MAX_TOKENS:,} tokens if those are fewer)",
    )
    add("--score", help="the name of a score (default: the deciding one)")
    add("--stream.statistics", dest="statistics", default="[]", help="as for fit, beside the run's")
    is_named = args and not args[0].startswith("-")
    given, flags = parser.parse_known_args(["--ckpt_path", *args] if is_named else args)
    statistics = parse_yaml(given.statistics, "--stream.statistics")
    tolerate_any_text()
    table = _inspect(given.ckpt_path, flags, given.out, given.max_examples, given.score, statistics)
    if "arm" not in table:
        shown = "score", *REMOVALS, "lens", "grad_norm", "effective_rank"
        rows: dict[str, dict[str, Cell]] = {}
        for site, name, value in table[table["statistic"].isin(shown)].to_numpy():
            rows.setdefault(site, {"site": site})[name] = number(value, ".5g")
        print(f"\n{to_terminal(Table('', '', '', list(rows.values())))}")
    print(f"\nTable:  {given.out / 'inspection.csv'}\nFigure: {given.out / 'inspection.png'}")
    return 0


def inspect(
    source: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
    max_examples: int | None = None,
    score: str | None = None,
    statistics: Sequence[str | Statistic] = (),
) -> pd.DataFrame:
    """Measure each site of a finished model, and return rows of site, statistic and value.

    Args:
        source: A checkpoint, an export, a run, a sweep, or a pretrained hf/NAME or timm/NAME. The
            rows of several runs start with their setting, arm and seed.
        out: A folder for inspection.csv and the figure.
        options: What the command's flags would set, such as {"data.name": "text"}.
        max_examples: The most validation examples to score. The default is 256, or for text the
            windows of 16,384 tokens if those are fewer.
        score: The name of one of the task's scores. The default is the deciding one.
        statistics: Stream statistics beside the shipped ones and those that the run logged.
    """
    flags = [assignment.flag for assignment in flatten(options or {}, COMMAND_LINE)]
    with plain_messages():
        return _inspect(
            os.fspath(source), flags, Path(out) if out else None, max_examples, score, statistics
        )


def _inspect(
    source: str | None,
    flags: list[str],
    out: Path | None,
    cap: int | None,
    score: str | None,
    statistics: Sequence[str | Statistic],
) -> pd.DataFrame:
    if cap is not None and cap < 1:
        raise InputError(f"max_examples must be 1 or more, not {cap}")
    further, rows = list(by_name(statistics).values()), list[dict[str, Any]]()
    if out:
        (out := out.expanduser()).mkdir(parents=True, exist_ok=True)

    def measure(model: str | None, score: str | None, **names: Any) -> _Finding:
        with fixed_randomness("inspect"):
            found = _measure(_open(model, flags), cap, score, further)
        for site, values in found.values.items():
            rows.extend(
                names | {"site": site, "statistic": k, "value": v} for k, v in values.items()
            )
        if out:  # after each run, since a sweep takes long
            write_text(out / "inspection.csv", to_csv(Table("", "", "", rows)))
        return found

    def draw(suffix: str, arms: dict[str, Any], score: Score, note: str) -> None:
        if out:
            with style.drawing():
                figure = depth_figure(arms, score, note)
                save_item(style.Plot(f"inspection{suffix}", "", note, figure), out)

    folder = Path(source or "").expanduser()
    if source and folder.is_dir() and not (folder / DESCRIPTION).exists():
        comparison = read_comparison(folder)
        runs = [(g, arm, run) for g, arm in comparison.arms() for run in arm.runs]
        left_out = [f"{g.label(a)}, seed {r.seed} ({r.status})" for g, a, r in runs if not r.done]
        if len(left_out) == len(runs):
            raise InputError(f"{folder}: has no finished run; name a checkpoint to inspect that")
        for warning in *comparison.all_warnings(), *(f"Left out: {run}." for run in left_out):
            warnings.warn(warning, stacklevel=3)
        if len(runs) > 1:
            groups = [group for group in comparison.groups if any(a.done for a in group.arms)]
            for group, suffix in zip(groups, file_suffixes(groups), strict=True):
                arms, looks, common = {}, style.arm_looks(group), score
                scored: dict[str, None] = {}
                for arm in (arm for arm in group.arms if arm.done):
                    seeds = []
                    for run in arm.done:
                        names = {"setting": group.name, "arm": arm.name, "seed": run.seed}
                        found = measure(str(RunFolder(run.folder or "").last), common, **names)
                        common, scored[found.examples] = found.score.name, None
                        seeds.append(found.values)
                    arms[style.arm_label(arm, len(seeds))] = looks[arm.name], seeds
                heading = style.titled("Last checkpoints", group)
                draw(
                    suffix,
                    arms,
                    found.score,
                    f"{heading}, on {' or '.join(scored)}. {style.BAND_NOTE}",
                )
            return pd.DataFrame(rows)
        source = str(RunFolder(runs[0][2].folder or "").last)
    found = measure(source, score)
    alone = {style.plain(found.model, 120): (style.Look(style.BLUE, marker="o"), [found.values])}
    intact = found.score.format(next(iter(found.values.values()))["score"])
    note = f"On {found.examples}, where the whole model's {found.score.label} is {intact}."
    draw("", alone, found.score, note)
    return pd.DataFrame(rows)


def _measure(
    subject: _Subject, cap: int | None, name: str | None, further: list[Statistic]
) -> _Finding:
    """Within a validation, so that the task's and the data's own hooks run as they do there."""
    config, task, data = subject.config, subject.task, subject.feed.module
    scores = {score.name: score for score in task.scores}
    if (score := scores.get(name or task.scores[0].name)) is None:
        raise InputError(f"--score: {type(task).__name__} has {', '.join(scores)}, not {name}")
    options = config["trainer"] | {"precision": "32-true"}  # bf16 would drown a small removal
    with config.explaining():
        hardware = resolve_hardware(options)
    if hardware.world_size > 1:
        raise InputError("trainer.devices: inspect runs on one device")

    cap = cap or min(_MAX_EXAMPLES, -(-_MAX_TOKENS // subject.feed.data.units_per_example))
    loader, total = data.val_dataloader(), subject.summary.sizes.get("val")
    if isinstance(loader, BatchLoader) and total:  # from all over a split, as it may be sorted
        chosen, size = spread_indices(total, cap), len(next(iter(loader.sampler)))
        batches = np.split(chosen, range(size, len(chosen), size))
        loader = BatchLoader(loader.dataset, batches, workers=0, pin_memory=False)
        vars(data)["val_dataloader"], limit = lambda: loader, len(batches)
    else:
        limit = max(1, cap // (loader.batch_size or extract_batch_size(next(iter(loader)))))

    loading = [loading_weights(subject.weights)] if subject.weights else []
    inspection = Inspection(task, score, [*config["stream"]["statistics"], *further])
    with tempfile.TemporaryDirectory() as root, misconfiguration_as_input_error():
        trainer = build_trainer(
            hardware,
            plugins=[],
            callbacks=[*loading, inspection],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            inference_mode=False,
            limit_val_batches=limit,
            default_root_dir=root,
        )
        trainer.validate(task, datamodule=data, verbose=False)
    count = f"{int(task.last_scores['samples']):,}" + (f" of the {total:,}" if total else "")
    examples = f"{count} validation examples of {config['data']['name']}"
    model = f"{subject.name} under {short_name(task.policy)}"
    tqdm.write(f"{model}: {score.label} on {examples} (--max_examples is {cap:,})")
    return _Finding(inspection.values(), score, model, examples)


def _open(source: str | None, flags: list[str]) -> _Subject:
    path, given = Path(source or "").expanduser(), read_arguments(flags)
    for assignment in (a for a in given if a.source == COMMAND_LINE):
        hardware = "trainer.accelerator", "trainer.devices"
        if not assignment.is_under("data", "task", "model", *hardware):
            raise InputError(f"{assignment.where} is not an option of inspect")
    if source is None or (source.startswith(_PRETRAINED) and not path.exists()):
        return _pretrained([f"--model.arch={source}", *flags] if source else flags)
    if not path.is_dir():
        checkpoint = open_checkpoint("inspect", [f"--ckpt_path={path}", *flags])
        feed, summary = checkpoint.open_data("validate")
        task, content = checkpoint.build_task(feed, summary), checkpoint.content
        name = f"{content['orthores']['architecture']['arch']} at step {content['global_step']}"
        return _Subject(name, checkpoint.config, feed, summary, task, content["state_dict"])

    if flagged := [a.where for a in given if a.source == COMMAND_LINE and a.is_under("model")]:
        raise InputError(f"{flagged[0]} cannot change an export")
    net: Any = load(path).float()
    stored = {"classes": net.class_names, "preprocessing": net.preprocessing}
    memory = (net.data_memory or {}) | {key: value for key, value in stored.items() if value}
    context = {"data.context": memory["context"]} if "context" in memory else {}
    config = parse_config("inspect", flags, [*flatten(_SMALL_BATCH | context, str(path))])
    feed, summary = _data_for(config, TrainedOn(memory, getattr(net, "architecture", {}), {}))
    task = build_task(config, feed, summary, net, find_sites(net)[0].policy)
    if others := task.state_dict().keys() - net.state_dict(prefix="net.").keys():
        raise InputError(f"{path}: an export lacks the task's {min(others)}; give its checkpoint")
    return _Subject(path.resolve().name, config, feed, summary, task)


def _pretrained(flags: list[str]) -> _Subject:
    """As it was trained: under the linear rule, and with its own head."""
    chosen = [a.value for a in read_arguments(flags) if a.key == "model.arch"]
    if not (arch := str(chosen[-1]) if chosen else "").startswith(_PRETRAINED):
        raise InputError("inspect needs a checkpoint, an export, runs, hf/NAME or timm/NAME")
    defaults = _SMALL_BATCH | {
        "model.arch": arch,
        "model.pretrained": True,
        "model.policy": "Linear",
    }
    config = parse_config("inspect", flags, [*flatten(defaults, "inspect's default")])
    if config["model"]["pretrained"] is not True:
        raise InputError("model.pretrained must be true, or the head's weights would be random")
    memory, sizes = dict(find_architecture(arch).data_memory), {}
    if arch.startswith("timm/"):
        from orthores.models.stock import published_memory

        memory = published_memory(arch.removeprefix("timm/"), config["data"].get("image_size"))
        sizes = {"num_classes": len(memory["classes"])}
    feed, summary = _data_for(config, TrainedOn(memory, sizes, {}))
    policy = from_spec(config["model"]["policy"])
    with config.explaining("model"):
        net = configured_network(config, summary.facts, policy, weights=True)
    feed.data.recall(getattr(net, "data_memory", {}))
    return _Subject(arch, config, feed, summary, build_task(config, feed, summary, net, policy))


def _data_for(config: Config, trained: TrainedOn) -> tuple[Feed, DataSummary]:
    if not config.sets("data.name"):
        raise InputError("an export or a pretrained model names no data set; give --data.name")
    with config.explaining():
        feed = build_feed(config["data"], config["seed_everything"])
        return feed, feed.open_for_scoring(trained, "validate")
