"""Text on the Hugging Face Hub, downloaded whole or streamed as far as a run needs it."""

from functools import cached_property
from typing import Any

from orthores.data.plan import require, require_count
from orthores.data.text.datasets import DocumentDataModule
from orthores.formats.hub import HubSet
from orthores.formats.text.documents import HubText, Text
from orthores.formats.text.tokens import Tokens
from orthores.formats.text.vocabulary import Characters

_STREAMED_VAL_TOKENS = 1 << 20


class HubTextDataModule(DocumentDataModule):
    """Text on the Hugging Face Hub.

    Args:
        config: Which of the set's configs to read, such as sample-10BT.
        streaming: Read only the tokens that the run needs, from the start of the training split.
            Without a validation split, the first val_tokens validate, or else the first 1,048,576.
        max_tokens: How many training tokens to stream. The default follows from the run's length.
    """

    takes_root = False

    def __init__(
        self,
        *,
        hub_name: str,
        config: str | None = None,
        streaming: bool = False,
        max_tokens: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if max_tokens is not None:
            require_count("max_tokens", max_tokens, 1)
            require(streaming, "max_tokens", "null without data.streaming", max_tokens)
        is_listed = self.tokenizer == Characters.name
        require(not (streaming and is_listed), "tokenizer", "another for a stream", self.tokenizer)
        self._source, self._max_tokens = HubSet(hub_name, config, streaming), max_tokens

    def options_for_length(self, steps: int) -> dict[str, Any]:
        if self._max_tokens or not self._source.streams:
            return {}
        return {"max_tokens": (steps * self.options.batch_size + 1) * self.context}

    @cached_property
    def _texts(self) -> dict[str, list[Text]]:
        chosen, self._left_out = self._source.by_split(self.declared)
        return {
            split: [HubText(self.reading, self._source, part) for part in parts]
            for split, parts in chosen.items()
        }

    @property
    def _streamed_val_tokens(self) -> int:
        """They come from the stream's start, so that runs of any length share them."""
        if not self._source.streams or "val" in self._texts:
            return 0
        return (self.val_tokens or _STREAMED_VAL_TOKENS) + 1

    def _tokens_needed(self, split: str) -> int | None:
        if split != "train" or not self._source.streams:
            return None
        expected = "the number of tokens to stream, or a run with trainer.max_steps or a budget"
        require(self._max_tokens is not None, "max_tokens", expected, None)
        return self._streamed_val_tokens + (self._max_tokens or 0)

    def _cut_validation(self, whole: Tokens) -> tuple[Tokens, Tokens]:
        if held := self._streamed_val_tokens:
            return whole[held:], whole[:held]
        return super()._cut_validation(whole)

    def _unused_options(self, stage: str) -> dict[str, str]:
        unused = super()._unused_options(stage)
        if self._source.streams and self._has_own_fraction:
            unused["val_fraction"] = "a stream validates on its first data.val_tokens"
        return unused
