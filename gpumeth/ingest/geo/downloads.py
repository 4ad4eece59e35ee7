"""Concurrent prefetching of GEO files within a disk budget."""

import hashlib
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpumeth.errors import GpumethError
from gpumeth.ingest.geo.repositories import (
    GeoRepository,
    HttpRepository,
    LocalRepository,
    create_local_member,
)
from gpumeth.io.compression import is_html
from gpumeth.io.http import RemoteFileChangedError, Transfer
from gpumeth.io.virtual_files import VirtualFile
from gpumeth.utils.filesystem import fsync_path, get_store_cache_directory, translate_write_errors

_MAX_DEFAULT_BUDGET_BYTES = 100 * 10**9
_MAX_DOWNLOAD_ATTEMPTS = 3


class RemoteFile(NamedTuple):
    path: str
    size: int
    is_size_listed: bool = False  # `size` is from filelist.txt, so a shorter file is truncated


def _hash_path(path: str) -> str:
    return hashlib.sha256(path.encode(errors="surrogateescape")).hexdigest()[:24]


def _download_file(
    repository: HttpRepository,
    file: RemoteFile,
    transfer: Transfer,
    destination: Path,
    max_bytes: int,
) -> None:
    """Download `file` to a resumable partial file, and rename it to `destination` when complete."""
    if destination.exists() and destination.stat().st_size == file.size:
        return
    partial_path = destination.with_suffix(".part")
    version_path = destination.with_suffix(".version")
    with translate_write_errors(destination.parent):
        destination.parent.mkdir(parents=True, exist_ok=True)
        for remaining_attempts in reversed(range(_MAX_DOWNLOAD_ATTEMPTS)):
            transfer.version = saved_version = (
                version_path.read_text("utf-8") if version_path.exists() else ""
            )
            try:
                with partial_path.open("ab" if saved_version else "wb") as stream:
                    transfer.received_bytes = stream.tell()
                    for chunk in repository.file_client.iter_bytes(transfer):
                        if transfer.received_bytes == len(chunk) and is_html(chunk):
                            raise RemoteFileChangedError(f"{file.path} is an HTML error page.")
                        if transfer.received_bytes > max_bytes:
                            raise RemoteFileChangedError(
                                f"{file.path} is larger than --disk allows."
                            )
                        if not saved_version:
                            version_path.write_text(saved_version := transfer.version, "utf-8")
                        stream.write(chunk)
                if file.is_size_listed and transfer.received_bytes < file.size:
                    raise RemoteFileChangedError(
                        f"{file.path} is truncated: received {transfer.received_bytes:,} of the "
                        f"{file.size:,} bytes that GEO lists."
                    )
                break
            except RemoteFileChangedError:
                version_path.unlink(missing_ok=True)
                partial_path.unlink()
                if not remaining_attempts or transfer.received_bytes > max_bytes:
                    raise
        fsync_path(partial_path)
        partial_path.replace(destination)
        version_path.unlink(missing_ok=True)


class DownloadManager:
    """The downloads of one store, in a cache directory that the store's lease protects."""

    def __init__(
        self,
        repository: GeoRepository,
        store_path: Path,
        budget_bytes: int | None,
        connection_count: int,
    ) -> None:
        self._repository, self._pool = repository, ThreadPoolExecutor(connection_count)
        self._directory = get_store_cache_directory("geo", store_path)
        self._transfers: dict[str, tuple[Transfer, Future[None]]] = {}
        self._resumable_names: set[str] = set()
        existing_parent = next(
            directory for directory in self._directory.absolute().parents if directory.is_dir()
        )
        free_bytes = shutil.disk_usage(existing_parent).free
        self.budget_bytes = budget_bytes or min(free_bytes // 2, _MAX_DEFAULT_BUDGET_BYTES)

    def is_within_budget(self, files: Iterable[RemoteFile]) -> bool:
        return (
            isinstance(self._repository, LocalRepository)
            or sum(file.size for file in set(files)) <= self.budget_bytes
        )

    def prefetch_files(self, batches: Iterable[Sequence[RemoteFile]]) -> None:
        """Download the leading `batches` that fit in `budget_bytes`, and delete all other files."""
        if not isinstance(self._repository, HttpRepository):
            return
        retained_files: dict[str, RemoteFile] = {}
        for batch in batches:
            if not self.is_within_budget([*retained_files.values(), *batch]):
                break
            retained_files |= {file.path: file for file in batch}
        self._discard_files(self._transfers.keys() - retained_files.keys())
        for path, file in retained_files.items():
            if path not in self._transfers:
                transfer = Transfer(self._repository.get_url(path))
                destination = self._directory / _hash_path(path)
                future = self._pool.submit(
                    _download_file, self._repository, file, transfer, destination, self.budget_bytes
                )
                self._transfers[path] = transfer, future

    def wait_for_file(self, file: RemoteFile) -> VirtualFile:
        """Wait for the download of `file`, which `prefetch_files` must have started."""
        if isinstance(self._repository, LocalRepository):
            return self._repository.get_file(file.path)
        try:
            self._transfers[file.path][1].result()
        except GpumethError:
            self._resumable_names.add(_hash_path(file.path))
            raise
        return create_local_member(file.path, self._directory / _hash_path(file.path))

    def _cancel_transfers(self, paths: Iterable[str]) -> None:
        transfers = [self._transfers.pop(path) for path in paths]
        for transfer, _ in transfers:
            transfer.cancel_event.set()
        wait([future for _, future in transfers if not future.cancel()], timeout=2)

    def _discard_files(self, paths: set[str]) -> None:
        self._cancel_transfers(paths)
        for name in {_hash_path(path) for path in paths} - self._resumable_names:
            for suffix in ("", ".part", ".version"):
                (self._directory / f"{name}{suffix}").unlink(missing_ok=True)

    def close(self, *, is_complete: bool) -> None:
        """Cancel the transfers. If `is_complete`, delete all files except resumable failed ones."""
        self._cancel_transfers(list(self._transfers))
        self._pool.shutdown(wait=False, cancel_futures=True)
        for file in self._directory.glob("*") if is_complete else ():
            if file.stem not in self._resumable_names:
                file.unlink(missing_ok=True)
        with suppress(OSError):
            self._directory.rmdir()
