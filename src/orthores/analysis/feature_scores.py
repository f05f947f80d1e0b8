"""Scores from features and logits: a k-NN, a linear probe, calibration and each class."""

from collections.abc import Iterator

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import recall_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.utils import gen_batches
from torchmetrics.functional.classification import binary_calibration_error

from orthores.formats.images.splits import stratified_order

NEIGHBOURS = 20
MAX_PROBE_EXAMPLES = 100_000  # the solver holds several numbers for each example and class
_CALIBRATION_BINS = 15
_PROBE_ITERATIONS = 10_000  # far more than it needs to converge
_CHUNK_ROWS = 1024


def knn_predictions(train: np.ndarray, labels: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Equal votes of the nearest by cosine. Both arrays of features are overwritten."""
    # Unit vectors are in the same order by distance, whose search needs no matrix of all pairs.
    for array in train, features:
        for rows in _chunks(array):
            normalize(array[rows], copy=False)
    knn = KNeighborsClassifier(NEIGHBOURS, algorithm="brute").fit(train, labels)
    return np.concatenate([knn.predict(features[rows]) for rows in _chunks(features)])


def fit_probe(train: np.ndarray, labels: np.ndarray, classes: int) -> torch.nn.Linear:
    """Logistic regression on standardised features, as one layer. `train` is overwritten."""
    if len(labels) > MAX_PROBE_EXAMPLES:
        chosen = np.sort(stratified_order(labels, 0, "probe")[0][:MAX_PROBE_EXAMPLES])
        train, labels = train[chosen], labels[chosen]
    scaler = StandardScaler(copy=False)
    for rows in _chunks(train):
        scaler.partial_fit(train[rows])
    probe = LogisticRegression(max_iter=_PROBE_ITERATIONS).fit(scaler.transform(train), labels)

    weight = np.zeros((classes, train.shape[1]))
    bias = np.full(classes, -1e9)  # a class without training examples is never predicted
    bias[probe.classes_] = 0
    fitted = probe.classes_[-len(probe.coef_) :]  # of two classes, only the second has a row
    weight[fitted] = probe.coef_ / scaler.scale_
    bias[fitted] = probe.intercept_ - weight[fitted] @ scaler.mean_
    layer = torch.nn.Linear(train.shape[1], classes, dtype=torch.float64).requires_grad_(False)
    layer.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    return layer


def probe_predictions(probe: torch.nn.Linear, features: np.ndarray) -> np.ndarray:
    chunks = torch.from_numpy(features).split(_CHUNK_ROWS)
    return torch.cat([probe(chunk.double()).argmax(1) for chunk in chunks]).numpy()


def calibration_error(logits: np.ndarray, labels: np.ndarray) -> float:
    """The expected gap between the top probability and the accuracy (Guo et al., 2017)."""
    chunks = torch.from_numpy(logits).split(_CHUNK_ROWS)
    confidence = torch.cat([chunk.double().softmax(1).amax(1) for chunk in chunks])
    confidence.clamp_(max=1 - 1e-12)  # torchmetrics would give certainty a bin of its own
    is_right = torch.from_numpy(logits.argmax(1) == labels).long()
    return binary_calibration_error(confidence, is_right, _CALIBRATION_BINS).item()


def accuracy(predictions: np.ndarray, labels: np.ndarray) -> float:
    return 100 * float(np.mean(predictions == labels))


def class_accuracies(predictions: np.ndarray, labels: np.ndarray) -> dict[int, float]:
    """For each class that has examples."""
    present = np.unique(labels)
    recalls = recall_score(labels, predictions, labels=present, average=None)
    return dict(zip(present.tolist(), (100 * recalls).tolist(), strict=True))


def _chunks(array: np.ndarray) -> Iterator[slice]:
    return gen_batches(len(array), _CHUNK_ROWS)
