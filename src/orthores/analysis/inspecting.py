"""`orthores.inspect`: open a model or each run of a sweep, measure it, and write the findings."""

import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from lightning.pytorch.utilities.data import extract_batch_size
from tqdm import tqdm

from orthores.analysis.depth_probes import probes_figure
from orthores.analysis.features import Unreadable, read_features
from orthores.analysis.figure import depth_figure
from orthores.analysis.inspection import Inspection
from orthores.analysis.removing import Values
from orthores.analysis.subjects import Subject, exact_float32, open_subject
from orthores.config.layers import Assignment
from orthores.data.batch_loader import BatchLoader
from orthores.data.plan import spread_indices
from orthores.data.text.windows import ScoringWindows
from orthores.errors import InputError, plain_messages
from orthores.exchange.export_folder import DESCRIPTION
from orthores.models.factory import output_layers
from orthores.reports import style
from orthores.reports.discovery import read_comparison
from orthores.reports.report import file_suffixes
from orthores.reports.saving import save_plot
from orthores.reports.table import Table, to_csv
from orthores.residual.site import advance, find_sites
from orthores.residual.spec import short_name
from orthores.residual.statistics import Statistic, by_name
from orthores.runs.configuring import as_flags
from orthores.runs.hardware import misconfiguration_as_input_error, resolve_hardware, trainer_on
from orthores.runs.scoring import LoadingWeights
from orthores.scores import Score
from orthores.seeds import fixed_randomness
from orthores.storage.files import write_text
from orthores.storage.run_folder import RunFolder

MAX_EXAMPLES, MAX_TOKENS = 256, 16_384  # unless a cap is given


class _Finding(NamedTuple):
    values: Values
    score: Score
    model: str
    examples: str
    scored: int


def inspect(
    source: str | os.PathLike[str],
    *more: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
    max_examples: int | None = None,
    score: str | None = None,
    statistics: Sequence[str | Statistic] = (),
    depth_probes: bool = False,
) -> pd.DataFrame:
    """Measure each site of a finished model, and return rows of site, statistic and value.

    Args:
        source: A checkpoint, an export, a run, a sweep, or a pretrained hf/NAME or timm/NAME. The
            rows of several runs start with their setting, arm and seed.
        more: Further runs or sweeps, to draw beside it.
        out: A folder for inspection.csv and the figure.
        options: What the command's flags would set, such as {"data.name": "text"}.
        max_examples: The most validation examples to score. The default is 256, or for text the
            windows of 16,384 tokens if those are fewer.
        score: The name of one of the task's scores. The default is the deciding one.
        statistics: Stream statistics beside the shipped ones and those that the run logged.
        depth_probes: Also compare, skip and swap each pair of sites or blocks.
    """
    flags = as_flags(options or {})
    with plain_messages():
        return inspect_with(
            [os.fspath(path) for path in (source, *more)],
            flags,
            Path(out) if out else None,
            max_examples,
            score,
            statistics,
            depth_probes,
        )


def inspect_with(
    sources: Sequence[str],
    flags: list[Assignment],
    out: Path | None,
    cap: int | None,
    score: str | None,
    statistics: Sequence[str | Statistic],
    depth_probes: bool,
) -> pd.DataFrame:
    if cap is not None and cap < 1:
        raise InputError(f"max_examples must be 1 or more, not {cap}")
    further, rows = list(by_name(statistics).values()), list[dict[str, Any]]()
    if out:
        out = out.expanduser()
        out.mkdir(parents=True, exist_ok=True)

    def measure(model: str | None, score: str | None, **names: Any) -> _Finding:
        with fixed_randomness("inspect"), exact_float32():
            subject = open_subject(model, flags, "inspect")
            found = _measure(subject, cap, score, further, depth_probes)
        for site, values in found.values.items():
            rows.extend(
                names | {"site": site, "statistic": k, "value": v} for k, v in values.items()
            )
        if out:  # after each run, since a sweep takes long
            write_text(out / "inspection.csv", to_csv(Table("", "", "", rows)))
        return found

    def draw(suffix: str, arms: dict[str, Any], found: _Finding, note: str) -> None:
        if out:
            with style.drawing():
                figure = depth_figure(arms, found.score, found.scored, note)
                save_plot(style.Plot(f"inspection{suffix}", "", note, figure), out)
                if depth_probes:
                    figure = probes_figure({label: seeds for label, (_, seeds) in arms.items()})
                    save_plot(style.Plot(f"depth_probes{suffix}", "", note, figure), out)

    source, places = next(iter(sources), None), [Path(one).expanduser() for one in sources]
    others = [place for place in places if not place.is_dir() or (place / DESCRIPTION).exists()]
    if others and len(places) > 1:
        raise InputError(f"{others[0]}: only folders of runs can be inspected together")
    if places and not others:
        folder, comparison = places[0], read_comparison(*places)
        runs = [(g, arm, run) for g, arm in comparison.arms() for run in arm.runs]
        left_out = [f"{g.label(a)}, seed {r.seed} ({r.status})" for g, a, r in runs if not r.done]
        if len(left_out) == len(runs):
            raise InputError(f"{folder}: has no finished run; name a checkpoint to inspect that")
        for warning in *comparison.all_warnings(), *(f"Left out: {run}." for run in left_out):
            warnings.warn(warning, stacklevel=3)
        if len(runs) > 1:
            groups = [group for group in comparison.groups if any(a.done for a in group.arms)]
            for group, suffix in zip(groups, file_suffixes(groups), strict=True):
                arms, pens, common = {}, style.arm_pens(group), score
                scored: dict[str, None] = {}
                for arm in (arm for arm in group.arms if arm.done):
                    seeds = []
                    for run in arm.done:
                        names = {"setting": group.name, "arm": arm.name, "seed": run.seed}
                        found = measure(str(RunFolder(run.folder or "").last), common, **names)
                        common, scored[found.examples] = found.score.name, None
                        seeds.append(found.values)
                    arms[style.arm_label(arm, len(seeds))] = pens[arm.name], seeds
                heading = style.titled("Last checkpoints", group)
                draw(
                    suffix,
                    arms,
                    found,
                    f"{heading}, on {' or '.join(scored)}. {style.BAND_NOTE}",
                )
            return pd.DataFrame(rows)
        source = str(RunFolder(runs[0][2].folder or "").last)
    found = measure(source, score)
    alone = {style.plain(found.model, 120): (style.Pen(style.BLUE, marker="o"), [found.values])}
    intact = found.score.format(next(iter(found.values.values()))["score"])
    note = f"On {found.examples}, where the whole model's {found.score.label} is {intact}."
    draw("", alone, found, note)
    return pd.DataFrame(rows)


def _measure(
    subject: Subject, cap: int | None, name: str | None, further: list[Statistic], probes: bool
) -> _Finding:
    """Within a validation, so that the task's and the data's own hooks run as they do there."""
    config, task, data = subject.config, subject.task, subject.data.for_trainer()
    scores = {score.name: score for score in task.scores}
    if (score := scores.get(name or task.scores[0].name)) is None:
        raise InputError(f"--score: {type(task).__name__} has {', '.join(scores)}, not {name}")
    options = replace(config.trainer, precision="32-true")  # bf16 would drown a small removal
    with config.explaining():
        hardware = resolve_hardware(options)
    if hardware.world_size > 1:
        raise InputError("trainer.devices: inspect runs on one device")

    if not subject.has_head:
        _fit_head(subject)
    cap = cap or min(MAX_EXAMPLES, -(-MAX_TOKENS // subject.data.units_per_example))
    loader, total = data.val_dataloader(), subject.summary.sizes.get("val")
    if isinstance(loader, BatchLoader) and total:  # from all over a split, as it may be sorted
        chosen, size = spread_indices(total, cap), len(next(iter(loader.sampler)))
        batches = np.split(chosen, range(size, len(chosen), size))
        reader = subject.data.batch_reader("val")
        if isinstance(reader, ScoringWindows) and chosen[-1] == total - 1:
            reader = replace(reader, trims=True)  # so that no padding enters the statistics
            batches = [part for part in (*batches[:-1], batches[-1][:-1], chosen[-1:]) if len(part)]
        else:
            reader = loader.dataset
        loader = BatchLoader(reader, batches, workers=0, pin_memory=False)
        vars(data)["val_dataloader"], limit = lambda: loader, len(batches)
    else:
        limit = max(1, cap // (loader.batch_size or extract_batch_size(next(iter(loader)))))

    if find_sites(task.net)[0].progress is None:  # weights that were never trained under the rule
        advance(task.net, step=0)
    loading = [LoadingWeights(subject.checkpoint)] if subject.checkpoint else []
    inspection = Inspection(task, score, [*config.stream.options["statistics"], *further], probes)
    with tempfile.TemporaryDirectory() as root, misconfiguration_as_input_error():
        trainer = trainer_on(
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
    examples = f"{count} validation examples of {config.data.name}"
    model = f"{subject.name} under {short_name(task.policy)}"
    tqdm.write(f"{model}: {score.label} on {examples} (--max_examples is {cap:,})")
    return _Finding(inspection.values(), score, model, examples, int(task.last_scores["samples"]))


def _fit_head(subject: Subject) -> None:
    """A backbone has no score of its own, so it gets that of a linear probe."""
    from orthores.analysis.feature_scores import fit_probe  # scikit-learn is slow to import

    try:
        train = read_features(subject, "train", logits=False)
    except Unreadable as error:
        raise InputError(f"{subject.name} has no head, and none can be fitted: {error}") from error
    probe = fit_probe(train["features"], train["labels"], subject.summary.facts["num_classes"])
    for head in output_layers(subject.task.net):
        if head.weight.shape != probe.weight.shape or head.bias is None:
            raise InputError(f"{subject.name} ends in no plain linear layer; fine-tune it first")
        head.load_state_dict(probe.state_dict())
    count = len(train["labels"])
    tqdm.write(f"{subject.name} has no head, so a linear probe on {count:,} images stands in")
