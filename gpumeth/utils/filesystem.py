"""Atomic file writes, file signatures and cache directories."""

import fcntl
import hashlib
import os
import socket
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from gpumeth.errors import GpumethError

PathLike: TypeAlias = str | os.PathLike[str]


def is_s3_path(path: Path) -> bool:
    """Return whether `path` is on S3, as only a store's paths can be. See `store.backends`."""
    return not isinstance(path, Path)


def get_cache_directory() -> Path:
    import platformdirs

    return Path(os.environ.get("GPUMETH_CACHE") or platformdirs.user_cache_path("gpumeth"))


def get_store_cache_directory(purpose: str, store: Path) -> Path:
    """Return the directory in the cache that holds one store's "journals" or "geo" downloads."""
    name = hashlib.sha256(os.fsencode(str(store.resolve()))).hexdigest()[:24]
    return get_cache_directory() / purpose / name


def get_file_signature(path: PathLike) -> str:
    """Return the size and mtime of `path` as a string, or "" if it is not a file."""
    if not os.path.isfile(path := os.path.expanduser(path)):  # noqa: PTH111, PTH113
        return ""
    file_stat = Path(path).stat()
    return f"{file_stat.st_size}@{file_stat.st_mtime_ns}"


def fsync_path(path: Path) -> None:
    """Flush a file or a directory's entries to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError`, such as a full disk, to a `GpumethError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise GpumethError(
            f"Cannot write {path}: {error.strerror or error}. Existing data is intact. "
            "Check the free space, quota and permissions, then rerun the command."
        ) from error


def _hash_name(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:8]


def _delete_abandoned_files(directory: Path, pattern: str) -> None:
    """Delete the matching files that no process has locked."""
    for path in directory.glob(pattern):
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


@contextmanager
def _create_partial_file(path: Path) -> Iterator[Path]:
    """Yield a new file next to `path`. It is locked until this process leaves the block or dies."""
    target_hash, host_hash = _hash_name(path.name), _hash_name(socket.gethostname())
    # Locks may be local to a host, so another host's file is deleted only by a rerun.
    for pattern in (f"gpumeth-{target_hash}-*.partial", f"gpumeth-*-{host_hash}-*.partial"):
        _delete_abandoned_files(path.parent, pattern)
    while True:
        partial_path = path.with_name(
            f"gpumeth-{target_hash}-{host_hash}-{uuid.uuid4().hex[:12]}.partial"
        )
        try:
            with partial_path.open("xb") as lock:
                with suppress(OSError):  # without lock support, no process deletes the file
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if partial_path.exists():  # another writer may have deleted it before the lock
                    yield partial_path
                    return
        finally:
            partial_path.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `path` if the block succeeds."""
    if is_s3_path(path):
        with translate_write_errors(path), tempfile.TemporaryFile() as buffer:
            yield buffer
            buffer.seek(0)
            path.write_bytes(buffer.read())
        return
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _create_partial_file(path) as partial_path:
            with partial_path.open("w+b") as file:
                yield file
            fsync_path(partial_path)
            partial_path.replace(path)
