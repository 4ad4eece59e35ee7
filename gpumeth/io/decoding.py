"""Text decoding for the encodings that spreadsheets write: UTF-8, UTF-16 and Windows-1252."""

import codecs
import io
from typing import Any, BinaryIO

from charset_normalizer import from_bytes

_UTF_8 = "utf_8"
_ENCODINGS = [_UTF_8, "utf_16", "cp1252"]
_SAMPLE_BYTES = 2**18


def _detect_encoding(content: bytes) -> str:
    # The library's scores assume prose, and misjudge short tables. These arguments disable them,
    # so that a byte order mark and the validity of all of `content` decide.
    match = from_bytes(
        content,
        steps=1,
        chunk_size=1,
        threshold=float("inf"),
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    return match.encoding if match else _UTF_8


def decode_text(content: bytes, errors: str = "surrogateescape") -> str:
    """Return the text of a complete file or line, without a byte order mark."""
    return content.decode(_detect_encoding(content), errors).removeprefix("\ufeff")


class _Utf8Stream(io.RawIOBase):
    """A UTF-8 stream of `sample` followed by the rest of `stream`, which need not be seekable."""

    def __init__(self, sample: bytes, stream: BinaryIO, encoding: str) -> None:
        self._stream, self._encoding = stream, encoding
        self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        self._pending = self._transcode_bytes(sample)

    def _transcode_bytes(self, content: bytes) -> memoryview:
        is_utf8 = self._encoding == _UTF_8
        return memoryview(content if is_utf8 else self._decoder.decode(content).encode())

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._pending and (content := self._stream.read(len(buffer))):
            self._pending = self._transcode_bytes(content)
        byte_count = min(len(buffer), len(self._pending))
        buffer[:byte_count], self._pending = self._pending[:byte_count], self._pending[byte_count:]
        return byte_count


def convert_to_utf8(stream: BinaryIO, sample_bytes: int = _SAMPLE_BYTES) -> BinaryIO:
    """Return a forward-only UTF-8 stream. The first `sample_bytes` decide the encoding."""
    sample = stream.read(sample_bytes)
    end = len(sample)
    while len(sample) == sample_bytes and end and not sample[end - 2 : end].isascii():
        end -= 2  # so that the sample does not end inside a character
    return io.BufferedReader(_Utf8Stream(sample, stream, _detect_encoding(sample[:end])))
