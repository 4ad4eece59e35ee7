"""Downloading a manifest or an annotation table from its publisher or from a mirror."""

import hashlib
import os
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from gpumeth.errors import GpumethError
from gpumeth.io.compression import translate_read_errors
from gpumeth.utils.filesystem import translate_write_errors
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

_REQUESTS_PER_SECOND = 100.0
_MAX_BYTES = 2**32


def compute_sha256(path: Path) -> str:
    with translate_read_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class PublishedFile:
    public_url: str
    sha256_digests: tuple[str, ...] = ()  # empty if the URL is not versioned
    name_prefix: str = ""  # for file names that the publisher uses in several directories

    @property
    def name(self) -> str:
        """The file name in the cache and on a mirror."""
        return self.name_prefix + unquote(self.public_url.rpartition("/")[2])

    @property
    def url(self) -> str:
        mirror = os.environ.get("GPUMETH_MANIFEST_URL")
        return f"{mirror.rstrip('/')}/{quote(self.name, safe='()')}" if mirror else self.public_url

    def verify_checksum(self, path: Path, label: object) -> None:
        """Raise `GpumethError`, naming `label`, if `path` has none of the known digests."""
        if self.sha256_digests and (digest := compute_sha256(path)) not in self.sha256_digests:
            raise GpumethError(
                f"{label} has the SHA-256 {digest}; expected {self.sha256_digests[0]}."
            )

    def download_to(self, directory: Path) -> Path:
        """Download and verify the file. Transient failures are retried, and transfers resume."""
        import httpx

        from gpumeth.io.http import HttpClient, Transfer

        path, transfer = directory / self.name, Transfer(self.url)
        log.info(f"Downloading {self.url}")
        with (
            closing(HttpClient(_REQUESTS_PER_SECOND, fail_fast=True)) as client,
            translate_write_errors(path),
            path.open("wb") as file,
        ):
            try:
                for chunk in client.iter_bytes(transfer):
                    if transfer.received_bytes > _MAX_BYTES:
                        raise GpumethError(f"{self.url} is larger than {_MAX_BYTES >> 30} GiB.")
                    file.write(chunk)
            except httpx.InvalidURL as error:
                raise GpumethError(f"Cannot download {self.url}: {error}.") from error
        self.verify_checksum(path, self.url)
        return path
