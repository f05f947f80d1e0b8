"""What all data for language models shares: the splits, their windows and the vocabulary."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from orthores.data.base import DataModule, splits_of
from orthores.data.plan import is_number, require, require_count
from orthores.data.samplers import computed_order, spread_indices
from orthores.data.summary import DataCheck, DataSummary, TrainedOn
from orthores.data.text.windows import ScoringWindows, TrainingWindows
from orthores.errors import InputError
from orthores.formats.text.files import NAMES_SHOWN, listed, warn_of_doubtful_files
from orthores.formats.text.tokens import Tokens
from orthores.formats.text.vocabulary import Vocabulary, from_description, named_vocabulary

_SAMPLED_PLACES, _SAMPLED_TOKENS = 32, 64
_VAL_FRACTION = 0.1


class WindowDataModule(DataModule):
    """Windows of tokens. A subclass implements `choose_vocabulary` and `find_tokens`.

    Args:
        context: The tokens in a window.
        tokenizer: bytes, characters, or a Hugging Face tokenizer's name or folder. The default is
            the network's own if it has one, and otherwise the data set's.
        vocab_size: The number of token ids, which may be padded, as GPT-2's is to 50304. The
            default is the vocabulary's.
        val_fraction: The share of the tokens, at their end, that validates if no file is named for
            validation.
        val_tokens: Validate on at most this many targets, from the start of the split.
        holdout: Validate on this share of the training tokens instead, at their end, which keeps
            the usual validation text for `test`.
    """

    default_task = "language"
    fact_names = ("vocab_size", "context", "knows_bytes")
    unit = "tokens"
    epoch_order = staticmethod(computed_order)

    def __init__(
        self,
        *,
        context: int = 256,
        tokenizer: str | None = None,
        vocab_size: int | None = None,
        val_fraction: float = _VAL_FRACTION,
        val_tokens: int | None = None,
        holdout: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        require_count("context", context, 1, 1 << 20)
        fraction = is_number(val_fraction) and 0 < val_fraction < 1
        require(fraction, "val_fraction", "a number between 0 and 1", val_fraction)
        share = holdout is None or (is_number(holdout) and 0 <= holdout < 1)
        require(share, "holdout", "a number from 0 to below 1", holdout)
        if vocab_size is not None:
            require_count("vocab_size", vocab_size, 1, 1 << 24)
        if val_tokens is not None:
            require_count("val_tokens", val_tokens, 1)
        self.context = self.units_per_example = context
        self.tokenizer, self.val_fraction, self.val_tokens = tokenizer, val_fraction, val_tokens
        self.given_size = vocab_size
        self.network_tokenizer: str | None = None
        self.recalled: Vocabulary | None = None
        self._holdout = holdout
        self._left_out: list[Path] = []
        self._scored: TrainedOn | None = None

    # What a subclass says.

    def choose_vocabulary(self) -> Vocabulary | None:
        """None if the tokens' meaning is not known."""
        raise NotImplementedError

    def find_tokens(self) -> dict[str, Tokens]:
        """`train`, and `val` and `test` if the set has them."""
        raise NotImplementedError

    def ids_in_use(self) -> int:
        """The size of the vocabulary without padding."""
        assert self.vocabulary is not None
        return self.vocabulary.size

    def fingerprint(self) -> str:
        """Tells sets apart by their sizes and a sample of their tokens, since they may be huge."""
        return _sampled_digest(self._found)

    def notes(self) -> list[str]:
        """Further lines for `check-data`."""
        return []

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        return {}

    def _counts_bytes(self) -> bool:
        """Whether the held-out tokens' bytes are those of the text that they came from."""
        return True

    def _unused_options(self, stage: str) -> dict[str, str]:
        """Those that are set and would change nothing, each with the reason."""
        unused = {}
        if self.val_fraction != _VAL_FRACTION and "val" in self._found:
            unused["val_fraction"] = f"{self._found['val'].source} is named for validation"
        if self._holdout and "test" in self._found:
            unused["holdout"] = f"{self._found['test'].source} is the test split already"
        if self.val_tokens and stage == "test" and self._scored:
            unused["val_tokens"] = "test scores all of its split"
        return unused

    # The tokens and their windows.

    @cached_property
    def vocabulary(self) -> Vocabulary | None:
        return self.recalled or self.choose_vocabulary()

    @property
    def vocab_size(self) -> int:
        used = self.ids_in_use()
        size = self.given_size or used
        require(size >= used, "vocab_size", f"at least the vocabulary's {used}", size)
        return size

    @cached_property
    def _found(self) -> dict[str, Tokens]:
        return self.find_tokens()

    @cached_property
    def splits(self) -> dict[str, Tokens]:
        splits = dict(self._found)
        if self._is_other_text and len(splits) == 1:
            splits = dict.fromkeys(("val", "test"), *splits.values())
        if "train" in splits and "val" not in splits:
            whole = splits["train"]
            cut = self.training_tokens(len(whole))
            splits |= {"train": whole[:cut], "val": whole[cut:]}
        if (
            "train" in splits
            and "test" not in splits
            and (share := self._applied("holdout", self._holdout))
        ):
            whole = splits["train"]
            cut = int(len(whole) * (1 - share))
            splits = {"train": whole[:cut], "val": whole[cut:], "test": splits["val"]}
        if "val" in splits and (cap := self._applied("val_tokens", self.val_tokens)):
            splits["val"] = splits["val"][: cap + 1]
        return splits

    @cached_property
    def _is_other_text(self) -> bool:
        """Whether this is other text than the scored weights were trained on, moved or not."""
        if self._scored is None:
            return False
        root, seen = getattr(self, "root", None), self._scored.memory.get("trained_on") or {}
        elsewhere = root is not None and root != self._scored.options.get("root")
        return elsewhere and seen.get("fingerprint") != self.fingerprint()

    def _applied(self, name: str, value: Any) -> Any:
        """What a run chose for its own text does not shorten another."""
        scored = self._scored
        is_the_runs = scored and name not in scored.flagged and scored.options.get(name) == value
        return None if is_the_runs and self._is_other_text else value

    def training_tokens(self, total: int) -> int:
        return int(total * (1 - self.val_fraction))

    @property
    def _token_bytes(self) -> np.ndarray | None:
        return self.vocabulary.token_bytes if self.vocabulary and self._counts_bytes() else None

    @property
    def _start(self) -> int | None:
        return self.vocabulary.start if self.vocabulary else None

    def batch_reader(self, split: str) -> TrainingWindows | ScoringWindows:
        if split not in self.splits:
            raise InputError(
                f"{next(iter(self._found.values())).source}: has no {split} split; for one, put a "
                f"file with {split} as its name beside the others, and give the folder as data.root"
                + (", or train with data.holdout" if split == "test" else "")
            )
        tokens, needed = self.splits[split], self.context + 1 if split == "train" else 2
        if len(tokens) < needed:
            raise InputError(
                f"{tokens.source}: is too short; its {split} split has {len(tokens):,} token(s), "
                f"and with a context of {self.context} it needs at least {needed}"
            )
        if split == "train":
            repeats = self.plan is not None and self.plan.repeats_first_epoch
            return TrainingWindows(
                tokens, self.context, self.options.seed, not repeats, self._start
            )
        return ScoringWindows(tokens, self.context, self._token_bytes, self._start)

    def split_size(self, split: str) -> int:
        return len(self.batch_reader(split))

    def facts(self) -> dict[str, Any]:
        return {
            "vocab_size": self.vocab_size,
            "context": self.context,
            "knows_bytes": self._token_bytes is not None,
        }

    def data_summary(self, stage: str) -> DataSummary:
        names = splits_of(stage)
        vocabulary = self.vocabulary.digest if self.vocabulary else "ids"
        if self._start is not None:
            vocabulary += f"-{self._start}"
        for name, reason in self._unused_options(stage).items():
            if self._scored is None or name in self._scored.flagged:
                raise InputError(f"data.{name} would have no effect, since {reason}; leave it out")
        if stage == "fit" and (root := getattr(self, "root", None)):
            warn_of_doubtful_files(self._files, self._left_out, Path(root).expanduser())
        return DataSummary(
            facts=self.facts(),
            sizes={name: self.split_size(name) for name in names},
            example_batch=self.fixed_batch(2, names[-1]),
            settings={"fingerprint": f"{self.fingerprint()}-{vocabulary}"},
            basis={"tokenizer": vocabulary, **self._digests(names[-1])},
            notes=tuple(self._account(self.splits if stage == "fit" else names, NAMES_SHOWN)),
        )

    def _digests(self, split: str) -> dict[str, str]:
        return {"validation": _sampled_digest({split: self.splits[split]})}

    def _origin(self, split: str) -> str:
        """The split of the files that it was cut from."""
        shards = self.splits[split].shards
        return next(name for name, whole in self._found.items() if whole.shards is shards)

    def _account(self, names: Collection[str], most: int | None) -> Iterator[str]:
        """Where each split comes from, with at most `most` names of files in a line."""
        for split in filter(names.__contains__, ("train", "val", "test")):
            tokens, origin = self.splits[split], self._origin(split)
            whole, files = self._found[origin], listed(self._files.get(origin, []), most)
            part = f"tokens {tokens.start:,} to {tokens.stop:,} of the {len(whole):,} in"
            windows = self.split_size(split) if len(tokens) > 1 else 0
            capped = split == "val" and len(tokens) - 1 == self.val_tokens
            yield (
                f"{split}: {len(tokens):,} tokens in {windows:,} windows of {self.context}, "
                f"from {part if len(tokens) < len(whole) else 'all of'} {files or tokens.source}"
                + (", as far as data.val_tokens allows" if capped else "")
            )
        if self._left_out:
            yield f"left out: {listed(self._left_out, most)}"
        if not self._counts_bytes():
            yield (
                "There is no score in bits per byte: the tokenizer changes or drops some of this "
                "text, or reads it as special tokens."
            )

    def check_examples(self) -> DataCheck:
        summary = self.open_splits()
        lines = [f"vocabulary: {self.vocabulary or f'{self.vocab_size:,} ids with no tokenizer'}"]
        for split, tokens in self.splits.items():
            self.split_size(split)
            deque(tokens.pieces(), 0)  # reading a token checks it
        lines += self._account(self.splits, None)
        ids = self.batch_reader("train")[np.array([summary.sizes["train"] // 2])][0][0].tolist()
        window = self.vocabulary.decode(ids) if self.vocabulary else ids
        lines += [*self.notes(), f"A training window: {window!r}"]
        return DataCheck("\n".join([*lines, "Every token is within the vocabulary."]), True)

    # What weights expect of the tokens.

    def memory(self) -> dict[str, Any]:
        return {
            "vocabulary": self.vocabulary.description() if self.vocabulary else None,
            "context": self.context,
            "trained_on": {"fingerprint": self.fingerprint(), "tokens": len(self.splits["train"])},
        }

    def recall(self, memory: Mapping[str, Any]) -> None:
        """`memory` holds a whole `vocabulary`, or a network's names its own `tokenizer`."""
        if "vocabulary" in vars(self):  # it has been chosen, and a network may be built for it
            self.check_memory(memory)
            return
        if stored := memory.get("vocabulary"):
            vocabulary = from_description(stored)
            if self.tokenizer in (None, vocabulary.name):
                self.recalled = vocabulary
        else:
            self.network_tokenizer = memory.get("tokenizer")

    def check_memory(self, memory: Mapping[str, Any]) -> None:
        self._refuse_training_text(memory)
        own, name = self.vocabulary, memory.get("tokenizer")
        if own is None or own.name == name:
            return
        if stored := memory.get("vocabulary"):
            trained = from_description(stored)
        elif name:
            trained = named_vocabulary(name)
        else:
            return
        if trained.digest != own.digest:
            raise InputError(
                f"the weights were trained with the vocabulary {trained}, and would misread this "
                f"data, which has another: {own}",
                key="data.tokenizer",
            )

    def _refuse_training_text(self, memory: Mapping[str, Any]) -> None:
        seen = memory.get("trained_on")
        same_tokens = seen and seen["fingerprint"] == self.fingerprint()
        if seen and same_tokens and seen["tokens"] > len(self.splits["train"]):
            option = (
                f"holdout: {self._holdout}"
                if self._holdout
                else f"val_fraction: {self.val_fraction}"
            )
            raise InputError(f"data.{option} would score the model on text that it was trained on")

    def open_for_scoring(self, trained: TrainedOn, stage: str) -> DataSummary:
        """Any context is taken. Whether the network can read it is not for the data to say."""
        self._scored = trained
        sizes = {name: size for name, size in trained.architecture.items() if name != "context"}
        return super().open_for_scoring(replace(trained, architecture=sizes), stage)


def _sampled_digest(splits: Mapping[str, Tokens]) -> str:
    digest = hashlib.sha256()
    for split, tokens in sorted(splits.items()):
        starts = spread_indices(len(tokens), _SAMPLED_PLACES).tolist()
        digest.update(f"{split} {len(tokens)}".encode())
        digest.update(tokens.windows(starts, _SAMPLED_TOKENS).tobytes())
    return digest.hexdigest()[:16]
