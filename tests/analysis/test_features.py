"""`features` against NumPy and scikit-learn, from the arrays that it saves."""

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import orthores
from orthores.analysis import feature_scores
from orthores.data import create_datamodule
from tests.commands import RESNET, fit, last, output, result_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """BatchNorm and augmentation would both show in features that were taken as in training."""
    folder = tmp_path_factory.mktemp("features") / "run"
    more = ["--data.subset=200", "--data.val_subset=120", "--data.augment.flip=true"]
    fit(folder, *RESNET, *more, "--optimizer.lr=0.03")
    return folder


def features(capsys, run, out, *flags):
    said = output(capsys, "features", f"--ckpt_path={last(run)}", f"--out={out}", *flags)
    rows = [line.rpartition(" ") for line in said.splitlines()]
    scores = {name.strip(): float(value) for name, _, value in rows if value[-1:].isdigit()}
    return scores, dict(np.load(out)), said


def test_each_score_follows_from_the_saved_arrays(run, tmp_path, capsys):
    scores, saved, _ = features(capsys, run, tmp_path / "val.npz")
    labels, known = saved["labels"], saved["train_labels"]
    ours, theirs = saved["features"].astype(float), saved["train_features"].astype(float)

    cosines = ours @ (theirs / np.linalg.norm(theirs, axis=1, keepdims=True)).T
    votes = [np.bincount(known[row]).argmax() for row in np.argsort(-cosines)[:, :20]]
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(theirs, known)
    probabilities = softmax(saved["logits"].astype(float), axis=1)
    confidence, is_right = probabilities.max(1), probabilities.argmax(1) == labels
    gaps = np.bincount((confidence * 15).astype(int), weights=confidence - is_right)
    expected = {
        "acc1": result_of(run)["val_acc1"],
        "knn_acc1": 100 * np.mean(votes == labels),
        "linear_acc1": 100 * probe.score(ours, labels),
        "ece": np.abs(gaps).sum() / len(labels),
        **{f"class '{k}' (%)": 100 * is_right[labels == k].mean() for k in range(10)},
    }
    assert scores == pytest.approx(expected, abs=1e-4)
    assert len({scores[name] for name in ("acc1", "knn_acc1", "linear_acc1")}) == 3


def test_training_features_are_the_heads_input_without_augmentation(run, tmp_path, capsys):
    scores, saved, _ = features(capsys, run, tmp_path / "train.npz", "--split=train")
    data, net = create_datamodule("digits", subset=200), orthores.load(last(run))
    data.setup("fit")
    split = data._split("train")
    pixels = (split.images.pixels[split.rows] / 255 - data.mean[0]) / data.std[0]
    with torch.no_grad():
        expected = net(torch.tensor(pixels).float())
        from_features = net.get_classifier()(torch.tensor(saved["features"]))
    for logits in saved["logits"], from_features:
        np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert (saved["labels"] == split.labels).all() and not scores


def test_a_probe_takes_other_classes_and_no_copy_of_its_own_images(run, tmp_path, capsys):
    labels = np.array(["dark", "light"] * 21)
    pixels = np.random.default_rng(0).integers(100, size=(42, 8, 8), dtype="uint8")
    pixels[1::2] += 150
    splits = {"x_train": pixels[:30], "y_train": labels[:30]}
    np.savez(tmp_path / "set.npz", **splits, x_val=pixels[28:], y_val=labels[28:])
    flags = "--data.name=folder", f"--data.root={tmp_path}/set.npz"
    scores, saved, _ = features(capsys, run, tmp_path / "other.npz", *flags)
    assert scores == {"knn_acc1": 100, "linear_acc1": 100}
    assert len(saved["labels"]) == 12 and saved["classes"].tolist() == ["dark", "light"]


def test_a_large_training_split_is_sampled_for_the_probe(monkeypatch):
    monkeypatch.setattr(feature_scores, "MAX_PROBE_EXAMPLES", 30)
    fitted, real = [], LogisticRegression.fit
    monkeypatch.setattr(LogisticRegression, "fit", lambda *a: fitted.append(a[2]) or real(*a))
    labels = np.repeat([0, 2, 3], 40)  # sorted, as class folders are, and without class 1
    train = np.eye(4, dtype="float32")[labels]
    probe = feature_scores.fit_probe(train.copy(), labels, 4)
    assert np.bincount(fitted[0]).tolist() == [10, 0, 10, 10]
    assert (feature_scores.probe_predictions(probe, train) == labels).all()


class Unnamed(nn.Module):
    """Its head is not the last layer to be defined, and it has no `get_classifier`."""

    def __init__(self, num_classes: int):
        super().__init__()
        self.head, self.layer = nn.Linear(6, num_classes), nn.Linear(6, 6)

    def forward(self, x):
        return self.head(x + self.layer(x).relu())


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, label = super().__getitem__(index)
        return x + torch.randn(6), label


class Points(LightningDataModule):
    num_classes = 3

    def __init__(self, jitter: bool = False):
        super().__init__()
        self.x, self.kind = torch.randn(60, 6), Jittered if jitter else TensorDataset

    def train_dataloader(self):
        examples = self.kind(self.x[:45], self.x[:45, :3].argmax(1))
        return DataLoader(examples, 8, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.x[45:], self.x[45:, :3].argmax(1)), 8)


def test_a_network_and_loaders_of_your_own(tmp_path, capsys):
    own = f"--model.arch={__name__}.Unnamed", f"--data.name={__name__}.Points"
    fit(tmp_path / "run", *own, "--trainer.max_epochs=1", "--trainer.accelerator=cpu")
    scores, saved, _ = features(capsys, tmp_path / "run", tmp_path / "a.npz")
    head = orthores.load(last(tmp_path / "run")).head
    np.testing.assert_allclose(
        head(torch.tensor(saved["features"])).detach(), saved["logits"], 1e-5
    )
    assert len(saved["train_labels"]) == 45 and "knn_acc1" in scores

    scores, _, said = features(capsys, tmp_path / "run", tmp_path / "b.npz", "--data.jitter=true")
    assert "augments its examples" in said and "knn_acc1" not in scores and "ece" in scores


def test_tf32_is_off_during_an_analysis_and_only_then(run, tmp_path, capsys):
    seen = set()

    def note(module, args):
        if isinstance(module, nn.Conv2d) and len(args[0]) == 5:
            seen.add(torch.backends.cudnn.allow_tf32)

    with nn.modules.module.register_module_forward_pre_hook(note):
        features(capsys, run, tmp_path / "a.npz", "--data.val_subset=5")
        orthores.inspect(last(run), max_examples=5)
    assert seen == {False} and torch.backends.cudnn.allow_tf32
