"""Streaming decompression of input files, and file type detection."""

import bz2
import codecs
import csv
import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import IO, Any, BinaryIO, cast

from isal import igzip, isal_zlib

from gpumeth.errors import GpumethError
from gpumeth.io.decoding import convert_to_utf8
from gpumeth.io.virtual_files import SourceFile, iter_chunks

# A wide table of p-values that are all 0 compresses 300-fold; gzip's maximum is 1,030.
MAX_COMPRESSION_RATIO = 500
_RATIO_CHECK_MIN_BYTES = 64 * 2**20

_DECOMPRESSION_ERRORS: Any = (EOFError, igzip.BadGzipFile, isal_zlib.error, zlib.error)
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": igzip.open, b"BZh91AY&SY": bz2.open}
_HEAD_BYTES = 2**13


class FileType(Enum):
    TAR = "a tar archive"
    ZIP = "a zip archive"
    WORKBOOK = "a workbook"
    PARQUET = "a Parquet file"
    MATRIX = "a GEO series matrix"
    SOFT = "a GEO SOFT file"
    MINIML = "a GEO MINiML file"
    TEXT = "text"


_BINARY_SIGNATURES = {
    FileType.TAR: rb"(?s).{257}ustar[\0 ]",
    FileType.WORKBOOK: (
        rb"(?s)\xd0\xcf\x11\xe0|PK\x03\x04.{26}(\[Content_Types|_rels/|docProps/|xl/)"
    ),
    FileType.ZIP: rb"PK(\x03\x04|\x05\x06)",
    FileType.PARQUET: rb"PAR1[^\t,; \w]",
}
_TEXT_SIGNATURES = {
    FileType.MATRIX: rb'(?s)(.*[\r\n])?[" ]*!(?i:Series|Sample)_\w+[" ]*[\t,;]',
    FileType.SOFT: rb"\s*\^(DATABASE|SERIES|PLATFORM|SAMPLE) *=",
    FileType.MINIML: rb"(?s)\s*<.*MINiML",
}


def is_html(head: bytes) -> bool:
    return bool(re.match(rb"(?is)\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|title)", head))


@contextmanager
def translate_read_errors(file: SourceFile) -> Iterator[None]:
    """Convert I/O, decompression and CSV errors to a `GpumethError` that names `file`."""
    try:
        yield
    except _DECOMPRESSION_ERRORS as error:
        raise GpumethError(f"{file} is a truncated or corrupt gzip file. Copy it again.") from error
    except zipfile.BadZipFile as error:
        raise GpumethError(f"{file} is corrupt ({error}). Copy it again.") from error
    except csv.Error as error:
        raise GpumethError(f"{file} cannot be parsed as a table: {error}.") from error
    except OSError as error:
        raise GpumethError(f"Cannot read {file}: {error.strerror or error}.") from error


def _find_decompressor(raw: Any) -> Any:
    head = raw.peek(16)
    openers = (opener for magic, opener in _DECOMPRESSORS.items() if head.startswith(magic))
    return next(openers, None)


def is_compressed(file: SourceFile) -> bool:
    with translate_read_errors(file), file.open("rb") as raw:
        return _find_decompressor(raw) is not None


def check_compression_ratio(
    file: SourceFile, decompressed_bytes: int, compressed_bytes: int
) -> None:
    if decompressed_bytes > max(_RATIO_CHECK_MIN_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes):
        raise GpumethError(
            f"{file} expands to over {MAX_COMPRESSION_RATIO} times its size and is rejected as a "
            "decompression bomb. If it is valid, decompress it and pass the result."
        )


class DecompressingReader(io.BufferedIOBase):
    """A decompressed stream that raises as soon as it exceeds `MAX_COMPRESSION_RATIO`."""

    def __init__(self, file: SourceFile, raw: IO[bytes], decompressed: IO[bytes]) -> None:
        self._file, self._raw, self._decompressed, self._position = file, raw, decompressed, 0

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            return b"".join(iter_chunks(cast(BinaryIO, self)))
        data = self._decompressed.read(size)
        self._position += len(data)
        if self._position > _RATIO_CHECK_MIN_BYTES:
            check_compression_ratio(self._file, self._position, self._raw.tell())
        return data

    read1 = read

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        """Seek to the absolute `offset`. `whence` is ignored."""
        if offset < self._position:
            self._position = self._decompressed.seek(0)
        while self._position < offset and self.read(min(offset - self._position, 2**20)):
            pass
        return self._position


@contextmanager
def open_input(file: SourceFile) -> Iterator[BinaryIO]:
    """Open an uncompressed, gzip or bzip2 file as a stream of decompressed bytes."""
    with translate_read_errors(file), file.open("rb") as raw:
        decompressor = _find_decompressor(raw)
        stream = DecompressingReader(file, raw, decompressor(raw)) if decompressor else raw
        yield cast(BinaryIO, stream)


@contextmanager
def open_utf8(file: SourceFile) -> Iterator[BinaryIO]:
    """Open a text file, compressed or not, as a forward-only stream of UTF-8."""
    with open_input(file) as stream:
        yield convert_to_utf8(stream)


def detect_file_type(file: SourceFile) -> FileType:
    """Detect the type from the content, because file extensions are unreliable."""
    with open_input(file) as stream:
        head = stream.read(_HEAD_BYTES)
    for file_type, signature in _BINARY_SIGNATURES.items():
        if re.match(signature, head):
            return file_type
    head = convert_to_utf8(io.BytesIO(head), _HEAD_BYTES).read().removeprefix(codecs.BOM_UTF8)
    if is_html(head):
        raise GpumethError(
            f"{file} is an HTML page, probably a server's error message. Download the file again."
        )
    for file_type, signature in _TEXT_SIGNATURES.items():
        if re.match(signature, head):
            return file_type
    return FileType.TEXT
