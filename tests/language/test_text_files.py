"""Text as users have it."""

import bz2
import gzip
import hashlib
import json
import lzma
import threading
import warnings
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orthores.cli import main
from orthores.data import ShakespeareDataModule, create_datamodule
from orthores.errors import InputError
from orthores.formats.download import Download
from orthores.formats.text.documents import Reading, TextFile
from orthores.formats.text.vocabulary import Subwords, named_vocabulary
from tests.commands import output, refusal
from tests.language.samples import TINY, ids_of, opened, prose, text_of, write_tokenizer

TEXT = prose()
DOCUMENTS = [prose(40, seed) for seed in range(3)]
JOINED = "\n\n".join(DOCUMENTS)


def json_lines(values, key="text"):
    return "".join(json.dumps({"id": 1, key: value}) + "\n" for value in values)


@pytest.mark.parametrize("tokenizer", ["bytes", "characters"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_plain_text_however_it_was_saved(tmp_path, encoding, ending, tokenizer):
    (tmp_path / "a.txt").write_bytes(TEXT.replace("\n", ending).encode(encoding))
    assert text_of(opened("text", tmp_path / "a.txt", tokenizer=tokenizer)) == TEXT


@pytest.mark.parametrize("suffix", [".txt", ".jsonl", ".csv"])
@pytest.mark.parametrize(
    ("encoding", "line"), [("cp1252", 3), ("utf-16", 1), ("utf-16-le", "[13]")]
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, suffix, encoding, line):
    rows = ["plain", "words", "un café " * 20]
    lines = {".jsonl": [f'{{"text": "{row}"}}' for row in rows], ".csv": ["text", *rows[1:]]}
    path = tmp_path / f"a{suffix}"
    path.write_bytes("\n".join(lines.get(suffix, rows)).encode(encoding))
    with pytest.raises(InputError, match=rf"a\{suffix}: line {line}: .*data\.encoding"):
        opened("text", tmp_path)
    assert text_of(opened("text", tmp_path, encoding=encoding)).endswith(rows[-1])


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.parquet"])
def test_a_replacement_character_that_the_text_holds_is_valid(tmp_path, name):
    text = "\ufffd" * len(TEXT) + TEXT
    if name == "a.parquet":
        pq.write_table(pa.table({"text": [text]}), tmp_path / name)
    else:
        (tmp_path / name).write_text(json_lines([text]) if name == "a.jsonl" else text, "utf-8")
    with warnings.catch_warnings(action="error"):
        assert text_of(opened("text", tmp_path)) == text


def test_opening_data_on_a_login_node_gives_no_advice_on_srun(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    with warnings.catch_warnings(action="error"):
        assert text_of(opened("text", tmp_path)) == TEXT


@pytest.mark.parametrize(("encoding", "cut"), [("utf-8", b"\xe2\x82"), ("utf-16", b"a")])
def test_a_cut_character_is_refused(tmp_path, encoding, cut):
    (tmp_path / "a.txt").write_bytes(TEXT.encode(encoding) + cut)
    with pytest.raises(InputError, match=rf"a\.txt: line {TEXT.count(chr(10)) + 1}: "):
        opened("text", tmp_path, encoding=encoding)


def test_stray_bytes_are_replaced_if_that_is_asked_for(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"caf\xe9 " + TEXT.encode())
    assert text_of(opened("text", tmp_path, encoding="utf-8:replace")) == f"caf\ufffd {TEXT}"


def write_texts(root, names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(prose(40, seed), "utf-8")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("train/train.txt", "train/val.txt"),
        ("train/a.txt", "train/dev/a.txt"),
        ("a.txt", "val/train.txt"),
        ("a.txt", "val_clean.txt"),
        ("train.txt", "input.txt"),
    ],
)
def test_a_file_whose_split_is_in_doubt_is_refused_until_it_is_declared(tmp_path, first, second):
    write_texts(tmp_path, [first, second])
    with pytest.raises(InputError, match=rf"{second}: .*--data\.splits"):
        opened("text", tmp_path)
    data = opened("text", tmp_path, splits={"train": "**/*.txt", "val": second})
    assert [text_of(data, split) for split in ("train", "val")] == DOCUMENTS[:2]


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"dev": "a.txt"}, "the splits are train, val and test"),
        ({"train": "c*"}, "nothing in .* matches 'c\\*'"),
        ({"train": "a.txt", "val": "b.txt", "test": "b*"}, "is in both val and test"),
    ],
)
def test_bad_declared_splits(tmp_path, splits, message):
    write_texts(tmp_path, ["a.txt", "b.txt"])
    with pytest.raises(InputError, match=message):
        opened("text", tmp_path, splits=splits)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json.gz", "a.parquet", "folder"])
def test_documents_are_joined_and_empty_ones_skipped(tmp_path, name):
    values = ["", DOCUMENTS[0], None, " \n", DOCUMENTS[1].replace("\n", "\r\n"), DOCUMENTS[2]]
    lines = ("\n" + json_lines(values)).replace("\n", "\r\n\r\n").encode("utf-8-sig")
    if name == "a.parquet":
        pq.write_table(pa.table({"text": values}), tmp_path / name, row_group_size=2)
    elif name == "folder":
        for number, value in enumerate(values):
            (tmp_path / f"{number}.txt").write_bytes((value or "").encode())
        for other in "README.md", ".hidden.txt", "info.json":
            (tmp_path / other).write_text("not a part of the set")
    else:
        (tmp_path / name).write_bytes(gzip.compress(lines) if name.endswith("gz") else lines)
    assert text_of(opened("text", tmp_path)) == JOINED


def test_half_a_surrogate_pair_in_json(tmp_path):
    (tmp_path / "a.jsonl").write_text(json_lines([f"\ud83d{TEXT}"], "body"))
    with pytest.raises(InputError, match=r"a\.jsonl: .*surrogates"):
        opened("text", tmp_path, column="body")


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "val.txt", "test.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("train/the_test_of_time.txt", "validation/a.txt", "test/a.txt"),
        ("train.txt", "dev.txt", "test.txt"),
        ("training.txt", "eval_set.txt", "testSet.txt"),
        ("a.txt", "data/validation-00000-of-00001.txt", "TEST_1.TXT"),
    ],
)
def test_files_are_split_by_name(tmp_path, names):
    for name, text in zip(names, DOCUMENTS, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, "utf-8")
    data = opened("text", tmp_path)
    assert [text_of(data, split) for split in ("train", "val", "test")] == DOCUMENTS


def test_a_tokenizer_gives_its_own_tokens_for_a_text_of_many_pieces(tmp_path):
    tokenizer, long = write_tokenizer(tmp_path / "tokenizer"), prose(40_000, 1)
    (tmp_path / "a.txt").write_text(long, "utf-8")
    (tmp_path / "b.jsonl").write_text(json_lines([TEXT]))
    data = opened("text", tmp_path, tokenizer=str(tmp_path / "tokenizer"))
    ids = ids_of(data)
    assert ids == [*tokenizer.encode(long), tokenizer.eos_token_id, *tokenizer.encode(TEXT)]
    assert data.vocabulary.token_bytes[ids].sum() == len((long + TEXT).encode())


def test_bytes_are_counted_for_sentencepiece_and_not_for_a_lossy_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokens = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "é", "▁é"]
    pieces = Tokenizer(
        models.BPE({t: i for i, t in enumerate(tokens)}, [("▁", "é")], byte_fallback=True)
    )
    pieces.pre_tokenizer = pre_tokenizers.Metaspace()
    pieces.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    assert Subwords("a", pieces.to_str()).token_bytes[254:].tolist() == [1, 1, 1, 2, 3]
    words = Tokenizer(models.WordLevel({"?": 0, "and": 1}, "?"))
    assert Subwords("b", words.to_str()).token_bytes is None


def test_text_is_tokenised_once_until_it_or_the_cache_changes(tmp_path, monkeypatch):
    reads, read = [], TextFile.pieces
    monkeypatch.setattr(TextFile, "pieces", lambda *a: reads.append(1) or read(*a))
    path, cache = tmp_path / "a.txt", tmp_path / "cache"
    path.write_text(TEXT, "utf-8")
    first, second = (opened("text", path, cache_dir=str(cache)) for _ in range(2))
    assert (len(reads), first.fingerprint()) == (1, second.fingerprint())
    next(cache.rglob("*.tokens")).write_bytes(b"cut")
    assert text_of(opened("text", path, cache_dir=str(cache))) == TEXT
    path.write_text(TEXT.replace("grows", "grown", 1), "utf-8")
    assert opened("text", path, cache_dir=str(cache)).fingerprint() != first.fingerprint()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"Too short.", "is too short; its train split has 9 token(s)"),
        ("a.txt", b"", "is too short"),
        ("a.bin", b"".join(bytes([i % 65, 0]) for i in range(1, 999)), "line 1: is not text"),
        ("a.zip", gzip.compress(TEXT.encode()), "is a container"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2: has no column 'text', only ['body']"),
        ("a.jsonl", b'\n{"text": "a', "line 2: is not valid JSON"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1: text must be text, not list"),
        ("a.json", b'[{"text": "a"}]', "line 1: each line must hold one JSON object"),
        ("a.txt.gz", gzip.compress(TEXT.encode())[:-20], "Compressed file ended"),
        ("a.parquet", b"PAR1", "Parquet"),
        ("a.parquet", pa.table({"body": ["a"]}), "has no column 'text', only ['body']"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, capsys, name, content, message):
    path = tmp_path / name
    path.write_bytes(content) if isinstance(content, bytes) else pq.write_table(content, path)
    line = refusal(capsys, "check-data", "--data.name=text", f"--data.root={path}")
    assert f"{path}: {message}" in line and "\n" not in line


def test_a_tokenizer_that_is_not_there(tmp_path):
    with pytest.raises(InputError, match="cannot load the tokenizer"):
        named_vocabulary(str(tmp_path))


def table_bytes(suffix, rows):
    if suffix in (".csv", ".tsv"):
        frame = pd.DataFrame({"text": rows, "label": "LABEL"})
        return frame.to_csv(sep="," if suffix == ".csv" else "\t", index=False).encode()
    return ("\n\n".join(rows) if suffix == ".txt" else json_lines(rows)).encode()


@pytest.mark.parametrize("suffix", [".txt", ".jsonl", ".json", ".csv", ".tsv"])
@pytest.mark.parametrize("packing", ["", ".gz", ".bz2", ".xz", ".zst", ".lz4"])
def test_every_shard_of_a_folder_is_read(tmp_path, suffix, packing):
    pack = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
    pack[".zst"] = partial(pa.compress, codec="zstd", asbytes=True)
    pack[".lz4"] = partial(pa.compress, codec="lz4", asbytes=True)
    (tmp_path / "train.txt").write_text(TEXT, "utf-8")
    (tmp_path / f"validation{suffix}{packing}").write_bytes(
        pack[packing](table_bytes(suffix, DOCUMENTS))
    )
    assert text_of(opened("text", tmp_path), "val") == JOINED


def test_rows_can_be_the_lines_of_one_text(tmp_path):
    rows = ["", " = Title = \n", "", *DOCUMENTS]
    pq.write_table(pa.table({"text": rows}), tmp_path / "a.parquet")
    expected = "".join(row if row.endswith("\n") else row + "\n" for row in rows)
    assert text_of(opened("text", tmp_path, join_rows=True)) == expected


def test_one_long_record_is_read_in_pieces_and_has_the_tokens_of_the_whole(tmp_path):
    tokenizer, text = write_tokenizer(tmp_path / "hub"), prose(60_000)
    (tmp_path / "a.jsonl").write_text(json_lines([text]))
    pieces = [piece.text for piece in TextFile(Reading(), tmp_path / "a.jsonl").pieces()]
    assert "".join(pieces) == text and max(map(len, pieces)) < len(text) / 2
    data = opened("text", tmp_path / "a.jsonl", tokenizer=str(tmp_path / "hub"))
    assert ids_of(data) == tokenizer.encode(text)


def test_a_damaged_cache_is_made_again(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, "utf-8")
    options = {"root": tmp_path / "a.txt", "cache_dir": str(tmp_path / "cache")}
    opened("text", **options)
    (entry,) = (tmp_path / "cache").rglob("*.tokens")
    entry.write_bytes(entry.read_bytes()[:-64] + bytes(64))
    assert text_of(opened("text", **options)) == TEXT


@pytest.mark.parametrize("name", ["a.zip", "a.txt"])
def test_a_container_is_not_read_as_text(tmp_path, name):
    with zipfile.ZipFile(tmp_path / name, "w") as archive:
        archive.writestr("book.txt", TEXT)
    with pytest.raises(InputError, match=f"{name}: .*(container|not text)"):
        opened("text", tmp_path / name)


@pytest.mark.parametrize("option", ["column=body", "join_rows=true", "val_fraction=0.3"])
def test_an_option_without_effect_is_refused(tmp_path, capsys, option):
    write_texts(tmp_path, ["train.txt", "val.txt"])
    command = "check-data", *TINY, "--data.name=text", f"--data.root={tmp_path}"
    assert "would have no effect" in refusal(capsys, *command, f"--data.{option}")


@pytest.mark.parametrize("command", ["check-data", "fit"])
def test_each_file_is_accounted_for(tmp_path, capsys, command):
    write_texts(text := tmp_path / "text", ["train.txt", "valid.txt", "test.txt", "notes.log"])
    options = "--data.name=text", f"--data.root={text}", f"--run_dir={tmp_path / 'run'}"
    lines = output(capsys, command, *TINY, *options).splitlines()
    uses = {"train": "train.txt", "val": "valid.txt", "test": "test.txt", "left out": "notes.log"}
    for use, name in uses.items():
        assert any(f"{use}: " in line and line.endswith(name) for line in lines)


def test_check_data_shows_counts_and_a_window(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("ab" * 50)
    options = ["--data.name=text", f"--data.root={tmp_path}", "--data.context=4"]
    assert main(["check-data", *options]) == 0
    shown = capsys.readouterr().out
    assert "train: 90 tokens in 21 windows" in shown and "val: 10 tokens in 3 windows" in shown
    assert "'abab'" in shown or "'baba'" in shown


def test_the_python_docs_repeat_no_paragraph_in_validation():
    data = create_datamodule("python_docs")
    train, val = (set(text_of(data, split).split("\n\n")[1:-1]) for split in ("train", "val"))
    assert len(val) > 50 and not train & val


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def test_shakespeare_is_downloaded_once_and_checked(tmp_path, monkeypatch):
    served, options = tmp_path / "input.txt", {"cache_dir": str(tmp_path / "cache"), "context": 8}
    with HTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/input.txt"
        source = Download(url, sha256=hashlib.sha256(TEXT.encode()).hexdigest())
        monkeypatch.setattr(ShakespeareDataModule, "source", source)
        try:
            served.write_bytes(b"a login page")
            with pytest.raises(InputError, match="wrong checksum"):
                ShakespeareDataModule(**options).open_splits()
            served.write_bytes(TEXT.encode())
            with pytest.raises(InputError, match="the text is not here"):
                ShakespeareDataModule(download=False, **options).open_splits()
            assert ShakespeareDataModule(**options).open_splits().is_complete
        finally:
            server.shutdown()
    assert text_of(ShakespeareDataModule(**options)) == TEXT
    served.write_text(JOINED, "utf-8")
    with pytest.raises(InputError, match="is not the published"):
        ShakespeareDataModule(str(served), **options).open_splits()
    served.write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert ShakespeareDataModule(str(served), **options).open_splits().is_complete


def test_shakespeares_sizes_are_known_without_it(tmp_path):
    alphabet = "\n" + "".join(map(chr, range(48, 112)))
    (tmp_path / "a.txt").write_text((alphabet * 20_000)[:1_115_394])
    data = create_datamodule("text", root=str(tmp_path), context=64, tokenizer="characters")
    found, expected = data.open_splits(), ShakespeareDataModule(context=64).expected_summary()
    assert (found.facts, found.sizes) == (expected.facts, expected.sizes)
    assert len(data.splits["train"]) == 1_003_854


@pytest.mark.parametrize("title", ["", "My reviews\n\n", "sep=;\n"])
def test_a_title_above_the_header_of_a_table(tmp_path, title):
    table = pd.DataFrame({"ID": range(3), "Text": DOCUMENTS}).to_csv(sep=";", index=False)
    (tmp_path / "a.csv").write_text(title + table, "utf-8")
    assert text_of(opened("text", tmp_path)) == JOINED
