"""What all data for language models shares: the splits, their windows and the vocabulary."""

import hashlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from orthores.data.base import DataModule, no_test_split, splits_of
from orthores.data.plan import computed_order, is_number, require, require_count, spread_indices
from orthores.data.summary import NO_KEYS, USES, DataCheck, DataSummary, History, Seen, TrainedOn
from orthores.data.text.overlap import not_in, overlap_of, passages_of, shared_fraction
from orthores.data.text.windows import ScoringWindows, TrainingWindows
from orthores.errors import InputError
from orthores.formats.cache import cache_folder
from orthores.formats.files import NAMES_SHOWN, listed
from orthores.formats.split_names import SPLITS, Declared
from orthores.formats.text.tokens import Tokens
from orthores.formats.text.vocabulary import Vocabulary, from_description, named_vocabulary

_SAMPLED_PLACES, _SAMPLED_TOKENS = 32, 64
_VAL_FRACTION = 0.1
_MAX_REMEMBERED_DOCUMENTS = 1 << 20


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
        splits: What each of train, val and test holds, where the names do not say: patterns of
            files or folders, from root, or else the names of splits on the Hub.
        max_overlap: The largest share of a scored text that may also stand in the training text,
            as quotations and boilerplate do. More is refused.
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
        splits: Declared | None = None,
        max_overlap: float = 0.02,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        require_count("context", context, 1, 1 << 20)
        fraction = is_number(val_fraction) and 0 < val_fraction < 1
        require(fraction, "val_fraction", "a number between 0 and 1", val_fraction)
        share = holdout is None or (is_number(holdout) and 0 <= holdout < 1)
        require(share, "holdout", "a number from 0 to below 1", holdout)
        share = is_number(max_overlap) and 0 <= max_overlap <= 1
        require(share, "max_overlap", "a number from 0 to 1", max_overlap)
        if vocab_size is not None:
            require_count("vocab_size", vocab_size, 1, 1 << 24)
        if val_tokens is not None:
            require_count("val_tokens", val_tokens, 1)
        self.context = self.units_per_example = context
        self.tokenizer, self.val_fraction, self.val_tokens = tokenizer, val_fraction, val_tokens
        self.given_size = vocab_size
        self.network_tokenizer: str | None = None
        self.recalled: Vocabulary | None = None
        self.declared, self._holdout, self._max_overlap = splits, holdout, max_overlap
        self.cache_dir = cache_folder(None)
        self._left_out: Sequence[object] = []
        self._kept: dict[str, Tokens] = {}  # what is scored of a split, if that is not all of it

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

    def _sources(self, split: str) -> Sequence[object]:
        """The files of a split as it is found."""
        return []

    def _cut_validation(self, whole: Tokens) -> tuple[Tokens, Tokens]:
        cut = self.training_tokens(len(whole))
        return whole[:cut], whole[cut:]

    def _document_keys(self, tokens: Tokens) -> np.ndarray:
        """Of the documents that lie wholly in these tokens, where documents are known."""
        return NO_KEYS

    def _leave_out_documents(self, split: str, keys: np.ndarray, use: str) -> list[str]:
        return []

    def _is_cut_from_one_text(self, split: str) -> bool:
        """Such a text may repeat itself, and is still scored as it stands."""
        return self._origin(self.splits[split]) == "train"

    def _counts_bytes(self) -> bool:
        """Whether the held-out tokens' bytes are those of the text that they came from."""
        return True

    @property
    def _has_own_fraction(self) -> bool:
        return self.val_fraction != _VAL_FRACTION

    def _unused_options(self, stage: str) -> dict[str, str]:
        """Those that are set and would change nothing, each with the reason."""
        unused = {}
        if self._has_own_fraction and "val" in self._found:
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
    def _uncapped(self) -> dict[str, Tokens]:
        splits = dict(self._found)
        if self._is_other_text and len(splits) == 1:
            splits = dict.fromkeys(("val", "test"), *splits.values())
        if "train" in splits and "val" not in splits:
            splits["train"], splits["val"] = self._cut_validation(splits["train"])
        share = self._applied("holdout", self._holdout)
        if share and "train" in splits and "test" not in splits:
            whole = splits["train"]
            cut = int(len(whole) * (1 - share))
            splits = {"train": whole[:cut], "val": whole[cut:], "test": splits["val"]}
        return splits

    @cached_property
    def splits(self) -> dict[str, Tokens]:
        splits, cap = dict(self._uncapped), self._applied("val_tokens", self.val_tokens)
        if cap and "val" in splits:
            splits["val"] = splits["val"][: cap + 1]
        return splits

    def _tokens(self, split: str) -> Tokens:
        if split not in self.splits:
            source = next(iter(self._found.values())).source
            if split == "test" and "train" in self.splits:
                raise no_test_split(source)
            raise InputError(f"{source}: has no {split} split; name a file for it")
        return self._kept.get(split, self.splits[split])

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
        tokens, needed = self._tokens(split), self.context + 1 if split == "train" else 2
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

    def setup(self, stage: str = "fit") -> None:
        self.notes = [*self._own_copies] if self._scored is None else []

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
        return DataSummary(
            facts=self.facts(),
            sizes={name: self.split_size(name) for name in names},
            example_batch=self.fixed_batch(2, names[-1]),
            settings={"fingerprint": f"{self.fingerprint()}-{vocabulary}"},
            basis={"tokenizer": vocabulary, **self._digests(names[-1])},
            notes=tuple(self._account(self.splits if stage == "fit" else names, NAMES_SHOWN)),
        )

    def _digests(self, split: str) -> dict[str, str]:
        return {"validation": _sampled_digest({"val": self._tokens(split)})}

    def _origin(self, tokens: Tokens) -> str:
        """The split of the files that they were cut from."""
        return next(name for name, whole in self._found.items() if whole.shards is tokens.shards)

    def _account(self, names: Collection[str], most: int | None) -> Iterator[str]:
        """Where each split comes from, with at most `most` names of files in a line."""
        for split in filter(names.__contains__, SPLITS):
            tokens = self.splits[split]
            origin = self._origin(tokens)
            whole, files = self._found[origin], listed(self._sources(origin), most)
            part = f"tokens {tokens.start:,} to {tokens.stop:,} of the {len(whole):,} in"
            windows = self.split_size(split) if len(tokens) > 1 else 0
            capped = split == "val" and len(tokens) - 1 == self.val_tokens
            yield (
                f"{split}: {len(self._tokens(split)):,} tokens in {windows:,} windows of "
                f"{self.context}, "
                f"from {part if len(tokens) < len(whole) else 'all of'} {files or tokens.source}"
                + (", as far as data.val_tokens allows" if capped else "")
            )
        if self._left_out:
            yield f"left out: {listed(self._left_out, most)}"
        yield from self.notes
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
        lines += [*self._further_checks(), f"A training window: {window!r}"]
        return DataCheck("\n".join([*lines, "Every token is within the vocabulary."]), True)

    def _further_checks(self) -> list[str]:
        return []

    # Keeping what a model has seen out of its scores.

    @cached_property
    def _own_copies(self) -> list[str]:
        """Leaves out of each scored split what the others have, and says so."""
        if "train" not in self.splits:
            return []
        notes = []
        for split, earlier in ("val", "train"), ("test", "train"), ("test", "val"):
            if split not in self.splits:
                continue
            source, use = self._uncapped[earlier], USES[earlier]
            notes += self._leave_out_documents(split, self._document_keys(source), use)
            if not self._is_cut_from_one_text(split):
                share = overlap_of(source, self._tokens(split), self.cache_dir)
                self._limit_overlap(split, share, use)
        return notes

    def leave_out_seen(self, memory: Mapping[str, Any], stage: str) -> list[str]:
        history = History.in_memory(memory)
        if stage == "fit":
            self._history = history
        split, notes = splits_of(stage)[-1], []
        for use, seen in history.barred_from(split).items():
            notes += self._leave_out_documents(split, seen.keys, use)
            for passages in seen.passages:
                self._limit_overlap(split, shared_fraction(passages, self._tokens(split)), use)
        return notes

    def _limit_overlap(self, split: str, share: float, use: str) -> None:
        if share > self._max_overlap:
            raise InputError(
                f"{self.splits[split].source}: about {share:.0%} of the {split} split is text that "
                f"is also {use}; score other text, or raise data.max_overlap if that much is meant",
                key="data.max_overlap",
            )

    def _own_history(self) -> History:
        """Without the passages that are in its own scored splits, which have been accepted."""

        def seen(split: str, *later: str) -> Seen:
            tokens = self._uncapped[split]
            keys, passages = self._document_keys(tokens), passages_of(tokens)
            for name in filter(self.splits.__contains__, later):
                passages = not_in(passages, self._uncapped[name])
            return Seen(np.array(keys[:_MAX_REMEMBERED_DOCUMENTS]), (passages,))

        return History(seen("train", "val", "test"), seen("val", "test"))

    # What weights expect of the tokens.

    def memory(self) -> dict[str, Any]:
        return {
            "vocabulary": self.vocabulary.description() if self.vocabulary else None,
            "context": self.context,
            "trained_on": {"fingerprint": self.fingerprint(), "tokens": len(self.splits["train"])},
            **(self._own_history() | self._history).as_memory(),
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
        if not (trained := memory.get("trained_on")):
            return
        is_same = trained["fingerprint"] == self.fingerprint()
        if self._scored and not (is_same or self._is_other_text or "seen" in memory):
            raise InputError(
                f"{self._tokens('val').source}: the run's text has changed or is divided in "
                "another way, and these weights do not record what they were trained on; restore "
                "the text, or declare its old splits with data.splits"
            )
        if is_same and trained["tokens"] > len(self.splits["train"]):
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
