"""Checkpoints of task results, from which an interrupted analysis resumes.

Results are pickled, so they are stored in the user's cache, which other users cannot write to.
"""

import hashlib
import os
import pickle
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from gpumeth.engine.context import get_current_step
from gpumeth.utils.filesystem import get_file_signature, get_store_cache_directory
from gpumeth.utils.messages import get_logger
from gpumeth.version import __version__

log = get_logger(__name__)

_MAX_BYTES = 2**31
_RETENTION_SECONDS = 14 * 24 * 3600
_HEADER = struct.Struct("<QI")  # an entry's length and checksum


class CheckpointLog:
    """An append-only log of task results.

    Only a contiguous prefix of a call is replayed, so later passes get consistent inputs.
    """

    def __init__(self, file: BinaryIO | None) -> None:
        self._file, self._is_replaying = file, file is not None

    def replay_results(self, max_count: int) -> Iterator[Any]:
        for _ in range(max_count if self._is_replaying else 0):
            assert self._file
            start, header = self._file.tell(), self._file.read(_HEADER.size)
            size, checksum = _HEADER.unpack(header) if len(header) == _HEADER.size else (0, 0)
            entry = self._file.read(min(size, _MAX_BYTES))
            if not entry or zlib.crc32(entry) != checksum:
                self._file.truncate(start)
                self._is_replaying = False
                return
            if not start:
                log.info("Resuming from the checkpoint of an interrupted run.")
            yield pickle.loads(entry)

    def append_result(self, result: Any) -> None:
        if self._file is None:
            return
        entry = pickle.dumps(result, pickle.HIGHEST_PROTOCOL)
        file, self._file = self._file, None  # never append after a skipped entry
        with suppress(OSError):  # a full cache must not abort the analysis
            if file.seek(0, os.SEEK_END) + len(entry) < _MAX_BYTES:
                record = _HEADER.pack(len(entry), zlib.crc32(entry)) + entry
                self._file = file if file.write(record) == len(record) else None


def _add_file_signatures(value: Any) -> Any:
    """Return `value` with each path paired with its file's size and mtime."""
    if isinstance(value, list | tuple):
        return list(map(_add_file_signatures, value))
    if isinstance(value, str | os.PathLike):
        return os.fspath(value), get_file_signature(os.fspath(value))
    return value


def compute_call_digest(*state: Any) -> str:
    """Return a digest of the current step's arguments and `state`."""
    from dask.base import tokenize

    step = get_current_step()
    arguments = {
        name: _add_file_signatures(value)
        for name, value in step.arguments.items()
        if name != "scheduler"
    }
    token = tokenize(__version__, step.name, arguments, state)
    return hashlib.sha256(token.encode()).hexdigest()[:32]


def get_checkpoint_directory(store: Path) -> Path:
    return get_store_cache_directory("journals", store)


@contextmanager
def _open_checkpoint(store: Path, state: Any) -> Iterator[CheckpointLog]:
    path = get_checkpoint_directory(store) / compute_call_digest(state)
    with ExitStack() as exit_stack:
        try:
            path.parents[1].mkdir(0o700, parents=True, exist_ok=True)
            if path.parents[1].stat().st_uid != os.getuid():
                raise PermissionError
            for existing_path in path.parents[1].glob("*/*"):
                if time.time() - existing_path.stat().st_mtime > _RETENTION_SECONDS:
                    existing_path.unlink()
            exit_stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=0))
            file = exit_stack.enter_context(path.open("a+b", buffering=0))
            file.seek(0)
        except (OSError, NotImplementedError):  # unusable cache, or a concurrent identical call
            file = None
        yield CheckpointLog(file)
        if file:
            path.unlink(missing_ok=True)


def get_step_checkpoint(store: Path, state: Any) -> CheckpointLog:
    """Return the current step's checkpoint log.

    `state` is everything besides the step's arguments that its results depend on.
    """
    return get_current_step().enter_context_once(
        CheckpointLog, lambda: _open_checkpoint(store, state)
    )
