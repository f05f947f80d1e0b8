"""Downloads from a server on loopback, archives, and the cache."""

import hashlib
import io
import multiprocessing
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from PIL import Image

from orthores.data import CIFAR10DataModule, ImageFiles
from orthores.errors import InputError
from orthores.formats.cache import cache_folder
from orthores.formats.download import Download
from orthores.formats.images import archives
from tests.data.layouts import cifar_files, make_sample, put, tar, write_tiny_dataset
from tests.data.reading import identities, opened

NAME = "cifar-10-python.tar.gz"
ARCHIVE = tar(cifar_files(make_sample("cifar10", 4), hundred=False, binary=False), "w:gz")
SAMPLES = Path(__file__).parents[1] / "samples"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(ARCHIVE)))
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.body, server.requests = 200, ARCHIVE, 0
        url = f"http://127.0.0.1:{server.server_port}/{NAME}"
        download = Download(url, hashlib.md5(ARCHIVE).hexdigest())
        monkeypatch.setattr(CIFAR10DataModule, "_download", download)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def all_at_once(work):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(3)
    processes = [context.Process(target=lambda: (barrier.wait(), work())) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_runs_that_start_together_download_once(server, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert all_at_once(lambda: opened("cifar10")) == [0, 0, 0]
    assert opened("cifar10").split_sizes["train"] == 4
    assert server.requests == 1
    assert (tmp_path / "data" / NAME).read_bytes() == ARCHIVE
    assert f"{NAME}: 100%" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"body": ARCHIVE[:100]}, "closed after 100"),
        ({"body": ARCHIVE[::-1]}, "wrong checksum"),
        ({"status": 503}, "Unavailable"),
    ],
    ids=["cut", "altered", "refused"],
)
def test_a_failed_download_leaves_nothing_and_can_be_repeated(server, tmp_path, fault, cause):
    vars(server).update(fault)
    with pytest.raises(InputError, match=f"{cause}.*save it as {tmp_path / NAME}"):
        opened("cifar10", tmp_path)
    assert [path for path in tmp_path.iterdir() if path.suffix != ".lock"] == []
    server.status, server.body = 200, ARCHIVE
    assert opened("cifar10", tmp_path).num_classes == 4


def test_offline_the_error_says_which_file_to_put_where(server, tmp_path):
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match=f"refused.*fetch http.*save it as {tmp_path / NAME}"):
        opened("cifar10", tmp_path)
    put(tmp_path / NAME, ARCHIVE)
    assert opened("cifar10", tmp_path).num_classes == 4


def test_archives_cannot_write_outside_their_target(tmp_path):
    outside, link, zipped = tmp_path / "outside", io.BytesIO(), io.BytesIO()
    with tarfile.open(fileobj=link, mode="w") as archive:
        member = tarfile.TarInfo("link")
        member.type, member.linkname = tarfile.SYMTYPE, str(outside)
        archive.addfile(member)
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("../../../outside", "x")
    for name, content in (
        ("up.tar", tar({"../../../outside": b"x"})),
        ("absolute.tar", tar({str(outside): b"x"})),
        ("link.tar", link.getvalue()),
        ("up.zip", zipped.getvalue()),
    ):
        with pytest.raises(InputError, match=f"{name}: the member"):
            archives.unpack(put(tmp_path / name, content), tmp_path / "cache")
    assert not outside.exists()
    assert not any(path.is_dir() for path in tmp_path.glob("cache/unpacked/*"))


def test_an_archive_past_the_size_limit_is_refused(tmp_path):
    member = tarfile.TarInfo("huge")
    member.size = 5 << 30
    with pytest.raises(InputError, match="limit of 4 GiB"):
        archives.unpack(put(tmp_path / "huge.tar", member.tobuf()), tmp_path / "cache")


def test_images_are_decoded_once_until_they_change(tmp_path, monkeypatch):
    root, cache, log = (
        write_tiny_dataset("cifar10", tmp_path / "set"),
        tmp_path / "c",
        tmp_path / "log",
    )
    decode = ImageFiles.open_with_key

    def noted(self, index):
        with log.open("a") as file:
            file.write(".")
        return decode(self, index)

    def validation():
        return identities(opened("cifar10", root, cache_dir=str(cache)).val_dataloader())

    monkeypatch.setattr(ImageFiles, "open_with_key", noted)
    assert all_at_once(validation) == [0, 0, 0]
    before = validation()
    assert len(log.read_text()) == 32
    Image.new("RGB", (32, 32)).save(root / "val/airplane/000.png")
    assert validation() == [(0, bytes(3072)), *before[1:]]
    entries = list(cache.glob("pixels/*.v2"))
    assert (len(log.read_text()), len(entries)) == (48, 2)
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-1])
    assert validation()[1:] == before[1:]


def test_an_unwritable_cache_only_costs_time(tmp_path):
    root = write_tiny_dataset("cifar10", tmp_path / "set")
    data = opened("cifar10", root, cache_dir=str(put(tmp_path / "file", "") / "cache"))
    assert data.fingerprint == opened("cifar10", root).fingerprint


def test_where_the_cache_is(monkeypatch):
    monkeypatch.setenv("ORTHORES_CACHE", "/a")
    monkeypatch.setenv("XDG_CACHE_HOME", "/b")
    assert (cache_folder("/c"), cache_folder(None)) == (Path("/c"), Path("/a"))
    monkeypatch.delenv("ORTHORES_CACHE")
    assert cache_folder(None) == Path("/b/orthores")
