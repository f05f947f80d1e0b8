"""A stored language model with its vocabulary, for the commands that give it text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from orthores.errors import InputError
from orthores.exchange.loading import load
from orthores.formats.text.vocabulary import Vocabulary, from_description, named_vocabulary
from orthores.models.hugging_face import is_from_transformers, position_limit
from orthores.models.positions import require_trained_positions, trained_context
from orthores.residual.policy import Policy


@dataclass(frozen=True)
class TextModel:
    net: Any
    vocabulary: Vocabulary
    context: int
    device: torch.device

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode([text])[0].tolist()

    def prompt(self, text: str) -> list[int]:
        """No text is the start of a document."""
        return [
            *self.vocabulary.opening,
            *self.encode(text),
        ] or self.vocabulary.separator().tolist()

    def window(self, ids: list[int]) -> list[int]:
        """The end of `ids`, as the network reads it."""
        opening = self.vocabulary.opening
        return [*opening, *ids[-self.context :][len(opening) :]]

    @torch.no_grad()
    def logits(self, ids: Tensor, last: int) -> Tensor:
        """Of the `last` places in each row."""
        spare = {"use_cache": False, "logits_to_keep": last}
        output = self.net(ids.to(self.device), **spare if is_from_transformers(self.net) else {})
        return getattr(output, "logits", output)[:, -last:]

    def complete(self, prompt: str, most: int, draw: Callable[[Tensor], int]) -> str:
        """The text of at most `most` further tokens."""
        ids, added = self.prompt(prompt), []
        # Ids beyond the vocabulary only pad the head.
        for token in self._tokens(ids, most, lambda logits: draw(logits[: self.vocabulary.size])):
            added.append(token)
            if token in self.stops:
                break
        return self.text_after(ids, added)

    def text_after(self, prompt: list[int], added: list[int]) -> str:
        """Decoded with the prompt, as a first token may lose its space."""
        known = len(self.vocabulary.decode(prompt, special=False))
        return self.vocabulary.decode(prompt + added, special=False)[known:]

    @property
    def stops(self) -> list[int]:
        """Those that came with pretrained weights, or else the one that ended each document."""
        stops = self.vocabulary.end_of_text
        architecture = getattr(self.net, "architecture", None)
        if is_from_transformers(self.net) and (not architecture or architecture.get("generation")):
            stops = self.net.generation_config.eos_token_id
        return [] if stops is None else torch.tensor(stops).flatten().tolist()

    def _tokens(self, prompt: list[int], most: int, draw: Callable[[Tensor], int]) -> Iterator[int]:
        ids, end = list(prompt), len(prompt) + most

        def only_the_drawn(_: Tensor, logits: Tensor) -> Tensor:
            drawn = logits.new_tensor([draw(logits[0])], dtype=torch.int64)
            return functional.one_hot(drawn, logits.shape[1]).log()

        while len(ids) < end:
            window = torch.tensor([self.window(ids)], device=self.device)
            if is_from_transformers(self.net):  # with its cache and its penalties
                tokens = self.net.generate(
                    window,
                    attention_mask=torch.ones_like(window),
                    max_new_tokens=max(1, min(end, self.context) - len(ids)),
                    logits_processor=[only_the_drawn],
                    do_sample=False,
                    num_beams=1,
                    eos_token_id=self.stops or None,
                    pad_token_id=0,
                )[0, window.shape[1] :].tolist()
            else:
                tokens = [draw(self.logits(window, 1)[0, 0])]
            ids += tokens
            yield from tokens


def load_text_model(
    path: Path,
    device: torch.device,
    policy: Policy | None = None,
    tokenizer: str | None = None,
    context: int | None = None,
) -> TextModel:
    net: Any = load(path, policy=policy).to(device, torch.float32)
    memory = net.data_memory or {}
    known = getattr(net, "architecture", {}) | memory
    limit = position_limit(net) or known.get("context")
    if not limit:
        raise InputError(f"{path}: is not a language model with a known context")
    if context is not None and not 1 <= context <= limit:
        raise InputError(f"--context must be from 1 to the model's {limit:,}, not {context}")
    require_trained_positions(net, memory, context, "--context")
    context = context or trained_context(net, memory) or limit
    return TextModel(net, _vocabulary(path, known, tokenizer), context, device)


def _vocabulary(path: Path, known: dict[str, Any], name: str | None) -> Vocabulary:
    if stored := known.get("vocabulary"):
        if name is not None:
            raise InputError(f"--tokenizer: {path} has a vocabulary of its own")
        return from_description(stored)
    if (name := name or known.get("tokenizer")) is None:
        raise InputError(
            f"{path}: has no vocabulary, as when a model is trained on bare token ids; name their "
            "tokenizer with --tokenizer, such as openai-community/gpt2"
        )
    vocabulary = named_vocabulary(name)
    if vocabulary.size > (known.get("vocab_size") or vocabulary.size):
        raise InputError(f"--tokenizer: {vocabulary} exceeds the model's {known['vocab_size']:,}")
    return vocabulary
