"""`text`, and the two texts that have names of their own."""

import hashlib
import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from orthores.data.summary import DataSummary
from orthores.data.text.datamodule import WindowDataModule
from orthores.errors import InputError
from orthores.formats.cache import cache_folder, entry_name, sole_writer
from orthores.formats.download import Download
from orthores.formats.files import name_files
from orthores.formats.text.documents import TABLES, kind_of
from orthores.formats.text.files import files_by_split, is_text_file
from orthores.formats.text.token_cache import TokenCache, Tokenised
from orthores.formats.text.tokens import Shard, Tokens
from orthores.formats.text.vocabulary import Bytes, Characters, Vocabulary, named_vocabulary
from orthores.storage.files import write_text


class TextDataModule(WindowDataModule):
    """Text of your own, tokenised once into the cache.

    Args:
        root: A file or a folder of plain text, JSON Lines, CSV or parquet.
        column: The key or column that holds the text, in JSON Lines, CSV and parquet.
        join_rows: A file's rows are the lines of one text, and not a document each.
        cache_dir: Where the tokens are kept. The default is $ORTHORES_CACHE or ~/.cache/orthores.
    """

    default_tokenizer: ClassVar[str] = Bytes.name

    def __init__(
        self,
        root: str | None = None,
        *,
        column: str = "text",
        join_rows: bool = False,
        cache_dir: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.root, self.cache = root, TokenCache(cache_folder(cache_dir), column, join_rows)

    def find_files(self) -> dict[str, list[Path]]:
        is_wanted = partial(is_text_file, column=self.cache.column)
        files, self._left_out = files_by_split(self.root, is_wanted)
        return files

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        return self.find_files()

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer or self.network_tokenizer or self.default_tokenizer

    def choose_vocabulary(self) -> Vocabulary:
        files = [file for files in self._files.values() for file in files]
        if self.tokenizer_name == Characters.name:
            return self.cache.characters_of(files)
        return named_vocabulary(self.tokenizer_name)

    @cached_property
    def _tokenised(self) -> dict[str, tuple[Shard, Tokenised]]:
        assert self.vocabulary is not None
        return {
            split: self.cache.tokenised(files, self.vocabulary)
            for split, files in sorted(self._files.items())
        }

    def find_tokens(self) -> dict[str, Tokens]:
        return {
            split: Tokens.of([shard], name_files(self._files[split]), self.ids_in_use())
            for split, (shard, _) in self._tokenised.items()
        }

    def fingerprint(self) -> str:
        """Of every token, since tokenising has seen them all."""
        digests = [(split, entry.sha256) for split, (_, entry) in self._tokenised.items()]
        return entry_name(*digests)[:16]

    def _digests(self, split: str) -> dict[str, str]:
        """Each tokenizer cuts by its own tokens, so the text is known by its files and a share."""
        val, origin, samples = self.splits[split], self._origin(split), []
        for path in self._files[origin]:
            with path.open("rb") as file:
                samples.append((path.stat().st_size, hashlib.sha256(file.read(4096)).hexdigest()))
        is_whole = len(val) == len(self._found[origin])
        cuts = is_whole or ("val" not in self._files and self.val_fraction, self._holdout or 0)
        is_capped = len(val) - 1 == self.val_tokens
        share = f"{len(val) / len(self._found[origin]):.2g}" if is_capped else 1
        return {
            "validation": entry_name(self._tokenised[origin][1].sha256, val.start, val.stop),
            "text": entry_name(samples, self.cache.column, self.cache.join_rows, cuts, share),
        }

    def _counts_bytes(self) -> bool:
        held_out = [tokens for split, tokens in self.splits.items() if split != "train"]
        return all(
            tokens.start >= entry.bytes_from
            for shard, entry in self._tokenised.values()
            for tokens in held_out
            if shard in tokens.shards
        )

    def _unused_options(self, stage: str) -> dict[str, str]:
        unused = super()._unused_options(stage)
        if not any(kind_of(file) in TABLES for files in self._files.values() for file in files):
            given = {"column": self.cache.column != "text", "join_rows": self.cache.join_rows}
            unused |= dict.fromkeys(filter(given.get, given), "every file is read as plain text")
        return unused

    def check_memory(self, memory: Mapping[str, Any]) -> None:
        if "vocabulary" in memory and not (
            memory["vocabulary"] or self.tokenizer or self.network_tokenizer
        ):
            raise InputError(
                "the weights were trained on bare token ids; to use them on text, name the "
                "tokenizer of those ids with data.tokenizer",
                key="data.tokenizer",
            )
        super().check_memory(memory)

    def notes(self) -> list[str]:
        return [f"documents: {sum(entry.documents for _, entry in self._tokenised.values()):,}"]


class PythonDocsDataModule(TextDataModule):
    """The language reference that comes with Python: English that needs no download."""

    def find_files(self) -> dict[str, list[Path]]:
        from pydoc_data.topics import topics

        if self.root is not None:
            raise InputError(
                "data.root is not used by python_docs; for your own file, add --data.name text"
            )
        # Many topics repeat others, which would put training text into validation.
        paragraphs = re.split(r"\n{2,}", "\n\n".join(topics.values()))
        text = "\n\n".join(dict.fromkeys(paragraphs))
        path = self.cache.folder / "text" / f"python_docs-{entry_name(text)}.txt"

        def is_intact() -> bool:
            return path.exists() and path.read_text("utf-8", "replace") == text

        if not is_intact():
            with sole_writer(path):
                if not is_intact():
                    write_text(path, text)
        return {"train": [path]}


class ShakespeareDataModule(TextDataModule):
    """Andrej Karpathy's Tiny Shakespeare: 1,115,394 characters, 65 of them distinct.

    Args:
        download: Download the text into the cache, unless root gives its file.
    """

    default_tokenizer = Characters.name
    is_published = True
    source: ClassVar[Download] = Download(
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
        sha256="86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    )

    def __init__(self, root: str | None = None, *, download: bool = True, **options: Any) -> None:
        super().__init__(root, **options)
        self.download = download

    def find_files(self) -> dict[str, list[Path]]:
        if self.root is not None:
            return super().find_files()
        folder = self.cache.folder / "shakespeare"
        path = folder / self.source.filename
        if not path.exists():
            if not self.download:
                raise InputError(f"data.root: the text is not here; {self.source.advice(folder)}")
            self.source.fetch_into(folder)
        return {"train": [path]}

    def data_summary(self, stage: str) -> DataSummary:
        summary = super().data_summary(stage)
        files = [file for files in self._files.values() for file in files]
        with files[0].open("rb") as file:
            checksum = hashlib.file_digest(file, self.source.algorithm).hexdigest()
        is_published = len(files) == 1 and checksum == self.source.checksum
        if not is_published and stage == "fit":
            warnings.warn(
                f"{name_files(files)} differs from the published Shakespeare text, so the losses "
                "cannot be compared with published ones; for other text, use --data.name text",
                stacklevel=2,
            )
        return replace(summary, is_complete=is_published)

    def expected_summary(self) -> DataSummary | None:
        changed = self.root is not None or self.given_size or self._holdout
        if changed or self.tokenizer_name != Characters.name:
            return None
        length = 1_115_394
        train = self.training_tokens(length)
        targets = min(length - train - 1, self.val_tokens or length)
        ids = torch.ones(2, self.context, dtype=torch.int64)
        return DataSummary(
            facts={"vocab_size": 65, "context": self.context, "knows_bytes": True},
            sizes={"train": max(1, train // self.context - 1), "val": -(-targets // self.context)},
            example_batch=(ids, ids, ids),
            is_complete=True,
        )
