"""`features`: save a classifier's features for a split, and score them."""

import argparse
from pathlib import Path

import numpy as np

from orthores.analysis import feature_scores as measures
from orthores.analysis.features import Unreadable, read_features, training_size
from orthores.analysis.subjects import Subject, open_subject
from orthores.cli.arguments import Arguments
from orthores.cli.evaluate import finding_for
from orthores.cli.report import tolerate_any_text
from orthores.config.layers import Assignment, read_arguments
from orthores.errors import InputError
from orthores.exchange.sameness import require_function_of_checkpoint
from orthores.residual.site import advance
from orthores.residual.spec import short_name
from orthores.scores import Score
from orthores.storage.evaluations import BY_CLASS, Evaluation, Finding
from orthores.storage.files import atomic_file

_SCORES = (
    Score("acc1", "max", label="top-1 (%)", decimals=2),
    Score("knn_acc1", "max", label="k-NN top-1 (%)", decimals=2),
    Score("linear_acc1", "max", label="linear probe top-1 (%)", decimals=2),
    Score("ece", "min", label="calibration error"),
)


def check_arguments(args: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The command's own options, and the flags that choose the data."""
    parser = Arguments(
        "features",
        "Save a classifier's features, logits and labels. Score a k-NN, a linear probe, the "
        "calibration and each class. --data.* options, as for validate, choose other data.",
    )
    add = parser.add_argument
    add("--ckpt_path", required=True, help="a checkpoint, an export, hf/NAME or timm/NAME")
    add("--split", choices=("train", "val", "test"), default="val", help="(default: val)")
    add("--out", type=Path, help="an .npz file (default: in the run's evaluations folder)")
    return parser.parse_known_args(args)


def main(args: list[str]) -> int:
    options, flags = check_arguments(args)
    split, given = options.split, read_arguments(flags)
    evaluation = Evaluation.of(Path(options.ckpt_path), "features", args)
    out = _output_file(options.out, evaluation)
    subject = open_subject(options.ckpt_path, given, "features", stage_of(split))
    if checkpoint := subject.checkpoint:
        subject.task.net.load_state_dict(checkpoint.weights)
        advance(subject.task.net, **checkpoint.progress)  # averaged weights have stale gates
        require_function_of_checkpoint(subject.task.net, checkpoint)

    tolerate_any_text()
    print(f"{subject.name} under {short_name(subject.task.policy)}, on {subject.config.data.name}")
    for note in subject.summary.notes:
        print(note)
    _save(subject, split, out)
    if split == "train":
        print("The training split gets no scores, since the model has seen it.")
        return 0
    findings = _score(subject, given, split, out)
    whole, *by_class = findings
    shown = {score.label: one.values[score.name] for one in by_class for score in one.scores}
    shown |= {score.name: whole.values[score.name] for score in whole.scores}
    width = max(map(len, shown), default=0)
    for name, value in shown.items():
        print(f"{name:<{width}} {value:.6f}")
    if evaluation and whole.scores:
        evaluation.keep(findings)
    return 0


def stage_of(split: str) -> str:
    return "test" if split == "test" else "validate"


def _output_file(named: Path | None, evaluation: Evaluation | None) -> Path:
    """It is checked before the work that would be lost."""
    out = named.expanduser() if named else evaluation and evaluation.path.with_suffix(".npz")
    if not out or out.suffix != ".npz" or out.is_dir():
        raise InputError("--out: name an .npz file")
    out.parent.mkdir(parents=True, exist_ok=True)
    return out


def _save(subject: Subject, split: str, out: Path) -> None:
    arrays = read_features(subject, split, logits=subject.has_head)
    if classes := getattr(subject.data, "classes", None):
        arrays["classes"] = np.array(classes, dtype=str)
    if split != "train":
        try:
            _say_cost(training_size(subject), arrays["features"].shape[1])
            train = read_features(subject, "train", logits=False)
            arrays |= {f"train_{name}": array for name, array in train.items()}
        except Unreadable as error:
            print(f"There is no k-NN and no linear probe, since {error}.")
    with atomic_file(out) as file:
        np.savez(file, allow_pickle=False, **arrays)
    print(f"Saved {', '.join(f'{name} {list(a.shape)}' for name, a in arrays.items())} to {out}")


def _say_cost(count: int, width: int) -> None:
    most = measures.MAX_PROBE_EXAMPLES
    fitted = f"{most:,} of them, stratified by class" if count > most else "all of them"
    print(
        f"The k-NN searches {count:,} training examples, whose features take "
        f"{4 * count * width / 1e6:,.0f} MB. The probe is fitted on {fitted}.",
        flush=True,
    )


def _score(subject: Subject, given: list[Assignment], split: str, path: Path) -> list[Finding]:
    """Each score reads its own copy of the saved arrays, and may overwrite that."""
    by_class: dict[Score, float] = {}
    with np.load(path) as saved:
        labels = saved["labels"]
        values = _fitted_scores(saved, labels) if "train_labels" in saved else {}
        if subject.has_head and subject.data.has_same_targets(subject.memory):
            logits = saved["logits"]
            values["acc1"] = measures.accuracy(logits.argmax(1), labels)
            values["ece"] = measures.calibration_error(logits, labels)
            names = saved.get("classes", np.arange(logits.shape[1])).tolist()
            for label, value in measures.class_accuracies(logits.argmax(1), labels).items():
                title = f"class {names[label]!r} (%)"
                by_class[Score(f"class_{label}", "max", label=title, decimals=2)] = value
        else:
            print("The model's head was not trained on these classes, so it gets no scores.")
    scores = tuple(score for score in _SCORES if score.name in values)
    values["samples"] = len(labels)
    whole = finding_for(f"features/{split}", subject.config, given, subject.summary, scores, values)
    of_classes = {score.name: value for score, value in by_class.items()}
    classes = Finding(whole.name + BY_CLASS, whole.basis, (*by_class,), of_classes)
    return [whole, classes] if by_class else [whole]


def _fitted_scores(saved: np.lib.npyio.NpzFile, labels: np.ndarray) -> dict[str, float]:
    known = saved["train_labels"]
    if len(known) < measures.NEIGHBOURS or known.min() == known.max():
        print(
            f"The k-NN and the probe need {measures.NEIGHBOURS} training examples of two classes."
        )
        return {}
    votes = measures.knn_predictions(saved["train_features"], known, saved["features"])
    probe = measures.fit_probe(saved["train_features"], known, known.max() + 1)
    probed = measures.probe_predictions(probe, saved["features"])
    return {
        "knn_acc1": measures.accuracy(votes, labels),
        "linear_acc1": measures.accuracy(probed, labels),
    }
