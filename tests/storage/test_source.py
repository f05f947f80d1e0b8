"""The archives of a run's source, and what counts as an edit."""

import ast
import hashlib
import shutil
import zipfile

import pytest

from orthores.errors import InputError
from orthores.storage.source import Source, read_source, write_source
from tests.commands import ROOT

SAMPLE = ROOT / "tests/samples/source_v1"
FIRST, SECOND = "5c3bbc3a4f2dad78", "c9d6df41dcf54679"


def test_an_archive_gives_back_its_files(tmp_path):
    source = Source.of({"mine.py": b"A = 1\r\n", "parts/__init__.py": "# Läufe".encode("latin-1")})
    write_source(tmp_path, source)
    assert read_source(tmp_path, source.id) == source


OLD = 'def f(x):\n    return x + "#1"\n'


@pytest.mark.parametrize(
    ("new", "is_edit"),
    [
        (f"# A remark\n{OLD}", False),
        ("def f(\n    x,\n):\n\n    return x + '#1'  # why\r\n", False),
        (OLD.replace("\n", '\n    """Adds."""\n', 1), False),
        (OLD.replace("#1", "#2"), True),
        (OLD.replace("+", "*"), True),
        (OLD + "def (", True),
        (OLD + "\0", True),
    ],
)
def test_only_code_counts_as_an_edit(new, is_edit):
    old, new = (Source.of({"mine.py": text.encode()}) for text in (OLD, new))
    assert new.edits_since(old) == ["mine.py"] * is_edit


def test_a_new_file_is_no_edit_but_a_file_that_became_a_package_is_still_compared():
    old = Source.of({"mine.py": b"A = 1"})
    assert not Source.of(old.files | {"plot.py": b"B = 2"}).edits_since(old)
    assert Source.of({"mine/__init__.py": b"A = 2"}).edits_since(old) == ["mine/__init__.py"]


def test_the_second_releases_digests_still_tell_an_edit_from_a_comment():
    digest = hashlib.sha256(ast.unparse(ast.parse(OLD)).encode()).hexdigest()[:8]
    released = Source({"pack.mine": digest}, {})
    for text, edited in (f"# A remark\n{OLD}", []), (f"{OLD}A = 1", ["pack/mine.py"]):
        assert Source.of({"pack/mine.py": text.encode()}).edits_since(released) == edited


def test_the_stored_sample_opens_and_its_second_launch_holds_only_the_edit():
    assert read_source(SAMPLE, FIRST).files["mine.py"] == b"GAIN = 1.0\n"
    second = {"mine.py": b"GAIN = 2.0\n", "parts/__init__.py": b"# Parts\n"}
    assert read_source(SAMPLE, SECOND).files == second
    assert zipfile.ZipFile(SAMPLE / f"{SECOND}.zip").namelist() == ["mine.py"]


def test_a_damaged_archive_is_refused_or_gives_the_same_files(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "source")
    path, expected = folder / f"{FIRST}.zip", read_source(SAMPLE, SECOND)
    whole = path.read_bytes()
    for place, byte in enumerate(whole):
        for content in whole[:place], whole[:place] + bytes([byte ^ 13]) + whole[place + 1 :]:
            path.write_bytes(content)
            try:
                assert read_source(folder, SECOND) == expected
            except InputError as error:
                assert ".zip" in str(error)
