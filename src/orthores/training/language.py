"""Causal language modelling: predict each next token, judged by the loss in nats a token."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from orthores.data.text.windows import NO_TARGET
from orthores.errors import InputError
from orthores.models.hugging_face import needs_balancing
from orthores.residual.probe import side_pass
from orthores.retrofitting.values import outputs_agree
from orthores.scores import Score
from orthores.training.sharded import is_sharded
from orthores.training.task import Task


class LanguageModel(Task):
    """Batches are token ids and the next token at each place. A target of -100 is left out.

    Args:
        net: Maps ids `[batch, tokens]` to logits, or to an output that has `logits`.
        knows_bytes: Validation batches have a third tensor, the bytes of text that each target
            stands for, so that bits per byte is a score too.
    """

    scores: tuple[Score, ...] = (Score("loss", "min"), Score("perplexity", "min", decimals=2))

    def __init__(self, net: nn.Module, *, knows_bytes: bool = False, **options: Any) -> None:
        super().__init__(net, **options)
        self._balances = needs_balancing(net)
        if knows_bytes:
            self.scores = (*self.scores, Score("bits_per_byte", "min", label="bits per byte"))

    def loss(self, batch: Sequence[Tensor]) -> Tensor:
        if not self._balances:
            return self._cross_entropy(batch, "mean")
        # Each family of experts weighs that loss in its own way.
        output = self(batch[0], labels=batch[0], shift_labels=batch[1], output_router_logits=True)
        if getattr(output, "aux_loss", None) is None:
            raise InputError(
                f"transformers has no balancing loss for {type(self.net).__name__}, so most of its "
                "experts might never train; add one in a task of your own, or to train without "
                "it, add output_router_logits: false to model.config"
            )
        return output.loss

    def evaluate(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        """Sums for each window, because the last one may have fewer targets than the others."""
        targets = batch[1]
        nats = self._cross_entropy(batch, "none").view_as(targets)
        sums = {"nats": nats.sum(1), "targets": (targets != NO_TARGET).sum(1)}
        if len(batch) > 2:  # special tokens stand for no text
            sums |= {"text_nats": (nats * (batch[2] > 0)).sum(1), "bytes": batch[2].sum(1)}
        return sums

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        loss = means["nats"] / means["targets"]
        # torch's exp gives inf where math's would raise.
        scores = {"loss": loss, "perplexity": torch.tensor(loss, dtype=torch.float64).exp().item()}
        if means.get("bytes"):
            scores["bits_per_byte"] = means["text_nats"] / (math.log(2) * means["bytes"])
        return scores

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> None:
        if batch_idx == 0:  # each time, since weights that start at zero would hide it
            self._require_causal(batch[0][:1])
        super().validation_step(batch, batch_idx)

    def _require_causal(self, ids: Tensor) -> None:
        """A network that reads ahead gets a fine loss that means nothing."""
        half, changed = ids.shape[1] // 2, ids.clone()
        changed[:, half:] = ids[:, half:] == 0
        earlier = []
        for window in ids, changed:
            with side_pass(self.net), torch.autocast(self.device.type, enabled=False):
                earlier.append(self._logits(window)[:, :half])
        # An expert rounds differently when other tokens take its route. Shards gather in 16 bits.
        in_16_bits = is_sharded(self.net) and "16" in self.trainer.precision
        is_rough = in_16_bits or torch.get_float32_matmul_precision() != "highest"
        tolerance = torch.finfo(torch.bfloat16).eps if is_rough else 1e-4
        if earlier[0].isfinite().all() and not outputs_agree(*earlier, tolerance=tolerance):
            raise InputError(
                f"{type(self.net).__name__} under {self.policy} lets a token see later ones, so "
                "its loss would mean nothing; it needs a causal mask, and a rule without the "
                "global scope"
            )

    def _logits(self, ids: Tensor) -> Tensor:
        output = self(ids)
        logits = getattr(output, "logits", output)
        if logits.shape[:-1] != ids.shape:
            raise InputError(
                f"for ids {list(ids.shape)} the network must give logits [batch, tokens, "
                f"vocabulary], not {list(logits.shape)}"
            )
        return logits

    def _cross_entropy(self, batch: Sequence[Tensor], reduction: str) -> Tensor:
        logits = self._logits(batch[0]).flatten(0, 1)
        # Autocast on a GPU would leave the softmax in 16 bits.
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return functional.cross_entropy(
            logits, batch[1].flatten(), ignore_index=NO_TARGET, reduction=reduction
        )
