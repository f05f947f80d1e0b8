"""`sweep STUDY.yaml --out DIR`: train a study's runs, then write its report."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from orthores.analysis.features import labels_of
from orthores.cli import estimate, lm_eval
from orthores.cli.arguments import Arguments
from orthores.cli.report import report_on, tolerate_any_text
from orthores.config.identity import OF_THE_DATA, OF_THE_DEVICES
from orthores.config.layers import read_arguments
from orthores.errors import InputError
from orthores.formats.cache import file_digest
from orthores.formats.download import NotDownloaded
from orthores.residual.site import policy_parameters
from orthores.runs.configuring import read_config
from orthores.runs.dependencies import Dependencies
from orthores.runs.experiment import Experiment, build_experiment
from orthores.runs.scoring import rehearse_scoring
from orthores.storage.sweep_file import SWEEP_FILE
from orthores.studies import slurm
from orthores.studies.evaluating import evaluations
from orthores.studies.frozen import FrozenCode
from orthores.studies.local import default_jobs, idle_workers, run_locally, visible_gpus
from orthores.studies.manifest import other_parts, write_manifest
from orthores.studies.plan import CheckedRun, Plan, PlannedRun, plan_sweep
from orthores.studies.study import parse_seeds, read_study
from orthores.studies.tuning import tunings, with_best_runs
from orthores.studies.versions import Versions
from orthores.training.task import training_flops

_OWN_FLAGS = ("out", "jobs", "only", "seeds", "dry_run", "dry-run", "time_steps", "slurm", "help")


def main(argv: list[str]) -> int:
    own, overrides = split_overrides(argv)
    return sweep(_parser().parse_args(own), overrides)


def sweep(options: Namespace, overrides: list[str]) -> int:
    """`options` are those of `add_options` and the study, and `overrides` are flags of fit."""
    tolerate_any_text()
    study = read_study(options.study)
    out = (options.out or Path("runs") / study.path.stem).expanduser()
    if options.jobs is not None and options.jobs < 1:
        raise InputError(f"--jobs must be 1 or more, not {options.jobs}")
    if out.is_file() or (out / "result.json").exists():
        raise InputError(f"--out {out} is a file or a single run; a sweep needs its own folder")
    on_cluster = options.slurm is not None
    resources = slurm.parse_resources(options.slurm or [])

    if options.time_steps is not None and not (options.dry_run and options.time_steps > 1):
        raise InputError("--time_steps goes with --dry_run, and needs 2 steps or more")
    checker = Checker(
        here=not (options.dry_run or on_cluster),
        tries_data=(out / SWEEP_FILE).exists() or options.dry_run,
        counts_flops=options.dry_run,
    )
    plan = plan_sweep(
        study,
        out,
        checker.check,
        overrides=overrides,
        only=options.only,
        seeds=options.seeds and parse_seeds(options.seeds, "--seeds"),
    )
    code = FrozenCode.as_it_stands(checker.own_modules)
    versions = Versions(code.source, file_digest)
    plan = with_best_runs(replace(plan, versions=versions))
    outdated = versions.outdated(out, other_parts(plan), plan.runs[0].checked.new_if_edited)
    _check_evaluations(plan, load_data=checker.here)
    for warning in plan.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    finished = sum(run.result().has_ended for run in plan.runs)
    total = len(plan.runs) + len(plan.seeds) * sum(not arm.best for arm in tunings(plan))
    print(f"{study.title}: {finished} of {total} runs finished, in {out}", flush=True)
    if options.dry_run:
        estimate.print_commands(plan)
        if checker.missing and not on_cluster:  # whose jobs may see other disks
            raise InputError("\n".join(checker.missing))
        estimate.print_totals(plan, options.time_steps)
        return 0

    executor = slurm.create_executor(out, resources) if on_cluster else None
    with _lock(out), code.written_in(out) as program, idle_workers() as idle:
        if executor:
            launch = partial(slurm.run_on_cluster, executor=executor, jobs=options.jobs)
        else:
            gpus = visible_gpus()
            jobs = options.jobs or default_jobs(plan.runs, gpus)
            launch = partial(run_locally, jobs=jobs, gpus=gpus, idle=idle)
        if stopped_by := _train(plan, partial(launch, program=program), outdated):
            print("Stopped. The same command continues the sweep.")
            return 128 + stopped_by
        return _conclude(with_best_runs(plan))


class Checker:
    """Builds each run as `fit` would, without its weights.

    Args:
        here: Whether the runs will train on this machine. A login node has neither their devices
            nor, always, their data.
        tries_data: Whether to open the data all the same, where it can be reached.

    Attributes:
        missing: What is wrong with each data set or file of weights that could not be opened.
    """

    def __init__(self, *, here: bool, tries_data: bool, counts_flops: bool = False) -> None:
        self.here, self._tries_data, self._counts_flops = here, tries_data, counts_flops
        self.own_modules: set[str] = set()  # those that any run has imported
        self.missing: dict[str, None] = {}

    def check(self, args: list[str]) -> CheckedRun:
        imported_before = frozenset(sys.modules)
        experiment, has_data = self._build(args)
        self.own_modules.update(Dependencies(experiment, imported_before).source.digests)
        config, unknown = experiment.config, [] if has_data else [*OF_THE_DATA]
        if not self.here:
            unknown += OF_THE_DEVICES
        is_auto = {"trainer.precision"} if config.trainer.precision == "auto" else ()
        unknown = [key for key in unknown if key in is_auto or not config.sets(key)]
        for key in "init_from", "model.pretrained":
            file = experiment.settings.get(key)
            if isinstance(file, str) and not Path(file).expanduser().exists():
                self.missing[f"{key}: {file}: no such file"] = None
        return CheckedRun(
            experiment.settings,
            experiment.data_root,
            config.new_if_edited,
            (*unknown,),
            experiment.summary.basis,
            experiment.length.steps,
            _step_flops(experiment) if self._counts_flops else None,
            has_rule_parameters=bool(policy_parameters(experiment.task.net)),
        )

    def _build(self, args: list[str]) -> tuple[Experiment, bool]:
        config = read_config(read_arguments(args))
        if self._tries_data and not self.here:
            try:
                return build_experiment(config.without_downloads(), weights=False), True
            except InputError as error:  # perhaps only the jobs can reach the data
                if not (isinstance(error, NotDownloaded) and config.data.options["download"]):
                    self.missing[str(error)] = None
        return build_experiment(config, open_data=self.here, weights=False), self.here


def _step_flops(experiment: Experiment) -> int | None:
    with suppress(Exception):  # as in a run, whose network need not suit the count
        flops = training_flops(experiment.task, experiment.summary.example_batch)
        return flops * experiment.plan.global_batch
    return None


def _train(plan: Plan, launch: Callable[[list[PlannedRun]], int], outdated: set[str]) -> int:
    """Launch each unfinished run once, also those that tuning adds. Returns a signal, or 0."""
    launched: set[str] = set()
    while True:
        write_manifest(plan, outdated)
        if not (pending := _pending(plan.runs, launched) or _pending(evaluations(plan), launched)):
            return 0
        if stopped_by := launch(pending):
            return stopped_by
        launched |= {run.name for run in pending}
        plan = with_best_runs(plan)
        for arm in tunings(plan):
            if arm.best and any(trial in pending for trial in arm.trials):
                print(f"best: {arm.cell.label}", *arm.warnings(), sep="\n  ", flush=True)


def _pending(runs: list[PlannedRun], launched: set[str]) -> list[PlannedRun]:
    waiting = (run for run in runs if run.name not in launched)
    return [run for run in waiting if run.is_edited or not run.result().has_ended]


def _check_evaluations(plan: Plan, load_data: bool) -> None:
    """Now, since a missing test split would mean training again."""
    names = {words: f"test.{name}" for name, words in plan.study.test_sets.items()}
    for run in {run.cell.name: run for run in plan.runs}.values():
        for words in plan.study.evaluations:
            try:
                _check_evaluation(run, *words, load_data=load_data)
            except InputError as error:
                where = f"{plan.study.path}: {names.get(words, words[0])}"
                raise InputError(f"{where}: {error}") from error


def _check_evaluation(run: PlannedRun, command: str, *words: str, load_data: bool) -> None:
    flags, stage = list(words), "test"
    if command == "lm-eval":
        lm_eval.check_arguments([*flags, "--ckpt_path=later"])
        return
    if command == "features":
        from orthores.cli import features  # scikit-learn takes a second to import

        options, flags = features.check_arguments([*flags, "--ckpt_path=later"])
        stage = features.stage_of(options.split)
        if options.split == "train":
            raise InputError("split: the training split gets no scores; choose val or test")
    read_config(read_arguments([*run.args, *flags]))
    if load_data:
        experiment = build_experiment(read_config(read_arguments(run.args)), weights=False)
        if command == "features":
            labels_of(experiment.summary.example_batch)
        rehearse_scoring(experiment, read_arguments(flags), stage, for_probe=command == "features")


def _parser() -> Arguments:
    parser = Arguments(
        "sweep",
        "Train every run of a study and write its report. The same command skips what is done and "
        "resumes the rest. Any other flag goes to every run's fit, as in --trainer.max_epochs 2.",
    )
    parser.add_argument("study", help="a study file, such as configs/studies/quickstart.yaml")
    add_options(parser, out="runs/STUDY", jobs="what the GPUs hold, or 1")
    return parser


def add_options(parser: Arguments, *, out: str, jobs: str) -> None:
    """`out` and `jobs` describe those two defaults."""
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help=f"the sweep's folder (default: {out})")
    add("--jobs", type=int, metavar="N", help=f"runs at a time (default: {jobs})")
    add("--seeds", type=int, nargs="+", metavar="SEED", help="use these seeds instead")
    add(
        "--only",
        action="append",
        default=[],
        metavar="PATTERN",
        help="only the arms whose name matches, such as 'cifar10/*'; may be repeated",
    )
    add("--dry_run", "--dry-run", action="store_true", help="check and total the runs")
    add("--time_steps", type=int, metavar="N", help="with --dry_run, time N steps of each arm")
    add(
        "--slurm",
        nargs="*",
        action="extend",
        metavar="KEY=VALUE",
        help="submit to SLURM, with resources such as partition=gpu gpus_per_node=1",
    )


def split_overrides(argv: list[str], *more_flags: str) -> tuple[list[str], list[str]]:
    """argparse would take an unknown flag's value for the study file."""
    own: list[str] = []
    overrides: list[str] = []
    words = iter(argv)
    for word in words:
        flag, equals, value = word.partition("=")
        if not word.startswith("--") or flag[2:] in (*_OWN_FLAGS, *more_flags):
            own.append(word)
            continue
        if not equals and (value := next(words, "--")).startswith("--"):
            raise InputError(
                f"{flag} is not an option of sweep, and as a flag of fit needs a value"
            )
        overrides += [flag, value]
    return own, overrides


@contextmanager
def _lock(out: Path) -> Iterator[None]:
    lock = FileLock(out / ".sweep.lock", timeout=0)
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(f"{out}: another sweep is running in this folder") from error
    except OSError as error:
        raise InputError(f"--out {out}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()


def _problem(run: PlannedRun) -> str | None:
    result = run.result()
    if result.status == "done" and not run.is_edited:
        return None
    if result.status == "diverged" and run.cell.is_trial:
        return None  # that is a finding
    status = result.status if result.status not in ("new", "running") else "failed"
    lines = (result.error or _log_tail(run)).strip().splitlines()
    # Where fit advises another folder, a sweep's flag for it is --out.
    return f"{status}: {lines[-1].replace('--run_dir', '--out')}" if lines else status


def _log_tail(run: PlannedRun) -> str:
    if not run.log.exists():
        return ""
    with run.log.open("rb") as file:
        file.seek(max(0, run.log.stat().st_size - 1000))
        return file.read().decode(errors="replace")


def _conclude(plan: Plan) -> int:
    runs = [*plan.runs, *evaluations(plan)]
    problems = [(r, text) for r in runs if (text := _problem(r))]
    if problems:
        print(f"{len(problems)} of {len(runs)} runs gave no result:", file=sys.stderr)
    for run, text in problems:
        print(f"  {run.name}: {text}\n    log: {run.log}", file=sys.stderr)

    report_on(plan.out)
    return 1 if problems or any(not arm.best for arm in tunings(plan)) else 0
