"""Runs as a SLURM job array, through submitit. A job out of time saves and is queued again."""

import getpass
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from orthores.config.reading import parse_yaml
from orthores.errors import InputError
from orthores.storage.files import checksum, write_text
from orthores.studies.console import SweepConsole
from orthores.studies.plan import PlannedRun
from orthores.studies.tethered import describe_exit, release, start

_DEFAULTS = {"name": "orthores", "timeout_min": 240, "stderr_to_stdout": True}
_UNPREFIXED = (*_DEFAULTS, "mem_gb", "cpus_per_task", "gpus_per_node")
_LISTS = ("setup", "teardown", "srun_args")
# All else is text. As YAML, the account 0123 would lose its zero, and [a|b] would become a list.
_NOT_TEXT = re.compile(
    r"(cpus|gpus)_per_\w+|num_gpus|timeout_min|mem_gb|signal_delay_s|array_parallelism"
    r"|max_num_timeout|exclusive|stderr_to_stdout|use_srun|additional_parameters"
)
# A control character ends an #SBATCH line, and sbatch drops a backslash.
_ALTERS_A_LINE = re.compile(r"[\x00-\x1f\\]")
_MAX_REQUEUES = 100
_POLL_SECONDS = {"slurm": 15.0, "local": 0.2}


class FitJob:
    """What a job runs. The run folder is the checkpoint, so a requeue repeats the command."""

    def __init__(self, command: list[str], log: Path) -> None:
        self.command, self.log = command, log
        self._process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        # SLURM may send submitit's warning to every process. Ignoring it is inherited.
        handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        self._process = start(self.command, self.log, os.environ)
        signal.signal(signal.SIGUSR2, handler)
        if code := _wait(self._process):  # so that SLURM's accounting and mail say FAILED
            raise RuntimeError(f"fit ended with {describe_exit(code)}; see {self.log}")

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        if self._process is not None:
            self._process.terminate()
            _wait(self._process)
        return DelayedSubmission(FitJob(self.command, self.log))


def _wait(process: subprocess.Popen[bytes]) -> int:
    """Popen.wait holds a lock that `checkpoint`, a signal handler, would wait for."""
    while process.returncode is None:
        pid, status = os.waitpid(process.pid, os.WNOHANG)
        if pid:
            process.returncode = os.waitstatus_to_exitcode(status)
        else:
            time.sleep(0.2)
    release(process)
    return process.returncode


def parse_resources(words: list[str]) -> dict[str, Any]:
    """`KEY=VALUE` words as submitit's parameters."""
    resources: dict[str, Any] = dict(_DEFAULTS)
    for word in words:
        key, equals, text = word.partition("=")
        key = key.removeprefix("slurm_").replace("-", "_")
        if not (key and equals and text):
            raise InputError(f"--slurm {word}: expected KEY=VALUE, such as partition=gpu")
        if key in ("nodes", "tasks_per_node", "ntasks_per_node"):
            raise InputError(f"--slurm {key}: each run is one task on one node")
        if key == "time":
            raise InputError("--slurm time: give the limit in minutes, as timeout_min")
        value = _resource_value(key, text)
        if key in _UNPREFIXED[1:] and not isinstance(value, int | float):
            raise InputError(f"--slurm {key}: expected a number, not {text!r}")
        if key not in _LISTS and any(map(_ALTERS_A_LINE.search, _texts(value))):
            raise InputError(
                f"--slurm {key}: a batch script cannot hold the line break, control character or "
                f"backslash in {text!r}"
            )
        resources[key if key in _UNPREFIXED else f"slurm_{key}"] = value
    if cores := resources.get("cpus_per_task"):  # srun does not inherit it on 22.05 and 23.02
        own = resources.get("slurm_srun_args", [])
        resources["slurm_srun_args"] = [f"--cpus-per-task={cores}", *own]
    return resources


def _resource_value(key: str, text: str) -> Any:
    if key in _LISTS and not text.startswith("["):
        return [text]
    if key in _LISTS or _NOT_TEXT.fullmatch(key):
        return parse_yaml(text, f"--slurm {key}")
    return text


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):
        return [text for pair in value.items() for part in pair for text in _texts(part)]
    return [value] if isinstance(value, str) else []


def _job_folder(out: Path) -> Path:
    """DIR/slurm, through a link if SLURM or submitit would read something into its path."""

    def is_plain(path: Path) -> bool:
        return "%" not in str(path) and not _ALTERS_A_LINE.search(str(path))

    folder = out.resolve() / "slurm"
    if is_plain(folder):
        return folder
    # Near the sweep, so that the nodes see it too.
    link = next(filter(is_plain, folder.parents)) / f".slurm-{checksum(os.fsencode(folder))}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(folder, target_is_directory=True)
    except OSError as error:
        raise InputError(
            f"--out {str(out)!r}: SLURM would misread a %, backslash or line break in it, and the "
            f"link {link} cannot be made ({error.strerror}); choose another folder"
        ) from error
    return link


def create_executor(out: Path, resources: dict[str, Any], *, cluster: str = "slurm") -> Any:
    try:
        import submitit
    except ImportError as error:
        raise InputError("--slurm needs submitit: pip install 'orthores[slurm]'") from error
    if cluster == "slurm" and not (shutil.which("sbatch") and shutil.which("srun")):
        raise InputError("--slurm: sbatch and srun are not on the PATH; run this on a login node")
    executor = submitit.AutoExecutor(
        _job_folder(out), cluster=cluster, slurm_max_num_timeout=_MAX_REQUEUES
    )
    try:
        executor.update_parameters(**resources)
    except (ValueError, NameError, AssertionError) as error:
        raise InputError(f"--slurm: {str(error).splitlines()[0]}") from error
    return executor


def run_on_cluster(
    runs: list[PlannedRun], executor: Any, *, program: Sequence[str], jobs: int | None
) -> int:
    """Submit the runs that are not queued yet, and wait. Returns SIGINT after Ctrl-C, or 0."""
    active = queued_jobs(runs) if executor.cluster == "slurm" else {}
    handles = _submit([run for run in runs if run.name not in active], executor, program, jobs)
    active |= {name: job.job_id for name, job in handles.items()}
    progress = SweepConsole(runs)
    for run in runs:
        news = "submit" if run.name in handles else "already queued:"
        progress.start(run, f" as job {active[run.name]}", verb=news)
    try:
        while active:
            time.sleep(_POLL_SECONDS[executor.cluster])
            if executor.cluster == "slurm":
                queue = _queue()
            else:
                queue = {job.job_id for job in handles.values() if not job.done(force_check=True)}
            for run in runs:
                if queue is not None and run.name in active and active[run.name] not in queue:
                    progress.end(run, f"see the log of job {active.pop(run.name)} in slurm/")
                    job_file(run.folder).unlink()
            progress.refresh([run for run in runs if run.name in active])
    except KeyboardInterrupt:
        arrays = " ".join(sorted({job.partition("_")[0] for job in active.values()}))
        progress.say(f"The jobs go on. To end them: scancel {arrays}")
        return signal.SIGINT
    finally:
        progress.close()
    return 0


def _submit(
    runs: list[PlannedRun], executor: Any, program: Sequence[str], jobs: int | None
) -> dict[str, Any]:
    from submitit.core.utils import FailedJobError

    if not runs:
        return {}
    if jobs:
        executor.update_parameters(slurm_array_parallelism=jobs)
    try:
        handles = executor.submit_array(
            [FitJob([*program, *r.command], r.log.resolve()) for r in runs]
        )
    except FailedJobError as error:
        raise InputError(f"SLURM refused the jobs: {error}") from error
    for run, job in zip(runs, handles, strict=True):
        job_file(run.folder).parent.mkdir(parents=True, exist_ok=True)
        write_text(job_file(run.folder), f"{job.job_id}\n")
    return {run.name: job for run, job in zip(runs, handles, strict=True)}


def queued_jobs(runs: list[PlannedRun]) -> dict[str, str]:
    """The job of each run that an earlier sweep submitted and SLURM still holds."""
    jobs = jobs_in_queue([run.folder for run in runs])
    if jobs is None:
        raise InputError("squeue does not answer, so earlier jobs may still be queued; try again")
    return {run.name: jobs[run.folder] for run in runs if run.folder in jobs}


def jobs_in_queue(folders: list[Path]) -> dict[Path, str] | None:
    """By run folder. None if some were submitted and SLURM does not answer."""
    files = {folder: job_file(folder) for folder in folders if job_file(folder).exists()}
    known = {folder: file.read_text(errors="replace").strip() for folder, file in files.items()}
    queue = _queue() if known else set()
    return None if queue is None else {f: job for f, job in known.items() if job in queue}


def job_file(folder: Path) -> Path:
    return folder.parent / f"{folder.name}.job"


def _queue() -> set[str] | None:
    # submitit asks sacct, which needs an accounting database that not every cluster has.
    command = ["squeue", "--all", "--noheader", "--array", "--format=%i", "-u", getpass.getuser()]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    return set(answer.stdout.split())
