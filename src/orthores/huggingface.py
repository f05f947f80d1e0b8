"""Keeping a residual rule through transformers' Trainer, `save_pretrained` and PEFT."""

import functools
import math
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from orthores.errors import InputError
from orthores.exchange.rule_file import load_rule
from orthores.residual.guard import guard_of
from orthores.residual.probe import StreamRecorder
from orthores.residual.site import advance, find_sites
from orthores.residual.spec import reloadable_spec
from orthores.residual.statistics import Statistic, by_name
from orthores.retrofitting.rule_format import RULE_FILE, save_rule
from orthores.retrofitting.values import map_tensors

try:
    from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback
except ImportError as error:
    raise ImportError("orthores.huggingface needs pip install 'orthores[transformers]'") from error

__all__ = ["RuleCallback", "load_rule", "save_rule", "unfreeze_rule"]

_Model = TypeVar("_Model", bound=nn.Module)


def unfreeze_rule(model: _Model) -> _Model:
    """Let the rule's parameters train again after PEFT froze them, and return the model.

    Freezing them after this call counts as meant.
    """
    for site in find_sites(model):
        site.requires_grad_(True)
        guard_of(site).must_learn = False
    return model


class RuleCallback(TrainerCallback):
    """Advances the rule, logs the stream and stores the rule wherever the Trainer saves a model.

    Add it with `trainer.add_callback(RuleCallback(trainer))`.

    Args:
        trainer: The Trainer, whose model has sites. Its loggers get `<statistic>/<site>` whenever
            they get the loss.
        inputs: The batch to measure, as for `measure_stream`. The default is the start of the
            first training batch.
        num_examples: The examples to take from that batch. 0 logs no statistics.
        statistics: Further functions of (x, f, y) to log, or their import paths.
        resume_from: The checkpoint that the Trainer resumes from, if it is not in `output_dir`.
    """

    def __init__(
        self,
        trainer: Trainer,
        *,
        inputs: Any = None,
        num_examples: int = 8,
        statistics: Sequence[str | Statistic] = (),
        resume_from: str | os.PathLike[str] | None = None,
    ) -> None:
        if num_examples < 0:
            raise InputError(f"num_examples must be 0 or more, not {num_examples}")
        self.trainer: Any = trainer
        self.inputs, self.num_examples, self.resume_from = inputs, num_examples, resume_from
        self.statistics = list(by_name(statistics).values())
        self._caveat = ""
        reloadable_spec(find_sites(self.model)[0].policy)  # now, and not at the first checkpoint
        # No event tells of a call of save_model, and `on_save` comes after the upload to a hub.
        self.trainer.save_model = functools.partial(self._save_model, trainer.save_model)

    @property
    def model(self) -> nn.Module:
        return self.trainer.model

    def _save_model(
        self, stock: Callable[..., None], output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        if self.trainer.args.should_save:
            save_rule(self.model, output_dir or self.trainer.args.output_dir)
        stock(output_dir, *args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step > 0:
            self._resume(
                self.resume_from or Path(args.output_dir, f"checkpoint-{state.global_step}")
            )
        if self.inputs is None and self.num_examples:
            self._hook = self.model.register_forward_pre_hook(self._keep_inputs, with_kwargs=True)
        self.on_step_begin(args, state, control, **kwargs)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            per_epoch = math.ceil(
                len(kwargs["train_dataloader"]) / args.gradient_accumulation_steps
            )
        except TypeError:  # a stream of batches has no length
            per_epoch = None
        advance(
            self.model,
            step=state.global_step,
            epoch=state.global_step // per_epoch if per_epoch else int(state.epoch or 0),
            seed=args.seed,
            total_steps=state.max_steps,
            steps_per_epoch=per_epoch,
        )

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" not in kwargs["logs"] or self.inputs is None or not self.num_examples:
            return
        inputs = map_tensors(lambda tensor: tensor.to(args.device), self.inputs)
        recorder = StreamRecorder(self.statistics, apart=True)
        values = {
            f"{statistic}/{site}": value
            for site, found in recorder.measure(self.model, inputs).items()
            for statistic, value in found.items()
        }
        if not self._caveat and (caveat := recorder.caveat()):  # once is enough
            self._caveat = caveat
            warnings.warn(f"at step {state.global_step}, {caveat}", stacklevel=1)
        for site in find_sites(self.model):
            for name, parameter in site.update.named_parameters():
                values[f"policy_{name}/{site.info.name}"] = parameter.detach().mean().item()
        state.log_history[-1].update(values)
        # The loggers have had this entry already, and the console is spared hundreds of numbers.
        for other in self.trainer.callback_handler.callbacks:
            if not isinstance(other, RuleCallback | PrinterCallback | ProgressCallback):
                other.on_log(args, state, control, **kwargs | {"logs": dict(values)})

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            load_rule(self.model, state.best_model_checkpoint)

    def _resume(self, folder: str | os.PathLike[str]) -> None:
        if not Path(folder, RULE_FILE).is_file():
            raise InputError(
                f"the Trainer resumes, but {folder} holds no rule; pass the checkpoint's folder "
                "as RuleCallback's resume_from too"
            )
        load_rule(self.model, folder, replace=False)

    def _keep_inputs(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._hook.remove()
        size = next(len(v) for v in kwargs.values() if isinstance(v, Tensor) and v.ndim)

        def start(tensor: Tensor) -> Tensor:
            return (tensor[: self.num_examples] if tensor.shape[:1] == (size,) else tensor).clone()

        self.inputs = map_tensors(start, kwargs)
