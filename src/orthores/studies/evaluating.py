"""The scoring commands that a study asks for once its seeds are trained."""

from dataclasses import dataclass, replace

from orthores.errors import DamagedFile
from orthores.storage.evaluations import Evaluation, read_evaluation
from orthores.storage.run_folder import RunFolder, RunResult
from orthores.studies.plan import Plan, PlannedRun, changes
from orthores.studies.transfer import scored_checkpoint


@dataclass(frozen=True, kw_only=True)
class PlannedEvaluation(PlannedRun):
    """It is launched as a run is."""

    evaluation: Evaluation

    @property
    def name(self) -> str:
        return self.evaluation.path.relative_to(self.out).with_suffix("").as_posix()

    @property
    def command(self) -> list[str]:
        folder = self.evaluation.folder.checkpoints.resolve()
        return [*self.evaluation.words, f"--ckpt_path={folder / self.evaluation.checkpoint}.ckpt"]

    def result(self) -> RunResult:
        try:
            path = self.evaluation.path
            kept = read_evaluation(path) if path.exists() else None
        except DamagedFile:  # it is made again
            kept = None
        if not kept or kept["run_steps"] != self.evaluation.run_steps:
            return RunResult(self.folder, {"status": "new", "steps": 0})
        found = kept["findings"][0].as_result()
        return RunResult(self.folder, {"status": "done", "steps": 0, **found})


def evaluations(plan: Plan) -> list[PlannedRun]:
    """Of the checkpoint that each finished run's score stands for. Trials have none."""
    if not plan.study.evaluations:
        return []
    planned: list[PlannedRun] = []
    for run in plan.runs:
        if run.cell.is_trial or (result := run.result()).status != "done" or changes(run):
            continue
        folder = RunFolder(run.folder)
        checkpoint = scored_checkpoint(folder, plan.study.summary or result.deciding_score.summary)
        for words in plan.study.evaluations:
            one = Evaluation(folder, checkpoint.stem, words, result.steps)
            planned.append(PlannedEvaluation(**vars(replace(run, is_edited=False)), evaluation=one))
    return planned
