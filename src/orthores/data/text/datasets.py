"""`text`, and the texts that have names of their own."""

import hashlib
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from orthores.data.base import nothing_to_score
from orthores.data.summary import DataSummary, among
from orthores.data.text.datamodule import WindowDataModule
from orthores.data.text.overlap import documents_in, whole_documents_in, without_documents
from orthores.errors import InputError
from orthores.formats.cache import cache_folder, entry_name, key_of, sole_writer
from orthores.formats.download import Download, NotDownloaded
from orthores.formats.files import listed
from orthores.formats.tables import UTF_8, open_text, require_encoding
from orthores.formats.text.documents import TABLES, Reading, Text, TextFile, kind_of
from orthores.formats.text.files import files_by_split, is_text_file
from orthores.formats.text.token_cache import Tokenised, characters_of, tokenised
from orthores.formats.text.tokens import Tokens
from orthores.formats.text.vocabulary import Bytes, Characters, Vocabulary, named_vocabulary
from orthores.storage.files import write_text

_SHAKESPEARE_LENGTH = 1_115_394


class DocumentDataModule(WindowDataModule):
    """Documents, tokenised once into the cache. A subclass implements `_texts`.

    Args:
        column: The key or column that holds the text, in JSON Lines, CSV and parquet.
        join_rows: A file's rows are the lines of one text, and not a document each.
        cache_dir: Where the tokens are kept. The default is $ORTHORES_CACHE or ~/.cache/orthores.
    """

    default_tokenizer: ClassVar[str] = Bytes.name

    def __init__(
        self,
        *,
        column: str = "text",
        join_rows: bool = False,
        cache_dir: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.reading, self.cache_dir = Reading(column, join_rows), cache_folder(cache_dir)
        self._unwanted: dict[str, np.ndarray] = {}  # a flag for each document of a split

    @cached_property
    def _texts(self) -> dict[str, list[Text]]:
        raise NotImplementedError

    def _tokens_needed(self, split: str) -> int | None:
        return None

    def _sources(self, split: str) -> list[Text]:
        return self._texts[split]

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer or self.network_tokenizer or self.default_tokenizer

    def choose_vocabulary(self) -> Vocabulary:
        texts = [text for texts in self._texts.values() for text in texts]
        if self.tokenizer_name == Characters.name:
            return characters_of(texts, self.cache_dir)
        return named_vocabulary(self.tokenizer_name)

    @cached_property
    def _tokenised(self) -> dict[str, Tokenised]:
        assert self.vocabulary is not None
        return {
            split: tokenised(texts, self.vocabulary, self.cache_dir, self._tokens_needed(split))
            for split, texts in sorted(self._texts.items())
        }

    def find_tokens(self) -> dict[str, Tokens]:
        found = {}
        for split, entry in self._tokenised.items():
            whole = Tokens.of([entry.shard], listed(self._texts[split], 1), self.ids_in_use())
            found[split] = whole[: self._tokens_needed(split)]
        return found

    def fingerprint(self) -> str:
        """Of every token, since tokenising has seen them all."""
        return entry_name(*((split, entry.sha256) for split, entry in self._tokenised.items()))[:16]

    def _entry(self, tokens: Tokens) -> Tokenised:
        return self._tokenised[self._origin(tokens)]

    def _document_keys(self, tokens: Tokens) -> np.ndarray:
        return whole_documents_in(tokens, self._entry(tokens))[:, 1]

    def _leave_out_documents(self, split: str, keys: np.ndarray, use: str) -> list[str]:
        self._tokens(split)  # it must exist
        tokens, before = self.splits[split], self._unwanted.get(split, False)
        entry = self._entry(tokens)
        unwanted = among(documents_in(tokens, entry)[:, 1], keys) | before
        if not (count := unwanted.sum() - np.sum(before)):
            return []
        if unwanted.all():
            raise nothing_to_score(tokens.source, split, f"{len(unwanted):,} document(s)", use)
        self._unwanted[split] = unwanted
        self._kept[split] = without_documents(tokens, entry, unwanted)
        return [f"left out of {split}: {count:,} of {len(unwanted):,} documents, also {use}"]

    def _is_cut_from_one_text(self, split: str) -> bool:
        is_cut = super()._is_cut_from_one_text(split)
        return is_cut and len(self._tokenised["train"].documents()) <= 1

    def _digests(self, split: str) -> dict[str, str]:
        """Each tokenizer cuts by its own tokens, so a text is its documents and a share."""
        val, kept = self.splits[split], self._tokens(split)
        entry, origin = self._entry(val), self._origin(val)
        is_whole, is_stream = len(val) == len(self._found[origin]), self._tokens_needed(origin)
        cuts = is_whole or ("val" not in self._texts and self.val_fraction, self._holdout or 0)
        is_capped = len(val) - 1 == self.val_tokens
        share = f"{len(val) / len(self._found[origin]):.2g}" if is_capped else 1
        text = key_of(np.ascontiguousarray(entry.documents()[:, 1]).data).hex()
        if is_stream or kept is not val:  # the entry as a whole does not tell
            return super()._digests(split)
        return {
            "validation": entry_name(entry.sha256, val.start, val.stop),
            "documents": entry_name(text, cuts, share),
        }

    def _counts_bytes(self) -> bool:
        held_out = [tokens for split, tokens in self.splits.items() if split != "train"]
        return all(tokens.start >= self._entry(tokens).bytes_from for tokens in held_out)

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

    def _further_checks(self) -> list[str]:
        return [f"documents: {sum(len(entry.documents()) for entry in self._tokenised.values()):,}"]


class TextDataModule(DocumentDataModule):
    """Text of your own.

    Args:
        root: A file or a folder of plain text, JSON Lines, CSV or parquet.
        encoding: That of the files, such as cp1252 or utf-16. With utf-8:replace, a stray byte
            reads as U+FFFD.
    """

    def __init__(self, root: str | None = None, *, encoding: str = UTF_8, **options: Any) -> None:
        super().__init__(**options)
        require_encoding(encoding)
        self.root, self.reading = root, replace(self.reading, encoding=encoding)

    def find_files(self) -> dict[str, list[Path]]:
        is_wanted = partial(is_text_file, reading=self.reading)
        files, self._left_out = files_by_split(self.root, self.declared, is_wanted)
        return files

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        return self.find_files()

    @cached_property
    def _texts(self) -> dict[str, list[Text]]:
        return {
            split: [TextFile(self.reading, path) for path in paths]
            for split, paths in self._files.items()
        }

    def _unused_options(self, stage: str) -> dict[str, str]:
        unused = super()._unused_options(stage)
        if not any(kind_of(file) in TABLES for files in self._files.values() for file in files):
            given = {"column": self.reading.column != "text", "join_rows": self.reading.join_rows}
            unused |= dict.fromkeys(filter(given.get, given), "every file is read as plain text")
        if self.root is None:
            given = {"splits": bool(self.declared), "encoding": self.reading.encoding != UTF_8}
            unused |= dict.fromkeys(filter(given.get, given), "this text comes as one UTF-8 file")
        return unused


class BundledTextDataModule(TextDataModule):
    """A text that comes with Python, and so needs no download."""

    takes_root = False
    file_stem: ClassVar[str]

    def passages(self) -> Iterable[str]:
        raise NotImplementedError

    def find_files(self) -> dict[str, list[Path]]:
        self.refuse_unused_root(self.root)
        # Many paragraphs repeat others, which would put training text into validation.
        paragraphs = re.split(r"\n{2,}", "\n\n".join(self.passages()))
        text = "\n\n".join(dict.fromkeys(paragraphs))
        path = self.cache_dir / "text" / f"{self.file_stem}-{entry_name(text)}.txt"

        def is_intact() -> bool:
            return path.exists() and path.read_text("utf-8", "replace") == text

        if not is_intact():
            with sole_writer(path):
                if not is_intact():
                    write_text(path, text)
        return {"train": [path]}


class PythonDocsDataModule(BundledTextDataModule):
    """The language reference that comes with Python: half a megabyte of English."""

    file_stem = "python_docs"

    def passages(self) -> Iterable[str]:
        from pydoc_data.topics import topics

        return topics.values()


class PythonLibraryDataModule(BundledTextDataModule):
    """The source of the top-level modules of Python's standard library: over four megabytes."""

    file_stem = "python_library"

    def passages(self) -> Iterable[str]:
        files = Path(sysconfig.get_path("stdlib")).glob("*.py")
        modules = [file for file in files if file.stem in sys.stdlib_module_names]
        # Shuffled, so that related modules do not all fall into one split.
        modules.sort(key=lambda file: entry_name(file.name))
        return [file.read_text("utf-8") for file in modules]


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
        folder = self.cache_dir / "shakespeare"
        path = folder / self.source.filename
        if not path.exists():
            if not self.download:
                advice = self.source.advice(folder)
                raise NotDownloaded(f"data.root: the text is not here; {advice}")
            self.source.fetch_into(folder)
        return {"train": [path]}

    def data_summary(self, stage: str) -> DataSummary:
        summary = super().data_summary(stage)
        files = [file for files in self._files.values() for file in files]
        with open_text(files[0], self.reading.encoding) as file:  # whatever its line endings
            checksum = hashlib.sha256(file.read(_SHAKESPEARE_LENGTH + 1).encode()).hexdigest()
        is_published = len(files) == 1 and checksum == self.source.checksum
        if not is_published and stage == "fit":
            raise InputError(
                f"data.root: {listed(files, 1)} is not the published Shakespeare text; for other "
                "text, use --data.name text --data.tokenizer characters"
            )
        return replace(summary, is_complete=is_published)

    def expected_summary(self) -> DataSummary | None:
        changed = self.root is not None or self.given_size or self._holdout
        if changed or self.tokenizer_name != Characters.name:
            return None
        length = _SHAKESPEARE_LENGTH
        train = self.training_tokens(length)
        targets = min(length - train - 1, self.val_tokens or length)
        ids = torch.ones(2, self.context, dtype=torch.int64)
        return DataSummary(
            facts={"vocab_size": 65, "context": self.context, "knows_bytes": True},
            sizes={"train": max(1, train // self.context - 1), "val": -(-targets // self.context)},
            example_batch=(ids, ids, ids),
            is_complete=True,
        )
