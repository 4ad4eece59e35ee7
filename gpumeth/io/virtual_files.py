"""Virtual files: archive members and byte ranges of a scratch file."""

import io
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeAlias

from gpumeth.utils.filesystem import get_file_signature, translate_write_errors


@dataclass(frozen=True)
class VirtualFile:
    """A file that implements the subset of `Path` that readers use."""

    label: str  # such as /data/GSE1_RAW.tar/GSM2_Grn.idat.gz
    size: int = field(compare=False)
    file_signature: str = field(compare=False)
    opener: Callable[[], IO[bytes]] = field(compare=False)
    is_on_disk: bool = False  # True if it is an alias of a regular file

    @property
    def name(self) -> str:
        return self.label.rpartition("/")[2]

    @property
    def parent(self) -> Path:
        return Path(self.label).parent

    def open(self, mode: str) -> IO[bytes]:
        return self.opener()

    def __str__(self) -> str:
        return self.label


SourceFile: TypeAlias = Path | VirtualFile


def is_on_disk(file: SourceFile) -> bool:
    return isinstance(file, Path) or file.is_on_disk


def get_file_size(file: SourceFile) -> int:
    return file.size if isinstance(file, VirtualFile) else file.stat().st_size


def get_combined_signature(files: Iterable[SourceFile]) -> str:
    """Return the files' sizes and modification times. If unchanged, a rerun skips the files."""
    signatures = (
        file.file_signature if isinstance(file, VirtualFile) else get_file_signature(file)
        for file in files
    )
    return " ".join(filter(None, signatures))


class _RangeReader(io.RawIOBase):
    """A reader of one byte range. It uses `preadv`, so threads can share the descriptor."""

    def __init__(self, descriptor: int, offset: int, size: int) -> None:
        self._descriptor, self._offset, self._size, self._position = descriptor, offset, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        byte_count = os.preadv(self._descriptor, [view], self._offset + self._position)
        self._position += byte_count
        return byte_count


def create_range_opener(file: IO[bytes], offset: int, size: int) -> Callable[[], IO[bytes]]:
    return lambda: io.BufferedReader(_RangeReader(file.fileno(), offset, size))


class ScratchFile(ExitStack):
    """An anonymous temporary file, freed even after a crash, and an exit stack for other files."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory, self._end_offset, self._lock = directory, 0, threading.Lock()

    @cached_property
    def _file(self) -> IO[bytes]:
        return self.enter_context(tempfile.TemporaryFile(dir=self._directory))

    def append_bytes(self, data: Any) -> int:
        """Append `data` and return its offset. Thread-safe."""
        remaining = memoryview(data).cast("B")
        with translate_write_errors(self._directory):
            with self._lock:
                descriptor, offset = self._file.fileno(), self._end_offset
                end = self._end_offset = offset + len(remaining)
            while remaining:
                remaining = remaining[os.pwrite(descriptor, remaining, end - len(remaining)) :]
        return offset

    def read_into(self, target: Any, offset: int) -> None:
        os.preadv(self._file.fileno(), [target], offset)

    def add_virtual_file(
        self, label: str, origin: SourceFile, chunks: Iterable[bytes]
    ) -> VirtualFile:
        """Append `chunks` as one file. No other append may run until this call returns."""
        start = self.append_bytes(b"")
        for chunk in chunks:
            self.append_bytes(chunk)
        size = self._end_offset - start
        opener = create_range_opener(self._file, start, size)
        return VirtualFile(label, size, get_combined_signature([origin]), opener)


def iter_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(2**20), b"")
