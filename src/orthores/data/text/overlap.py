"""Finding text that stands in two places: whole documents by their keys, the rest by a sample."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from orthores.data.plan import spread_indices
from orthores.data.summary import NO_KEYS, KeySet, Passages
from orthores.formats.cache import Index, cached_index, entry_name, index_path
from orthores.formats.files import stamp_files
from orthores.formats.text.token_cache import Tokenised
from orthores.formats.text.tokens import Tokens

_MAX_PASSAGES = 4096
_BLOCK_TOKENS, _MAX_BLOCKS = 1 << 15, 128  # so much of a text is searched for passages
_MIXER = np.int64(0x5851F42D4C957F2D)


def documents_in(tokens: Tokens, entry: Tokenised) -> np.ndarray:
    """The rows of `entry.documents()` that these of its tokens touch."""
    documents = entry.documents()
    first, end = (bisect_left(documents[:, 0], at) for at in (tokens.start + 1, tokens.stop))
    return documents[max(first - 1, 0) : end]


def whole_documents_in(tokens: Tokens, entry: Tokenised) -> np.ndarray:
    documents = entry.documents()
    first, end = (bisect_left(documents[:, 0], at) for at in (tokens.start, tokens.stop + 1))
    return documents[first : end if tokens.stop == entry.tokens else max(end - 1, 0)]


def without_documents(tokens: Tokens, entry: Tokenised, unwanted: np.ndarray) -> Tokens:
    """`unwanted` has a flag for each of `documents_in(tokens, entry)`."""
    edges = np.append(documents_in(tokens, entry)[:, 0], tokens.stop).clip(tokens.start)
    changes = np.flatnonzero(np.diff(unwanted, prepend=True, append=True))
    kept = edges[changes].reshape(-1, 2)
    if unwanted[0] and len(kept):  # nothing parts the first document from another
        kept[0, 0] = min(kept[0, 0] + entry.gap, kept[0, 1])
    width = np.dtype(entry.dtype).itemsize
    shards = [replace(entry.shard, count=b - a, offset=a * width) for a, b in kept.tolist()]
    return Tokens.of(shards, tokens.source, tokens.vocab_size)


def passages_of(tokens: Tokens) -> Passages:
    length = _passage_length(tokens)
    count = min(len(tokens) // length, _MAX_PASSAGES)
    # A few at a time, since the pages around each stay in memory while a file is mapped.
    groups = np.array_split(spread_indices(len(tokens), count), 64)
    keys = [_passage_keys(tokens.windows(starts.tolist(), length), length) for starts in groups]
    return Passages(np.unique(np.concatenate(keys)), len(tokens) / max(count, 1))


def not_in(passages: Passages, tokens: Tokens) -> Passages:
    found = [keys for keys, _, _ in _matches(passages, tokens)]
    return replace(passages, keys=np.setdiff1d(passages.keys, np.concatenate([NO_KEYS, *found])))


def shared_fraction(passages: Passages, tokens: Tokens) -> float:
    """About how much of `tokens` is also in the text that the passages are from."""
    found, covered, searched, length = [NO_KEYS], 0, 0, _passage_length(tokens)
    for keys, places, size in _matches(passages, tokens):
        found.append(keys)
        covered += np.diff(places, prepend=-length).clip(max=length).sum()
        searched += size
    counts = np.unique(np.concatenate(found), return_counts=True)[1]
    if len(counts) < 2:  # one passage may be a stock phrase
        return 0.0
    # A passage that occurs once stands for its neighbours too. One that recurs is boilerplate.
    around = (counts == 1).sum() * (passages.spacing - length)
    return min(1.0, (covered + around) / searched)


def overlap_of(earlier: Tokens, tokens: Tokens, cache: Path) -> float:
    """The `shared_fraction` of two texts, which is worked out once."""
    files = [shard.path for shard in (*earlier.shards, *tokens.shards)]
    stamp = entry_name(earlier, tokens, stamp_files(dict.fromkeys(files)))

    def build() -> Index:
        return {"share": np.array(shared_fraction(passages_of(earlier), tokens))}

    return float(cached_index(index_path(cache, stamp), stamp, build)["share"])


def _passage_length(tokens: Tokens) -> int:
    """About fifty words, in bytes or in subwords. It is a power of two."""
    return 256 if tokens.vocab_size <= 1024 else 64


def _matches(passages: Passages, tokens: Tokens) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """For each searched block: the keys that are found, their places, and its size."""
    known, blocks = KeySet(passages.keys), -(-len(tokens) // _BLOCK_TOKENS)
    for start in (spread_indices(blocks, _MAX_BLOCKS) * _BLOCK_TOKENS).tolist():
        size = min(_BLOCK_TOKENS, len(tokens) - start)
        keys = _passage_keys(tokens.windows([start], size), _passage_length(tokens))[0]
        places = np.flatnonzero(known.holds(keys))
        yield keys[places], places, size


def _passage_keys(rows: np.ndarray, length: int) -> np.ndarray:
    """A key for the passage at each place. Each round joins two halves, so it doubles a length."""
    keys, half = rows + 1, 1
    while half < length:
        keys = keys[:, :-half] * (_MIXER + 2 * half) + keys[:, half:]
        half *= 2
    return keys * _MIXER
