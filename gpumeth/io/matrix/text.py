"""Streaming of a text table to a scratch file, with serial decompression and parallel parsing."""

import re
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa

from gpumeth.errors import GpumethError
from gpumeth.io.compression import FileType, open_utf8
from gpumeth.io.decoding import decode_text
from gpumeth.io.delimited import MAX_LINE_BYTES, clean_cell, create_line_length_error, split_line
from gpumeth.io.matrix.dialect import MISSING_NUMBER_TOKENS, PROBE_ID, SECTION_HEADER, TableLayout
from gpumeth.io.matrix.spill_buffer import (
    MAX_ROW_COUNT,
    SpilledBlock,
    TableValues,
    find_probe_rows,
    spill_block,
    validate_probe_ids,
)
from gpumeth.io.virtual_files import ScratchFile
from gpumeth_kernels import float_parser
from gpumeth_kernels.float_parser import ID, PADDING, SKIPPED, LineSyntax

# More rows per block make column reads faster.
_ROWS_PER_BLOCK = 8192
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 2**21, 2**25
_MAX_THREADS = 4  # serial decompression cannot feed more threads
_MAX_COMMENT_LINES = 100_000
_MISSING_TOKENS = float_parser.pack_words(word.lstrip("-") for word in MISSING_NUMBER_TOKENS)
_LINE = re.compile(rb"[^\r\n]*")
_MATRIX_END = "!series_matrix_table_end"


@dataclass
class _ParsedBlock:
    index: int
    ids: pd.Index = field(default_factory=lambda: pd.Index([], dtype="str"))
    block: SpilledBlock | None = None
    terminator: str = ""  # the line that ended the table
    is_last: bool = False
    error: GpumethError | None = None


def _remove_bound_signs(text: np.ndarray, separator: str) -> np.ndarray:
    """Replace the `<` of cells like `< 2e-16` with a space, and return the offsets for a sign."""
    starts = np.flatnonzero(text[:-2] == ord("<"))
    starts = starts[np.isin(text[starts - 1], list(f'{separator}" \r\n'.encode()))]
    sign_offsets = starts + (text[starts + 1] == ord(" "))
    is_number = np.isin(text[sign_offsets + 1], list(b"0123456789.,"))
    text[starts[is_number]] = ord(" ")
    return sign_offsets[is_number]


class _BlockParser:
    def __init__(
        self, layout: TableLayout, indices: Sequence[int], stream: BinaryIO, scratch: ScratchFile
    ) -> None:
        self._layout, self._stream, self._scratch = layout, stream, scratch
        self._slots = np.full(layout.column_count, SKIPPED, np.int32)
        self._slots[indices], self._slots[layout.id_index] = np.arange(len(indices)), ID
        self._column_count = len(indices)
        delimiters = (layout.separator, layout.decimal_marks[0], layout.decimal_marks[-1])
        thousands = ord(layout.thousands_separator) if layout.thousands_separator else -1
        min_cell_count = max(layout.id_index, *indices) + 1
        min_cell_count = layout.column_count if layout.skipped_names else min_cell_count
        self._syntax = LineSyntax(*map(ord, delimiters), thousands, min_cell_count)  # type: ignore[call-arg]
        size = min(max(_ROWS_PER_BLOCK * layout.line_bytes, _MIN_BLOCK_BYTES), _MAX_BLOCK_BYTES)
        self._block_bytes = max(size, 2 * layout.line_bytes)
        self._read_lock, self._thread_local = threading.Lock(), threading.local()
        self._partial_line, self._block_count, self._comment_count = b"", 0, 0

    def _get_buffer(self, name: str, size: int, dtype: type) -> np.ndarray:
        """Return a reused thread-local buffer, which avoids the page faults of new memory."""
        if len(getattr(self._thread_local, name, ())) < size:
            setattr(self._thread_local, name, np.empty(size + size // 8, dtype))
        return getattr(self._thread_local, name)[:size]

    def _read_next_lines(self) -> tuple[np.ndarray, bool]:
        """Return the next block of complete lines, and whether it is the last."""
        size = len(self._partial_line)
        if size >= MAX_LINE_BYTES:
            raise create_line_length_error(self._layout.file)
        capacity = size + self._block_bytes
        text = self._get_buffer("text", capacity + 1 + PADDING, np.uint8)
        text[:size] = np.frombuffer(self._partial_line, np.uint8)
        lines_end = 0
        while size < capacity and (chunk := self._stream.read(min(2**19, capacity - size))):
            text[size : size + len(chunk)] = np.frombuffer(chunk, np.uint8)
            last_newline = chunk.rfind(b"\n")
            if (last_newline := max(last_newline, chunk.rfind(b"\r", last_newline + 1))) >= 0:
                lines_end = size + last_newline + 1
            size += len(chunk)
        if size < capacity:
            text[size], self._partial_line = ord("\n"), b""
            return text[: size + 1], True
        self._partial_line = text[lines_end:size].tobytes()
        return text[:lines_end], False

    def parse_next_block(self) -> _ParsedBlock:
        with self._read_lock:
            parsed = _ParsedBlock(self._block_count)
            self._block_count += 1
            text, parsed.is_last = self._read_next_lines()
        try:
            self._parse_block(text, parsed)
        except GpumethError as error:
            parsed.error = error  # raised only if no earlier block ends the table
        return parsed

    def _parse_cells(self, text: np.ndarray, parsed: _ParsedBlock) -> tuple[Any, np.ndarray]:
        """Return the ids as Arrow binary, and the values as (columns, rows) in a reused buffer."""
        max_rows = min(float_parser.count_lines(text), len(text) // self._syntax.min_field_count)
        values = self._get_buffer("values", self._column_count * max_rows + 1, np.float32)[:-1]
        values = values.reshape(self._column_count, max_rows)
        id_bytes = self._get_buffer("ids", len(text) + 1, np.uint8)
        id_offsets = np.zeros(max_rows + 1, np.int64)
        offset = row_count = 0
        parsed.terminator = ""
        while offset < len(text) and not parsed.terminator:
            offset, row_count, invalid_index = float_parser.parse_lines(
                text,
                offset,
                row_count,
                self._syntax,
                _MISSING_TOKENS,
                self._slots,
                values,
                id_bytes,
                id_offsets,
            )
            if line := _LINE.match(text.data, offset)[0]:  # type: ignore[index]
                parsed.terminator = self._check_unparsed_line(
                    line.decode(errors="replace"), invalid_index
                )
                offset += len(line)
        buffers = map(pa.py_buffer, (id_offsets, id_bytes[: id_offsets[row_count]].copy()))
        ids = pa.Array.from_buffers(pa.large_binary(), row_count, [None, *buffers])
        return ids, values[:, :row_count]

    def _parse_block(self, text: np.ndarray, parsed: _ParsedBlock) -> None:
        layout, is_bound = self._layout, None
        try:
            binary_ids, values = self._parse_cells(text, parsed)
        except GpumethError:
            if not len(sign_offsets := _remove_bound_signs(text, layout.separator)):
                raise
            # Find the cells like <1E-16 by parsing again with a minus sign in place of `<`.
            binary_ids, values = self._parse_cells(text, parsed)
            values = values.copy()
            text[sign_offsets] = ord("-")
            is_bound = self._parse_cells(text, parsed)[1] < values
        if layout.is_transposed:  # sample names, which may be the file's first non-ASCII text
            names = [decode_text(name, "replace") for name in binary_ids.to_pylist()]
            binary_ids = pa.array(names, pa.large_string())
        try:
            ids = pd.Index(binary_ids.cast(pa.large_string()), dtype="str")
        except pa.ArrowInvalid as error:
            raise GpumethError(f"{layout.file} has probe ids that are not UTF-8 text.") from error
        is_probe = find_probe_rows(layout.file, ids, values)
        # A spreadsheet pads the last line of a series matrix to the table's width.
        if not is_probe.all():
            parsed.terminator = _MATRIX_END if _MATRIX_END in ids[~is_probe] else parsed.terminator
            ids, values = ids[is_probe], values[:, is_probe]
            is_bound = None if is_bound is None else is_bound[:, is_probe]
        parsed.ids = ids
        if layout.is_transposed:
            values, is_bound = values.T, None if is_bound is None else is_bound.T
        parsed.block = spill_block(values, self._scratch, is_bound)

    def _check_unparsed_line(self, line: str, invalid_index: int) -> str:
        """Return `line` if it ends the table, or "" for a comment or footer. Otherwise raise."""
        layout = self._layout
        if SECTION_HEADER.match(line) or line.lstrip('" ').startswith(_MATRIX_END):
            return line.lstrip('" ')
        cells = split_line(line, layout.separator)
        non_empty = [cell for cell in cells if cell]
        if line.startswith(("#", "!")) or (
            len(non_empty) < 2 and not PROBE_ID.match("".join(non_empty))
        ):
            self._comment_count += 1
            if self._comment_count > _MAX_COMMENT_LINES:
                raise GpumethError(
                    f"{layout.file} has over {_MAX_COMMENT_LINES:,} comment or footer lines."
                )
            return ""
        if invalid_index < 0 or len(cells) != layout.column_count:
            raise GpumethError(
                f"{layout.file}: the row that starts {line[:30]!r} has {len(cells)} cells, not "
                f"{layout.column_count}. The file may be truncated."
            )
        name = next(
            column.name for column in layout.columns if column.column_index == invalid_index
        )
        raise GpumethError(
            f"{layout.file}: column {name} holds {cells[invalid_index][:40]!r} in the row of "
            f"{cells[layout.id_index][:40]}, which is not a number like the others. Correct it, or "
            "write NA for a missing value."
        )


def _iter_parsed_blocks(parser: _BlockParser, thread_count: int) -> Iterator[_ParsedBlock]:
    futures: deque[Future[_ParsedBlock]] = deque()
    completed_blocks: dict[int, _ParsedBlock] = {}
    with ThreadPoolExecutor(thread_count) as pool:
        try:
            for index in range(2**62):
                while index not in completed_blocks:
                    while len(futures) < 2 * thread_count:
                        futures.append(pool.submit(parser.parse_next_block))
                    parsed = futures.popleft().result()
                    completed_blocks[parsed.index] = parsed
                parsed = completed_blocks.pop(index)
                if parsed.error:
                    raise parsed.error
                yield parsed
                if parsed.is_last or parsed.terminator:
                    return
        finally:
            pool.shutdown(cancel_futures=True)


def read_text_values(
    layout: TableLayout,
    file_type: FileType,
    indices: Sequence[int],
    scratch: ScratchFile,
    thread_count: int,
) -> tuple[TableValues, list[str]]:
    """Return the columns at `indices`, and the row names if `layout.is_transposed`."""
    file, values = layout.file, TableValues(scratch)
    ids: list[pd.Index] = []
    row_count, terminator = 0, ""
    with open_utf8(file) as stream:
        for offset in range(0, layout.data_offset, 2**20):
            stream.read(min(layout.data_offset - offset, 2**20))
        parser = _BlockParser(layout, indices, stream, scratch)
        for parsed in _iter_parsed_blocks(parser, min(thread_count, _MAX_THREADS)):
            assert parsed.block
            if layout.is_transposed:
                values.add_columns([parsed.block])
            else:
                values.add_rows(parsed.block)
                if not ids:
                    validate_probe_ids(file, parsed.ids)  # fail early on a decompression bomb
            ids.append(parsed.ids)
            terminator = parsed.terminator
            if (row_count := row_count + len(parsed.ids)) > MAX_ROW_COUNT:
                raise GpumethError(f"{file} exceeds the limit of {MAX_ROW_COUNT:,} rows.")
        stream.read(2**20)  # gzip keeps its checksum at the end
    if file_type is FileType.MATRIX and not terminator.startswith(_MATRIX_END):
        raise GpumethError(f"{file} is truncated: {_MATRIX_END} is missing. Download it again.")
    names = ids[0].append(ids[1:])
    if not layout.is_transposed:
        values.ids = names
        return values, []
    headers = {column.column_index: column.name for column in layout.columns}
    values.ids = pd.Index([headers[index] for index in indices], dtype="str")
    return values, [clean_cell(name) for name in names]
