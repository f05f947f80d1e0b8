"""What a sweep prints while its runs go on."""

import time

from tqdm import tqdm

from orthores.studies.plan import PlannedRun


class SweepConsole:
    """A line when a run starts or ends and, on a terminal, a bar."""

    def __init__(self, runs: list[PlannedRun]) -> None:
        self._total, self._ended = len(runs), 0
        self._started: dict[str, float] = {}
        self._awaited: set[str] = set()
        self._is_stopping = False
        layout = "{percentage:3.0f}%|{bar}| {n:.1f}/{total} runs [{elapsed}<{remaining}]"
        self._bar = tqdm(total=len(runs), bar_format=layout, disable=None, leave=False, smoothing=0)

    def start(self, run: PlannedRun, where: str = "", *, verb: str = "start") -> None:
        steps = run.result().steps
        self._started[run.name] = time.monotonic()
        self.say(f"{verb} {run.name}{where}" + (f", from step {steps}" if steps else ""))

    def wait_for(self, runs: list[PlannedRun]) -> None:
        for run in runs:
            if run.name not in self._awaited:
                self._awaited.add(run.name)
                self.say(f"wait for {run.name}, which another process is still running")

    def stop(self) -> None:
        self._is_stopping = True
        self.say("stopping: the runs are saving; Ctrl-C again kills them")

    def end(self, run: PlannedRun, exit_note: str = "") -> None:
        self._ended += 1
        result = run.result()
        if result.status == "done":
            score = result.deciding_score
            value = result.scores.get(score.name)
            outcome = "done" if value is None else f"done, {score.label} {score.format(value)}"
        elif result.status == "new" and self._is_stopping:
            outcome = f"stopped before it began ({exit_note})"
        elif result.status in ("new", "running"):
            outcome = f"failed ({exit_note or 'left no result'})"
        else:
            outcome = result.status
        took = tqdm.format_interval(time.monotonic() - self._started[run.name])
        self.say(f"[{self._ended}/{self._total}] {run.name}: {outcome} ({took})")

    def refresh(self, active: list[PlannedRun]) -> None:
        if not self._bar.disable:
            results = [run.result() for run in active]
            parts = sum(r.steps / r.total_steps for r in results if r.steps)
            self._bar.n = min(self._ended + parts, self._total)
            self._bar.refresh()

    def say(self, line: str) -> None:
        try:
            with tqdm.external_write_mode():
                print(line, flush=True)
        except OSError:  # the terminal has closed; the runs must still be seen to
            pass

    def close(self) -> None:
        self._bar.close()
