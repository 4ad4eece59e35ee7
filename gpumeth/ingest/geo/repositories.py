"""Access to GEO files over HTTP or in a local mirror. Paths are relative to the GEO root."""

import io
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from html import unescape
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from gpumeth.errors import GpumethError
from gpumeth.ingest.geo.accessions import get_accession_number
from gpumeth.io.compression import FileType
from gpumeth.io.geo_metadata import read_geo_series
from gpumeth.io.http import HttpClient, NotFoundError, Transfer
from gpumeth.io.virtual_files import VirtualFile

NCBI_FILES_URL = "https://ftp.ncbi.nlm.nih.gov/geo/"
NCBI_EUTILS_URL = "https://eutils.ncbi.nlm.nih.gov/entrez/eutils/"
# NCBI allows 3 searches a second, or 10 with a key. It states no limit for files.
_SEARCH_RATE, _SEARCH_RATE_WITH_KEY, _FILE_RATE = 2.8, 9.0, 10.0
_IDS_PER_PAGE, _TERMS_PER_SEARCH = 5000, 50
_FIRST_SERIES_ID = 200_000_000
_MAX_REPLAY_BYTES = 2**26


def create_local_member(label: str, file: Path) -> VirtualFile:
    size = file.stat().st_size
    return VirtualFile(label, size, str(size), lambda: file.open("rb"), is_on_disk=True)


class GeoRepository(ABC):
    @abstractmethod
    def list_directory(self, directory: str) -> list[str]:
        """Return the names of the GEO files in `directory`, or none if it does not exist."""

    @abstractmethod
    def open_lazily(self, path: str) -> AbstractContextManager[VirtualFile]:
        """Open `path`, downloading only the bytes that are read, or raise `NotFoundError`."""

    @abstractmethod
    def find_series(self, accessions: Sequence[str]) -> list[str]:
        """Return the series that have any of the GPL or GSM `accessions`, oldest first."""

    @abstractmethod
    def close(self) -> None: ...


class LocalRepository(GeoRepository):
    def __init__(self, root: Path) -> None:
        self._root = root / "geo" if (root / "geo/series").is_dir() else root
        if not (self._root / "series").is_dir():
            raise GpumethError(f"{root} is not a mirror of GEO: it has no directory named series.")

    def list_directory(self, directory: str) -> list[str]:
        return sorted(file.name for file in (self._root / directory).glob("G*"))

    def get_file(self, path: str) -> VirtualFile:
        file = self._root / path
        if not file.is_file():
            raise NotFoundError(f"{file} is missing from the mirror.")
        return create_local_member(path, file)

    def open_lazily(self, path: str) -> AbstractContextManager[VirtualFile]:
        return nullcontext(self.get_file(path))

    def find_series(self, accessions: Sequence[str]) -> list[str]:
        """Search the header of every series matrix, since a mirror has no index."""
        series_accessions, requested_accessions = set(), set(accessions)
        for file in self._root.glob("series/*/GSE*/matrix/*_series_matrix.txt*"):
            with suppress(GpumethError):  # include an unreadable series, so its error is reported
                samples = read_geo_series(file, FileType.MATRIX).samples
                if not any(
                    {sample.platform, sample.accession} & requested_accessions for sample in samples
                ):
                    continue
            series_accessions.add(file.parents[1].name)
        return sorted(series_accessions, key=get_accession_number)

    def close(self) -> None:
        """Do nothing: a mirror holds no connections."""


class _ReplayReader(io.RawIOBase):
    """A reader that replays cached bytes, so that repeated header reads need one request."""

    def __init__(self, cache: bytearray, chunks: Iterator[bytes]) -> None:
        self._cache, self._chunks, self._offset, self._chunk = cache, chunks, 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: Any) -> int:
        if not self._chunk:
            if self._offset < len(self._cache):
                chunk = bytes(self._cache[self._offset : self._offset + 2**16])
            else:
                chunk = next(self._chunks, b"")
                if len(self._cache) < _MAX_REPLAY_BYTES:
                    self._cache += chunk
            self._offset, self._chunk = self._offset + len(chunk), memoryview(chunk)
        byte_count = min(len(buffer), len(self._chunk))
        buffer[:byte_count], self._chunk = self._chunk[:byte_count], self._chunk[byte_count:]
        return byte_count


def _validate_url(option: str, url: str) -> str:
    if urlsplit(url).scheme not in ("http", "https") or not urlsplit(url).hostname:
        raise GpumethError(f"{option} cannot be {url!r}. Give an http or https URL.")
    return url.rstrip("/") + "/"


class HttpRepository(GeoRepository):
    def __init__(self, base_url: str | None, eutils_url: str | None, api_key: str | None) -> None:
        self._base_url = _validate_url("--base-url", base_url or NCBI_FILES_URL)
        is_ncbi = self._base_url == NCBI_FILES_URL
        default_eutils_url = (
            NCBI_EUTILS_URL if is_ncbi else urljoin(self._base_url, "/entrez/eutils/")
        )
        self._search_url = (
            _validate_url("--eutils-url", eutils_url or default_eutils_url) + "esearch.fcgi"
        )
        # The key in the environment is for NCBI, and must not be sent to a mirror by default.
        self._api_key = api_key or (
            os.environ.get("NCBI_API_KEY") if is_ncbi or eutils_url else None
        )
        self.file_client = HttpClient(_FILE_RATE)
        self._search_client = HttpClient(_SEARCH_RATE_WITH_KEY if self._api_key else _SEARCH_RATE)

    def get_url(self, path: str) -> str:
        return self._base_url + quote(path)

    def list_directory(self, directory: str) -> list[str]:
        try:
            page = self.file_client.fetch_text(self.get_url(f"{directory}/"))
        except NotFoundError:
            return []
        links = (unquote(unescape(link)) for link in re.findall(r'(?i)href="([^"]+)"', page))
        names = (link.rpartition("/")[2] for link in links)
        return sorted({name for name in names if name.startswith("G")})

    @contextmanager
    def open_lazily(self, path: str) -> Iterator[VirtualFile]:
        transfer = Transfer(self.get_url(path))
        with closing(self.file_client.iter_bytes(transfer)) as chunks:  # type: ignore[type-var]
            cache = bytearray()
            while len(cache) < 2**10 and (chunk := next(chunks, b"")):
                cache += chunk
            size = (
                len(cache)
                if transfer.total_bytes is None and not chunk
                else transfer.total_bytes or 2**30
            )
            yield VirtualFile(
                path, size, str(size), lambda: io.BufferedReader(_ReplayReader(cache, chunks))
            )

    def _fetch_id_page(self, term: str, start: int) -> tuple[int, list[int]]:
        query = {"db": "gds", "term": term, "retmode": "json", "tool": "gpumeth"}
        query |= {"retstart": str(start), "retmax": str(_IDS_PER_PAGE)}
        key_parameters = {"api_key": self._api_key} if self._api_key else {}
        response = self._search_client.fetch_text(self._search_url, query | key_parameters)
        try:
            result = json.loads(response)["esearchresult"]
            return int(result["count"]), [int(series_id) for series_id in result["idlist"]]
        except (ValueError, KeyError, TypeError):
            excerpt = " ".join(response.replace(self._api_key or "\0", "...").split())[:200]
            raise GpumethError(
                f"The search at {self._search_url} failed. Try again later. Response: {excerpt}"
            ) from None

    def find_series(self, accessions: Sequence[str]) -> list[str]:
        series_ids: set[int] = set()
        for batch_start in range(0, len(accessions), _TERMS_PER_SEARCH):
            batch = accessions[batch_start : batch_start + _TERMS_PER_SEARCH]
            term = " OR ".join(f"{accession}[ACCN]" for accession in batch)
            term = f"{f'({term})' if len(batch) > 1 else term} AND gse[ETYP]"
            start, total_count = 0, 1
            while start < total_count:
                total_count, ids = self._fetch_id_page(term, start)
                if start < total_count and not ids:
                    raise GpumethError(
                        f"The search for {term} ended at {start} of {total_count} series."
                    )
                series_ids.update(ids)
                start += len(ids)
        numbers = sorted(number - _FIRST_SERIES_ID for number in series_ids)
        return [f"GSE{number}" for number in numbers if 0 < number < _FIRST_SERIES_ID // 2]

    def close(self) -> None:
        self.file_client.close()
        self._search_client.close()


def open_repository(
    mirror: Path | None, base_url: str | None, eutils_url: str | None, api_key: str | None
) -> GeoRepository:
    if mirror and (base_url or eutils_url):
        raise GpumethError("--mirror uses no network. Omit --base-url and --eutils-url.")
    if mirror:
        return LocalRepository(mirror)
    return HttpRepository(base_url or os.environ.get("GPUMETH_GEO_URL"), eutils_url, api_key)
