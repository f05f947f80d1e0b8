"""Classification: cross-entropy, judged by top-1 and top-5 accuracy."""

import inspect
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional
from torchmetrics.functional.classification import multiclass_accuracy

from orthores.data.plan import FILLER
from orthores.errors import InputError
from orthores.models.factory import create_model
from orthores.residual.policy import Policy
from orthores.residual.rules.basic import Orthogonal
from orthores.residual.spec import from_spec, reloadable_spec
from orthores.scores import Score
from orthores.training.task import Task

_TASK_OPTIONS = inspect.signature(Task).parameters.keys()


def judge(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Each example's loss, and 100 or 0 for whether its label is among the first 1 or 5."""
    logits, classes = logits.float(), logits.shape[1]
    values = {
        "loss": functional.cross_entropy(logits, labels, ignore_index=FILLER, reduction="none")
    }
    for k in 1, 5:
        values[f"acc{k}"] = 100 * multiclass_accuracy(
            logits[..., None],
            labels.clamp(min=0)[:, None],
            classes,
            average="micro",
            top_k=min(k, classes),
            multidim_average="samplewise",
            validate_args=False,
        ).view(-1)
    return {name: value[labels != FILLER] for name, value in values.items()}


class ImageClassifier(Task):
    """Batches are inputs and their labels. The inputs need not be images.

    Args:
        arch: The network to build, as for `create_model`, whose options may follow as keywords.
        net: A network that is already built, in place of `arch`.
        policy: The residual rule for `arch`. Checkpoints store it as plain data.
        label_smoothing: Applies to the training loss only.
    """

    scores: tuple[Score, ...] = (
        Score("acc1", "max", label="top-1 (%)", decimals=2),
        Score("acc5", "max", label="top-5 (%)", decimals=2),
        Score("loss", "min"),
    )
    family: ClassVar[str | None] = None  # the first word of each arch that the class takes

    def __init__(
        self,
        arch: str | None = None,
        *,
        net: nn.Module | None = None,
        policy: Policy | Mapping[str, Any] = Orthogonal(),
        label_smoothing: float = 0.0,
        **options: Any,
    ) -> None:
        if not 0 <= label_smoothing < 1:
            message = f"model.label_smoothing must be in [0, 1), not {label_smoothing}"
            raise InputError(message, key="model.label_smoothing")
        if net is None:
            if arch is None or self.family not in (None, re.split("[_/]", arch)[0]):
                raise InputError(f"arch {arch!r} is not a model for {type(self).__name__}")
            sizes = {name: value for name, value in options.items() if name not in _TASK_OPTIONS}
            options = {name: value for name, value in options.items() if name in _TASK_OPTIONS}
            net = create_model(arch, policy=from_spec(policy), **sizes)
        super().__init__(net, **options)
        self.label_smoothing = label_smoothing
        self.hparams.update(  # for load_from_checkpoint
            getattr(net, "architecture", {}),
            policy=reloadable_spec(from_spec(policy)),
            label_smoothing=float(label_smoothing),
            decay_policy_parameters=self.decay_policy_parameters,
            seed=self.seed,
        )

    def loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        return functional.cross_entropy(self(inputs), targets, label_smoothing=self.label_smoothing)

    def evaluate(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        inputs, labels = batch
        return judge(self(inputs), labels)

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        """Class probabilities."""
        return self(self.inputs(batch)).float().softmax(-1)


class ViTClassifier(ImageClassifier):
    """The paper's ViT: `vit_nano`, `vit_s`, `vit_b`, `vit_l` or `vit_h`."""

    family = "vit"


class ResNetClassifier(ImageClassifier):
    """The paper's ResNetV2: `resnetv2_18`, `_34`, `_50`, `_101` or `_152`."""

    family = "resnetv2"


class TimmClassifier(ImageClassifier):
    """A stock timm model, `timm/<name>`, with residual sites put into it."""

    family = "timm"
