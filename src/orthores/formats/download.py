"""Downloads that end with the whole, checked file or with nothing."""

import hashlib
import http.client
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tqdm import tqdm

from orthores.errors import InputError
from orthores.formats.cache import sole_writer
from orthores.storage.files import atomic_file

_MAX_BYTES = 1 << 30
_TIMEOUT_SECONDS = 30


class NotDownloaded(InputError):
    """A set is missing that `data.download` would fetch."""


class _BadDownload(OSError):
    pass


@dataclass(frozen=True)
class Download:
    """Give the checksum that the file's authors publish."""

    url: str
    md5: str = ""
    sha256: str = ""

    @property
    def algorithm(self) -> str:
        return "sha256" if self.sha256 else "md5"

    @property
    def checksum(self) -> str:
        return self.sha256 or self.md5

    @property
    def filename(self) -> str:
        return self.url.rpartition("/")[2]

    def advice(self, folder: Path) -> str:
        checksum = f"{self.algorithm.upper()} {self.checksum}"
        return f"fetch {self.url} ({checksum}) and save it as {folder / self.filename}"

    def fetch_into(self, folder: Path) -> None:
        """Of several processes that start together, one downloads and the others wait."""
        path = folder / self.filename
        try:
            with sole_writer(path):
                if not path.exists():
                    with atomic_file(path) as file:
                        self._copy_to(file)
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise InputError(
                f"data.root: cannot download {self.filename} into {folder} ({cause}); "
                f"{self.advice(folder)}"
            ) from None

    def _copy_to(self, file: BinaryIO) -> None:
        digest = hashlib.new(self.algorithm, usedforsecurity=False)
        with urllib.request.urlopen(self.url, timeout=_TIMEOUT_SECONDS) as response:
            total = response.length
            with tqdm(desc=self.filename, total=total, unit="B", unit_scale=True) as progress:
                while chunk := response.read1(1 << 20):
                    file.write(chunk)
                    digest.update(chunk)
                    progress.update(len(chunk))
                    if max(file.tell(), total or 0) > _MAX_BYTES:
                        raise _BadDownload("it is larger than the limit of 1 GiB")
        if total is not None and file.tell() < total:
            raise _BadDownload(f"the connection closed after {file.tell()} of {total} bytes")
        if digest.hexdigest() != self.checksum:
            raise _BadDownload(f"what arrived has the wrong checksum, {digest.hexdigest()}")
