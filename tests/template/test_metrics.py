"""Any torchmetrics Metric can be a score, and gives scikit-learn's value on any number of ranks."""

from functools import partial

import pytest
import torch
from sklearn import metrics
from torchmetrics import Metric, MinMaxMetric, PearsonCorrCoef
from torchmetrics.classification import BinaryAUROC, MulticlassF1Score
from torchmetrics.image.fid import FrechetInceptionDistance

import orthores
from orthores import InputError
from orthores.data import create_datamodule
from orthores.training import Score
from orthores.training.classification import judge
from orthores.training.scorer import Totals
from tests.commands import checkpoint_of, fit, result_of, srun, tables_of
from tests.template import mine
from tests.template.test_own_classes import MINE, OWN, printed

CPU = torch.device("cpu")


class Median(Metric):
    """A list that is not reduced, for which torchmetrics' own syncing needs equal batch counts."""

    def __init__(self):
        super().__init__()
        self.add_state("values", [], dist_reduce_fx=None)

    def update(self, values):
        self.values.append(values)

    def compute(self):
        return torch.cat(self.values).median()


class Detect(mine.Squared):
    scores = (
        Score("auroc", mode="max", metric=BinaryAUROC),
        Score("f1", mode="max", metric=partial(MulticlassF1Score, 2, average="macro")),
        Score("pearson", mode="max", metric=PearsonCorrCoef),
        Score("median", mode="min", metric=Median),
        Score("mae", mode="min"),
    )

    def evaluate(self, batch):
        output, positive = self.net(batch[0]), (batch[1] > 0).long()
        error = (output - batch[1]).abs()
        return {
            "auroc": (output.sigmoid(), positive),
            "f1": ((output > 0).long(), positive),
            "pearson": (output, batch[1]),
            "median": error,
            "mae": error,
        }


def expected_scores(folder, size):
    inputs, targets = create_datamodule(f"{MINE}.Waves", size=size).fixed_batch(99)
    output = orthores.load(folder / "checkpoints/last.ckpt")(inputs).detach()
    return {
        "val_auroc": metrics.roc_auc_score(targets > 0, output),
        "val_f1": metrics.f1_score(targets > 0, output > 0, average="macro"),
        "val_pearson": torch.corrcoef(torch.stack([output, targets]))[0, 1].item(),
        "val_median": metrics.median_absolute_error(targets, output),
        "val_mae": metrics.mean_absolute_error(targets, output),
        "val_samples": size,
    }


def test_a_metric_decides_a_run(tmp_path, capsys):
    result, expected = (
        fit(tmp_path, *OWN, f"--task={__name__}.Detect"),
        expected_scores(tmp_path, 21),
    )
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    step, highest = max(tables_of(tmp_path)["val/auroc"], key=lambda point: point[1])
    assert (checkpoint_of(tmp_path, "best")["global_step"], result["val_auroc_best"]) == (
        step,
        highest,
    )
    text = printed(capsys, "validate", f"--ckpt_path={tmp_path}/checkpoints/last.ckpt")
    assert f"{result['val_auroc']:.6f}" in text


def test_each_example_counts_once_where_a_rank_lacks_the_last_batch(tmp_path):
    command = [*OWN, f"--task={__name__}.Detect", "--data.size=17", "--run_dir", tmp_path]
    assert srun("fit", *command) == [0, 0]
    result, expected = result_of(tmp_path), expected_scores(tmp_path, 17)
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_a_list_is_several_updates():
    features = torch.nn.Flatten()
    features.num_features = 3
    totals = Totals([Score("fid", "min", metric=partial(FrechetInceptionDistance, features))])
    for real in torch.randn(2, 50, 3, 1, 1):
        totals.add({"fid": [(real, True), (real + 2, False)]}, CPU)
    assert totals.finish() == ({"fid": pytest.approx(3 * 2**2, rel=1e-4)}, 100)


def test_mistakes_with_a_metric_are_named():
    pair = torch.rand(4), torch.tensor([0, 1, 0, 1])
    with pytest.raises(InputError, match="a class or a function that makes one"):
        Score("auroc", "max", metric=BinaryAUROC())
    with pytest.raises(InputError, match="no Score of that name has a metric"):
        Totals([Score("auroc", "max")]).add({"auroc": pair}, CPU)
    with pytest.raises(InputError, match="a tuple of the arguments"):
        Totals([Score("auroc", "max", metric=BinaryAUROC)]).add({"auroc": pair[0]}, CPU)
    totals = Totals([Score("range", "max", metric=lambda: MinMaxMetric(BinaryAUROC()))])
    totals.add({"range": pair}, CPU)
    with pytest.raises(InputError, match="must compute one number"):
        totals.finish()


@pytest.mark.parametrize("classes", [1, 2, 5, 6, 100])
@pytest.mark.parametrize("rows", [1, 64])
def test_accuracies_are_those_of_the_ranked_logits(classes, rows):
    logits, labels = torch.randn(rows, classes), torch.randint(classes, (rows,))
    place = (logits > logits.gather(1, labels[:, None])).sum(1)
    judged = judge(logits, labels)
    assert judged["acc1"].tolist() == (100 * (place < 1)).tolist()
    assert judged["acc5"].tolist() == (100 * (place < 5)).tolist()
