"""The launchers with real processes, and a stand-in for fit that starts at once."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from orthores.cli import sweep
from orthores.config.identity import Settings
from orthores.data import batch_loader
from orthores.errors import InputError
from orthores.storage.run_folder import RunFolder
from orthores.studies import local, slurm
from orthores.studies.plan import CheckedRun, plan_sweep
from orthores.studies.study import read_study

STAND_IN = """
import json, os, pathlib, signal, sys, time
folder = pathlib.Path(sys.argv[sys.argv.index("--run_dir") + 1])
folder.mkdir(parents=True, exist_ok=True)
arm = folder.parent.name

def leave(status, code):
    env = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
    result = {"format_version": 1, "status": status, "steps": 1, "val_acc1": 50.0, **env}
    (folder / "partial").write_text(json.dumps(result))
    (folder / "partial").replace(folder / "result.json")
    sys.exit(code)

if arm == "crash":
    sys.exit("no luck")
if arm == "starting":
    (folder / "ready").write_text("\\n")
    time.sleep(60)
if arm == "stuck":
    signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getppid(), signal.SIGINT))
    (folder / "ready").write_text("\\n")
    time.sleep(60)
if arm == "slow" and not (folder / "result.json").exists():
    signal.signal(signal.SIGTERM, lambda *_: leave("interrupted", 143))
    (folder / "ready").write_text(f"{os.getppid()} {os.getpid()}\\n")
    time.sleep(60)
    sys.exit(1)
leave("done", 0)
"""
PROGRAM = [sys.executable, "-c", STAND_IN]


def run_locally(runs, **options):
    with local.idle_workers() as idle:
        return local.run_locally(runs, idle=idle, **options)


@pytest.fixture
def plan(tmp_path):
    def plan(*arms, devices=1):
        lines = [f"  {arm}: {{model.width: {index}}}\n" for index, arm in enumerate(arms)]
        (tmp_path / "study.yaml").write_text("arms:\n" + "".join(lines))
        return plan_sweep(
            read_study(tmp_path / "study.yaml"),
            tmp_path / "out",
            lambda args: CheckedRun(Settings({"args": args, "plan.world_size": devices})),
        )

    return plan


def when_ready(run, action):
    def wait():
        ready, deadline = run.folder / "ready", time.monotonic() + 60
        while time.monotonic() < deadline:
            if ready.exists() and ready.read_text().endswith("\n"):
                action(*map(int, ready.read_text().split()))
                return
            time.sleep(0.02)

    threading.Thread(target=wait, daemon=True).start()


def test_one_failure_does_not_stop_the_rest(plan, capsys, monkeypatch):
    planned = plan("crash", "fine")
    assert run_locally(planned.runs, program=PROGRAM, jobs=None, gpus=[]) == 0
    assert [run.result().status for run in planned.runs] == ["new", "done"]
    monkeypatch.setattr(sweep, "report_on", lambda folder: None)
    assert sweep._conclude(planned) == 1
    printed = capsys.readouterr()
    assert "[1/2] crash/seed_0: failed (exit status 1)" in printed.out
    assert "crash/seed_0: failed: no luck" in printed.err and "fine" not in printed.err


@pytest.mark.parametrize(
    ("devices", "jobs", "shares"),
    [(1, None, ["4", "5", "6", "7"]), (2, None, ["4,5", "6,7"]), (2, 3, ["4,5", "6,7", "4,5"])],
)
def test_jobs_spread_over_the_gpus_and_cores(plan, monkeypatch, devices, jobs, shares):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(local, "usable_cores", lambda: 24)
    runs = plan(*"abcd"[: len(shares)], devices=devices).runs
    run_locally(runs, program=PROGRAM, jobs=jobs, gpus=["4", "5", "6", "7"])
    assert [run.result().entries["CUDA_VISIBLE_DEVICES"] for run in runs] == shares
    assert {run.result().entries["OMP_NUM_THREADS"] for run in runs} == {
        str(24 // devices // len(shares))
    }


def test_jobs_share_a_containers_quota_and_not_its_hosts_cores(plan, monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128), raising=False)
    monkeypatch.setattr(batch_loader, "_CPU_QUOTA", tmp_path / "cpu.max")
    (tmp_path / "cpu.max").write_text("800000 100000\n")
    runs = plan("a", "b").runs
    run_locally(runs, program=PROGRAM, jobs=2, gpus=[])
    assert [run.result().entries["OMP_NUM_THREADS"] for run in runs] == ["4", "4"]


def test_ctrl_c_saves_the_running_and_starts_no_more(plan):
    slow, waiting = plan("slow", "waiting").runs
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        when_ready(slow, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        assert run_locally([slow, waiting], program=PROGRAM, jobs=1, gpus=[]) == signal.SIGINT
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (slow.result().status, waiting.result().status) == ("interrupted", "new")


def test_a_run_that_is_stopped_while_it_starts_has_not_failed(plan, capsys):
    (starting,) = plan("starting").runs
    when_ready(starting, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert run_locally([starting], program=PROGRAM, jobs=1, gpus=[]) == signal.SIGTERM
    assert "starting/seed_0: stopped before it began" in capsys.readouterr().out


def test_a_second_ctrl_c_kills(plan, capsys):
    (stuck,) = plan("stuck").runs  # answers the request to stop with another Ctrl-C
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        when_ready(stuck, lambda: os.kill(os.getpid(), signal.SIGINT))
        run_locally([stuck], program=PROGRAM, jobs=1, gpus=[])
    finally:
        signal.signal(signal.SIGINT, handler)
    assert "killed by SIGKILL" in capsys.readouterr().out


def test_a_job_out_of_time_saves_and_is_requeued(plan):
    planned = plan("slow", "crash")
    slow, crash = planned.runs
    resources = slurm.parse_resources(["timeout_min=5", "partition=gpu"])
    executor = slurm.create_executor(planned.out, resources, cluster="local")
    # As SLURM does, warn every process of the job. The stand-in finishes only after a save.
    when_ready(slow, lambda job, fit: [os.kill(pid, signal.SIGUSR2) for pid in (fit, job)])
    assert slurm.run_on_cluster(planned.runs, executor, program=PROGRAM, jobs=None) == 0
    assert (slow.result().status, crash.result().status) == ("done", "new")


def test_a_job_fails_when_its_fit_does(tmp_path):
    job = slurm.FitJob([sys.executable, "-c", "raise SystemExit(3)"], tmp_path / "log")
    with pytest.raises(RuntimeError, match="fit ended with exit status 3"):
        job()


def test_runs_still_in_the_queue_are_recognised(plan, monkeypatch):
    queued, ended, new = runs = plan("queued", "ended", "new").runs
    for run, job in (queued, "7_0"), (ended, "7_1"):
        run.folder.parent.mkdir(parents=True)
        run.folder.with_suffix(".job").write_text(f"{job}\n")
    monkeypatch.setattr(slurm, "_queue", lambda: {"7_0", "9"})
    assert slurm.queued_jobs(runs) == {"queued/seed_0": "7_0"}
    monkeypatch.setattr(slurm, "_queue", lambda: None)
    with pytest.raises(InputError, match="squeue does not answer"):
        slurm.queued_jobs(runs)
    assert slurm.queued_jobs([new]) == {}


def test_resources():
    found = slurm.parse_resources(["gpus_per_node=2", "mail-user=a@b", "setup=[module load cuda]"])
    assert found == {
        "name": "orthores",
        "timeout_min": 240,
        "stderr_to_stdout": True,
        "gpus_per_node": 2,
        "slurm_mail_user": "a@b",
        "slurm_setup": ["module load cuda"],
    }


def test_resources_reach_the_job_script_as_typed():
    from submitit.slurm.slurm import _make_sbatch_string

    found = slurm.parse_resources(["setup=module load cuda", "account=0123", "constraint=[a|b]"])
    options = {key[6:]: value for key, value in found.items() if key.startswith("slurm_")}
    script = _make_sbatch_string("true", "logs", **options).splitlines()
    assert {"module load cuda", "#SBATCH --account=0123"} <= set(script)
    assert "#SBATCH --constraint='[a|b]'" in script


def test_srun_is_given_the_jobs_cores(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda program: program)
    resources = slurm.parse_resources(["srun_args=--cpu-bind=cores", "cpus_per_task=12"])
    executor = slurm.create_executor(tmp_path, resources)
    script = executor._executor._make_submission_file_text("true", "").splitlines()
    (srun,) = (line.split() for line in script if line.startswith("srun "))
    assert "#SBATCH --cpus-per-task=12" in script
    assert {"--cpus-per-task=12", "--cpu-bind=cores"} <= set(srun)


def test_arms_may_differ_in_their_data_alone_before_it_is_opened(tmp_path):
    (tmp_path / "study.yaml").write_text("arms: {a: {data.root: pets}, b: {data.root: flowers}}")

    def planned(*overrides):
        study = read_study(tmp_path / "study.yaml")
        checker = sweep.Checker(here=False, tries_data=False)
        return plan_sweep(
            study,
            tmp_path,
            checker.check,
            overrides=["--data.name", "folder", *overrides],
        )

    assert (len(planned().runs), planned().warnings) == (2, [])
    with pytest.raises(InputError, match="would overrule what a stands for"):
        planned("--data.root", "birds")


def test_the_last_run_of_a_sweep_gets_the_threads_of_the_others(plan, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(local, "usable_cores", lambda: 24)
    new, begun = plan("new", "begun").runs
    folder = RunFolder(begun.folder)
    folder.checkpoints.mkdir(parents=True)
    folder.last.touch()
    folder.add_launch({"hardware": {"threads": 3}})
    for run in new, begun:
        run_locally([run], program=PROGRAM, jobs=2, gpus=[])
    assert [run.result().entries["OMP_NUM_THREADS"] for run in (new, begun)] == ["12", "3"]


def test_a_run_that_is_still_live_is_waited_for(plan, capsys, monkeypatch):
    (run,) = plan("live").runs
    code = (
        "import sys; from orthores.storage.run_folder import RunFolder\n"
        "with RunFolder(sys.argv[1]).locked(): print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    polls, collect = [], local._collect
    with subprocess.Popen([sys.executable, "-c", code, run.folder], **pipes) as owner:
        owner.stdout.readline()

        def poll(active, *others):
            polls.append(len(active))
            if len(polls) == 2:
                owner.stdin.close()
            collect(active, *others)

        monkeypatch.setattr(local, "_collect", poll)
        run_locally([run], program=PROGRAM, jobs=1, gpus=[])
    assert polls[:2] == [0, 0] and run.result().status == "done"
    assert capsys.readouterr().out.count("wait for live/seed_0") == 1


@pytest.mark.parametrize("name", ["100%j", "a\n#SBATCH --account=other", "a\\b"])
def test_any_folder_name_stays_out_of_the_batch_script(tmp_path, monkeypatch, name):
    monkeypatch.setattr("shutil.which", lambda program: program)
    resources = slurm.parse_resources(["name=%j #1: a", "comment=50%"])
    executor = slurm.create_executor(tmp_path / name, resources)
    assert executor.folder.resolve() == tmp_path / name / "slurm"
    script = executor._executor._make_submission_file_text("true", "")
    assert name not in script and f"--output={executor.folder}/%j_0_log.out\n" in script
    assert {"#SBATCH --job-name='%j #1: a'", "#SBATCH --comment=50%"} <= set(script.splitlines())


@pytest.mark.parametrize(
    "word", ["comment=a\nb", "partition=a\rb", r'additional_parameters={hint: "a\nb"}', "qos=a\\b"]
)
def test_a_value_cannot_add_a_line_to_the_batch_script(word):
    with pytest.raises(InputError, match="a batch script cannot hold"):
        slurm.parse_resources([word])
