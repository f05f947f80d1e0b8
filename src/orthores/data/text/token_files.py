"""`tokens`: the files of nanoGPT and llm.c."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from orthores.data.plan import require
from orthores.data.summary import DataSummary
from orthores.data.text.datamodule import WindowDataModule
from orthores.errors import InputError
from orthores.formats.cache import entry_name, file_digest
from orthores.formats.files import listed
from orthores.formats.text.files import files_by_split, is_token_file
from orthores.formats.text.tokens import Tokens, open_shard, read_meta
from orthores.formats.text.vocabulary import Characters, Vocabulary, named_vocabulary


class TokenDataModule(WindowDataModule):
    """Text that is already tokenised.

    Args:
        root: A folder with train.bin and val.bin, or with shards such as NAME_train_000001.bin.
            They may be .npy arrays instead.
    """

    def __init__(self, root: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        expected = "bytes or a Hugging Face tokenizer, since meta.pkl gives any characters"
        require(self.tokenizer != Characters.name, "tokenizer", expected, self.tokenizer)
        self.root = root

    def recall(self, memory: Mapping[str, Any]) -> None:
        super().recall(memory)
        if "alphabet" in self._meta:  # the files say what their ids mean, whatever was trained on
            self.recalled = None

    def choose_vocabulary(self) -> Vocabulary | None:
        if self.tokenizer is not None:
            meaning = "null, since meta.pkl says what the tokens are"
            require("alphabet" not in self._meta, "tokenizer", meaning, self.tokenizer)
            return named_vocabulary(self.tokenizer)
        if alphabet := self._meta.get("alphabet"):
            return Characters(alphabet)
        # A size alone says that the ids may be any tokenizer's.
        if self.network_tokenizer and not (self.given_size or self._meta):
            return named_vocabulary(self.network_tokenizer)
        return None

    def ids_in_use(self) -> int:
        size = self.vocabulary.size if self.vocabulary else self._meta.get("vocab_size")
        if (size := size or self.given_size) is None:
            raise InputError(
                f"data.vocab_size is needed, since {self.root} has no meta.pkl; for GPT-2's tokens "
                "give 50304, or name the tokenizer with data.tokenizer"
            )
        return size

    def find_tokens(self) -> dict[str, Tokens]:
        size = self.ids_in_use()  # a token in the padding would be another tokenizer's
        return {
            split: Tokens.of([open_shard(path, size) for path in paths], listed(paths, 1), size)
            for split, paths in self._files.items()
        }

    def data_summary(self, stage: str) -> DataSummary:
        summary = super().data_summary(stage)
        if stage != "fit":
            return summary
        # The fingerprint is of a sample.
        digests = [file_digest(file) for _, files in sorted(self._files.items()) for file in files]
        return replace(summary, settings=summary.settings | {"content": entry_name(*digests)[:16]})

    def _sources(self, split: str) -> list[Path]:
        return self._files[split]

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        files, others = files_by_split(self.root, self.declared, is_token_file)
        self._left_out = [file for file in others if file.name != "meta.pkl"]
        return files

    @cached_property
    def _meta(self) -> dict[str, Any]:
        path = self._files.get("train", next(iter(self._files.values())))[0].with_name("meta.pkl")
        return read_meta(path) if path.exists() else {}
