"""IDAT version 3: one channel of one array, as mean intensities by bead address."""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from gpumeth.errors import GpumethError
from gpumeth.io.compression import DecompressingReader, open_input
from gpumeth.io.virtual_files import SourceFile

# The largest array has 1.1 million addresses, in a file of 14 MB.
MAX_ADDRESS_COUNT = 5_000_000
_MAX_FILE_BYTES = 16 * MAX_ADDRESS_COUNT
_MAX_FIELD_COUNT = 256
_MAX_STRING_BYTES = 2**16

_ADDRESS_COUNT, _ADDRESSES, _DEVIATIONS, _MEANS, _BEAD_COUNTS = 1000, 102, 103, 104, 107
_SECOND_ADDRESSES, _RUN_LOG, _COLOUR = 200, 300, 400
_MANIFEST, _BARCODE, _CHIP_TYPE, _POSITION = 401, 402, 403, 404
_ARRAY_DTYPES = {_ADDRESSES: "<i4", _MEANS: "<u2", _BEAD_COUNTS: "u1"}
_TEXT_FIELDS = (_BARCODE, _POSITION, _CHIP_TYPE)
_HEADER = struct.Struct("<4sqi")
_FIELD = struct.Struct("<Hq")


@dataclass(frozen=True)
class Idat:
    addresses: np.ndarray
    means: np.ndarray
    bead_counts: np.ndarray
    barcode: str = ""
    position: str = ""
    chip_type: str = ""
    scan_date: str = ""


class _IdatParser:
    def __init__(self, path: SourceFile, file: BinaryIO, size: int) -> None:
        self._path, self._file, self._size = path, file, size
        head = file.read(_HEADER.size)
        if not head:
            raise self._create_error("is empty")
        if not head.startswith(b"IDAT"):
            raise self._create_error("is not an IDAT file")
        if head[4:8] == b"\x01\0\0\0":
            raise GpumethError(
                f"{path} is an encrypted IDAT file (version 1), as expression arrays have. "
                "Methylation arrays have version 3; ask for those files."
            )
        _, version, field_count = _HEADER.unpack(head + self._read_bytes(_HEADER.size - len(head)))
        if version != 3:
            raise self._create_error(f"has IDAT version {version}, and only version 3 can be read")
        if not 0 < field_count <= _MAX_FIELD_COUNT:
            raise self._create_error(f"is corrupt: it declares {field_count:,} fields")
        self._offsets = dict(_FIELD.iter_unpack(self._read_bytes(field_count * _FIELD.size)))
        self._seek_field(_ADDRESS_COUNT, 4)
        self.address_count = self._read_integer()
        if not 0 < self.address_count <= MAX_ADDRESS_COUNT:
            raise self._create_error(
                f"is corrupt: it declares {self.address_count:,} addresses, and the limit is "
                f"{MAX_ADDRESS_COUNT:,}"
            )

    def _create_error(self, reason: str) -> GpumethError:
        return GpumethError(f"{self._path} {reason}. Copy or download it again.")

    def _seek_field(self, field: int, required_bytes: int) -> None:
        if field not in self._offsets:
            raise self._create_error(f"is corrupt: field {field} is missing")
        if not 0 <= self._offsets[field] <= self._size - required_bytes:
            raise self._create_error(f"is truncated: field {field} ends past byte {self._size:,}")
        self._file.seek(self._offsets[field])

    def _read_bytes(self, byte_count: int) -> bytes:
        data = self._file.read(byte_count)
        if len(data) < byte_count:
            raise self._create_error("is truncated")
        return data

    def _read_integer(self) -> int:
        return int.from_bytes(self._read_bytes(4), "little", signed=True)

    def _read_string(self) -> str:
        length = 0
        for shift in range(0, 28, 7):
            (byte,) = self._read_bytes(1)
            length |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        if length > _MAX_STRING_BYTES:
            raise self._create_error(f"is corrupt: it declares a string of {length:,} bytes")
        return self._read_bytes(length).decode(errors="replace").strip("\0 ")

    def read_fields(self) -> dict[int, Any]:
        """Read in file order, because a compressed stream restarts to seek backwards."""
        readers: dict[int, Callable[[], Any]] = {
            _RUN_LOG: self._read_scan_date,
            **{field: partial(self._read_array, field) for field in _ARRAY_DTYPES},
            **{field: partial(self._read_text, field) for field in _TEXT_FIELDS},
        }
        fields = sorted(readers, key=lambda field: self._offsets.get(field, 0))
        return {field: readers[field]() for field in fields}

    def _read_array(self, field: int) -> np.ndarray:
        dtype = np.dtype(_ARRAY_DTYPES[field])
        size = self.address_count * dtype.itemsize
        self._seek_field(field, size)
        return np.frombuffer(self._read_bytes(size), dtype)

    def _read_text(self, field: int) -> str:
        if field not in self._offsets:
            return ""
        self._seek_field(field, 1)
        return self._read_string()

    def _read_scan_date(self) -> str:
        """Return the scan date: in ISO 8601 if the file has the US format, else unchanged."""
        if _RUN_LOG not in self._offsets:
            return ""
        self._seek_field(_RUN_LOG, 4)
        entries = (
            [self._read_string() for _ in range(5)] for _ in range(min(self._read_integer(), 1000))
        )
        timestamp = next((entry[0] for entry in entries if entry[1] == "Scan"), "")
        try:
            return datetime.strptime(timestamp, "%m/%d/%Y %I:%M:%S %p").isoformat()
        except ValueError:
            return timestamp


def _check_file_size(path: SourceFile, size: int) -> None:
    if size > _MAX_FILE_BYTES:
        raise GpumethError(f"{path} exceeds {_MAX_FILE_BYTES:,} bytes: not an IDAT file.")


@contextmanager
def _open_parser(path: SourceFile, *, header_only: bool = False) -> Iterator[_IdatParser]:
    with open_input(path) as file:
        if isinstance(file, io.BufferedReader) and isinstance(path, Path):
            yield _IdatParser(path, file, path.stat().st_size)
        elif header_only:
            yield _IdatParser(path, file, _MAX_FILE_BYTES)
        elif isinstance(file, DecompressingReader):
            # Streamed, because the page faults of a copy in memory cost half as much as gzip.
            yield _IdatParser(path, file, _MAX_FILE_BYTES)
            _check_file_size(path, file.seek(_MAX_FILE_BYTES + 1))  # verifies the trailing checksum
        else:
            data = file.read(_MAX_FILE_BYTES + 1)  # to the end, which verifies a zip's checksum
            _check_file_size(path, len(data))
            yield _IdatParser(path, io.BytesIO(data), len(data))


def read_address_count(path: SourceFile) -> int:
    with _open_parser(path, header_only=True) as parser:
        return parser.address_count


def read_idat(path: SourceFile) -> Idat:
    with _open_parser(path) as parser:
        fields = parser.read_fields()
    return Idat(
        addresses=fields[_ADDRESSES],
        means=fields[_MEANS],
        bead_counts=fields[_BEAD_COUNTS],
        barcode=fields[_BARCODE],
        position=fields[_POSITION],
        chip_type=fields[_CHIP_TYPE],
        scan_date=fields[_RUN_LOG],
    )


def _encode_string(text: str) -> bytes:
    data = text.encode()[:127]
    return bytes([len(data)]) + data


def encode_idat(idat: Idat, deviations: np.ndarray) -> bytes:
    """Return the content of an IDAT version 3 file."""
    encoded_count = struct.pack("<i", len(idat.addresses))
    addresses = idat.addresses.astype("<i4").tobytes()
    scan_entry = (idat.scan_date, "Scan", "", "gpumeth", "")
    fields = {
        _ADDRESS_COUNT: encoded_count,
        _ADDRESSES: addresses,
        _DEVIATIONS: deviations.astype("<u2").tobytes(),
        _MEANS: idat.means.astype("<u2").tobytes(),
        _BEAD_COUNTS: idat.bead_counts.astype("u1").tobytes(),
        _SECOND_ADDRESSES: encoded_count + addresses,
        _COLOUR: struct.pack("<i", 0),
        _MANIFEST: _encode_string(""),
        _BARCODE: _encode_string(idat.barcode),
        _CHIP_TYPE: _encode_string(idat.chip_type),
        _POSITION: _encode_string(idat.position),
        _RUN_LOG: struct.pack("<i", 1) + b"".join(map(_encode_string, scan_entry)),
    }
    parts = [_HEADER.pack(b"IDAT", 3, len(fields))]
    offset = _HEADER.size + len(fields) * _FIELD.size
    for code, content in fields.items():
        parts.append(_FIELD.pack(code, offset))
        offset += len(content)
    return b"".join([*parts, *fields.values()])
