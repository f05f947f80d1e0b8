"""The likeliest continuations of a batch of prompts, under the options of a harness's task."""

import math
from typing import Any

import torch
from lm_eval.models.utils import normalize_gen_kwargs
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orthores.errors import InputError
from orthores.exchange.text_model import TextModel
from orthores.models.hugging_face import is_from_transformers

_OF_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p")
# Options that transformers' `generate` honours, with the values at which they do nothing.
_OF_TRANSFORMERS = {
    "num_beams": 1,
    "length_penalty": 1,
    "early_stopping": False,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "bad_words_ids": None,
    "suppress_tokens": None,
}


class GreedyDecoder:
    """It refuses each option in `given` that it cannot honour for this model."""

    def __init__(self, model: TextModel, given: dict[str, Any]) -> None:
        options: dict[str, Any] = dict(normalize_gen_kwargs(given))
        if options["do_sample"]:
            raise InputError("a task asks for sampling, and only greedy text is offered")
        self.model, self.most = model, options.pop("max_gen_toks")
        self.until = [end for end in options.pop("until") if end]
        self.options = {name: value for name, value in options.items() if name not in _OF_SAMPLING}
        for name, value in self.options.items():
            if name not in _OF_TRANSFORMERS:
                raise InputError(
                    f"a task asks for the decoding option {name}, which is not offered"
                )
            if value != _OF_TRANSFORMERS[name] and not is_from_transformers(model.net):
                raise InputError(
                    f"a task asks for {name}, which only a model from transformers has"
                )
        self.room = model.context - self.most  # for the prompt
        if self.room < 1:
            raise InputError(
                f"a task asks for up to {self.most} new tokens, which leave no room for its prompt "
                f"in a context of {model.context}; lower its max_gen_toks"
            )

    @torch.no_grad()
    def continuations(self, prompts: list[list[int]]) -> list[str]:
        """Each prompt has at most `room` tokens."""
        is_stock = is_from_transformers(self.model.net)
        added = self._from_generate(prompts) if is_stock else self._from_logits(prompts)
        return [self._text(*pair)[0] for pair in zip(prompts, added, strict=True)]

    def _from_logits(self, prompts: list[list[int]]) -> list[list[int]]:
        added: list[list[int]] = [[] for _ in prompts]
        while len(added[0]) < self.most and not self._have_ended(prompts, added):
            rows = [torch.tensor(a + b) for a, b in zip(prompts, added, strict=True)]
            shortest, ids = min(map(len, rows)), pad_sequence(rows, batch_first=True)
            logits = self.model.logits(ids, ids.shape[1] - shortest + 1)
            last = logits[range(len(rows)), [len(row) - shortest for row in rows]]
            for tokens, token in zip(
                added, self._usable(ids, last).argmax(1).tolist(), strict=True
            ):
                tokens.append(token)
        return added

    def _from_generate(self, prompts: list[list[int]]) -> list[list[int]]:
        width, device = max(map(len, prompts)), self.model.device
        # A penalty sees the padding too, so that repeats a token which the prompt has.
        rows = [prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

        def have_ended(ids: Tensor, scores: Any) -> Tensor:
            beams = [prompt for prompt in prompts for _ in range(len(ids) // len(prompts))]
            ended = self._have_ended(beams, ids[:, width:].tolist())
            return torch.full([len(ids)], ended, device=device)

        return self.model.net.generate(
            torch.tensor(rows, device=device),
            attention_mask=torch.tensor(mask, device=device),
            max_new_tokens=self.most,
            logits_processor=[self._usable],
            stopping_criteria=[have_ended],
            do_sample=False,
            eos_token_id=self.model.stops or None,
            pad_token_id=0,
            **self.options,
        )[:, width:].tolist()

    def _usable(self, ids: Tensor, logits: Tensor) -> Tensor:
        """Ids beyond the vocabulary only pad the head."""
        if logits.isnan().any():
            raise InputError("the model's logits are not finite")
        logits[:, self.model.vocabulary.size :] = -math.inf
        return logits

    def _have_ended(self, prompts: list[list[int]], added: list[list[int]]) -> bool:
        return all(self._text(*pair)[1] for pair in zip(prompts, added, strict=True))

    def _text(self, prompt: list[int], added: list[int]) -> tuple[str, bool]:
        """Up to its end, and whether it has one."""
        stops = self.model.stops
        ends = [place + 1 for place, token in enumerate(added) if token in stops]
        whole = text = self.model.text_after(prompt, added[: min(ends, default=None)])
        for end in self.until:
            text = text.partition(end)[0]
        return text, bool(ends) or text != whole
