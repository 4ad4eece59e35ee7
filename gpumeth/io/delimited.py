"""Parsing of delimited text with any separator, title lines and empty rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator
from itertools import islice
from typing import NamedTuple, TypeAlias

import pandas as pd
import pyarrow as pa
from pyarrow import csv as arrow_csv

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.compression import (
    FileType,
    detect_file_type,
    open_input,
    open_utf8,
    translate_read_errors,
)
from gpumeth.io.decoding import decode_text
from gpumeth.io.excel import iter_sheets
from gpumeth.io.virtual_files import SourceFile

MISSING_VALUE_TOKENS = (
    *("", "NA", "N/A", "n/a", "na", "NaN", "nan", "NAN"),
    *("null", "Null", "NULL", "#N/A"),
)
# A spreadsheet evaluates a cell with this prefix as a formula.
FORMULA_START = r"(?:[=@\t\r]|[+-].)"
MAX_LINE_BYTES = 64 * 2**20

_SEPARATORS = "\t;,| "
_DETECTION_LINE_COUNT = 200
_HEAD_LINE_COUNT = 2000
# A cell that is multi-line, binary, quoted after padding, or an escaped formula.
_IRREGULAR_CELL = rf"""[\x00\r\n\x{{FEFF}}]|^\s+"|^\s*'{FORMULA_START}"""
_ESCAPED_FORMULA = re.compile(f"^'(?={FORMULA_START})")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")

NumberedRows: TypeAlias = list[tuple[int, list[str]]]


class TextTable(NamedTuple):
    """The non-empty rows of a file or a workbook tab, each with its line number."""

    rows: NumberedRows
    separator: str  # empty for a workbook
    tail: pd.DataFrame | None = None  # the rest of a long table, indexed by line number


def create_line_length_error(file: SourceFile) -> GpumethError:
    return GpumethError(
        f"{file} has a line of over {MAX_LINE_BYTES >> 20} MiB, the limit. It is not a table, or "
        "it is a decompression bomb."
    )


def iter_file_lines(file: SourceFile) -> Generator[str]:
    """Yield lines with their endings and any byte order mark. Invalid bytes become surrogates."""
    with open_utf8(file) as stream:
        text = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline="")
        while line := text.readline(MAX_LINE_BYTES):
            if len(line) == MAX_LINE_BYTES:
                raise create_line_length_error(file)
            yield line


def validate_text(file: SourceFile, text: str) -> None:
    if "\0" in text or (not text.isascii() and _UNDECODED_BYTE.search(text)):
        raise GpumethError(
            f"{file} is not text in one of UTF-8, UTF-16 with a byte order mark, and Windows-1252. "
            "Save it as CSV in UTF-8."
        )


def iter_workbook_sheets(file: SourceFile) -> Iterator[tuple[str, Iterator[bytes]]]:
    with open_input(file) as stream:
        return iter_sheets(stream.read(), file)


def normalize_column_name(name: str) -> str:
    """Return `name` in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]+", "", name.lower())


def split_line(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [clean_cell(cell) for cell in cells]


def clean_cell(cell: str) -> str:
    """Strip whitespace and the leading apostrophe that escapes a spreadsheet formula."""
    cell = cell.strip()
    return _ESCAPED_FORMULA.sub("", cell) if cell.startswith("'") else cell


def detect_separator(lines: list[str]) -> str:
    """Return the separator that splits the most lines into the same number (2+) of cells."""
    lines = [line for line in lines[:_DETECTION_LINE_COUNT] if line.strip() and line[0] not in "#!"]

    def find_consistent_lines(separator: str) -> set[int]:
        widths = [len(split_line(line, separator)) for line in lines]
        modal_widths = [width for width, _ in Counter(widths).most_common() if width > 1][:1]
        return {index for index, width in enumerate(widths) if width in modal_widths}

    consistent_lines = {separator: find_consistent_lines(separator) for separator in _SEPARATORS}
    for list_separator in ";|":
        # These also delimit lists within a cell, such as genes. The header then has none.
        list_lines = {index for index, line in enumerate(lines) if list_separator in line}
        if any(list_lines < consistent_lines[separator] for separator in "\t,"):
            consistent_lines[list_separator] = set()
    scores = {separator: len(indices) for separator, indices in consistent_lines.items()}
    # Cells contain spaces and decimal commas, so an earlier separator needs only half the score.
    best_score = max(scores.values())
    return next(separator for separator, score in scores.items() if 2 * score >= best_score)


def _read_content(file: SourceFile) -> bytes:
    """Return the content of a text file as UTF-8."""
    if (file_type := detect_file_type(file)) in (FileType.TAR, FileType.ZIP, FileType.PARQUET):
        raise GpumethError(f"{file} is {file_type.value}. Save the table as CSV, TSV or xlsx.")
    with open_input(file) as stream:
        text = decode_text(stream.read())
    validate_text(file, text)
    return text.encode()


def _iter_lines(content: bytes) -> Iterator[str]:
    # Concatenated files have a byte order mark at the start of each part.
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    return (line.removeprefix("\ufeff") for line in lines)


def _has_unmatched_quote(lines: list[str], separator: str, width: int) -> bool:
    """Return whether `lines`, which a quote has joined into one record, are separate rows."""
    try:
        unpadded = (re.sub(r'" +', '"', line) for line in lines)
        list(csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    is_regular = all(line.count(separator) == width - 1 for line in lines if line.strip())
    return is_regular and max(width, len(lines)) > 2


def _parse_rows(file: SourceFile, lines: list[str], separator: str) -> NumberedRows:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: NumberedRows = []
    start = 0
    try:
        for row in reader:
            record_lines = lines[start : reader.line_num]
            if len(record_lines) > 1 and _has_unmatched_quote(record_lines, separator, len(row)):
                break
            if any(cells := [clean_cell(cell) for cell in row]):
                rows.append((reader.line_num, cells))
            start = reader.line_num
        else:
            return rows
    except csv.Error as error:
        if reader.line_num == start + 1:
            raise GpumethError(f"Line {start + 1} of {file} cannot be parsed: {error}.") from error
    raise GpumethError(
        f'Line {start + 1} of {file} opens a quote (") that is not closed in its cell, so the '
        "following rows would become part of that cell. Close or remove the quote."
    )


def _parse_text(file: SourceFile, content: bytes, separators: str = _SEPARATORS) -> TextTable:
    lines = list(_iter_lines(content))
    with translate_read_errors(file):
        separator = detect_separator(lines)
    separator = separator if separator in separators else "\t"
    return TextTable(_parse_rows(file, lines, separator), separator)


def find_tab(file: object, tab_names: Collection[str], sheet_name: str) -> str:
    """Return the tab that `sheet_name` names, ignoring case as spreadsheets do."""
    for name in tab_names:
        if name.casefold() == sheet_name.strip().casefold():
            return name
    raise GpumethError(
        f"--sheet-name {sheet_name!r} is not a non-empty tab of {file}. "
        f"Its tabs: {format_list(tab_names, 40)}."
    )


def read_tabs(file: SourceFile, sheet_name: str | None = None) -> dict[str, NumberedRows]:
    """Return the non-empty tabs of a workbook by name, or only that of `sheet_name`."""
    if detect_file_type(file) is not FileType.WORKBOOK:
        raise GpumethError(f"--sheet-name chooses a tab of a workbook, and {file} is not one.")
    tabs = {name: [line.decode() for line in lines] for name, lines in iter_workbook_sheets(file)}
    names = list(tabs) if sheet_name is None else [find_tab(file, tabs, sheet_name)]
    rows_by_tab = {}
    for name in names:
        lines = tabs[name]
        with translate_read_errors(file):
            # A CSV file that was opened with the wrong separator has its lines in one column.
            separator = "\t" if "\t" in "".join(lines[:1]) else detect_separator(lines)
        rows_by_tab[name] = _parse_rows(file, lines, separator.replace(" ", "\t"))
    return {name: rows for name, rows in rows_by_tab.items() if rows}


def select_tab(file: SourceFile, scores: dict[str, int], *, has_option: bool = False) -> str:
    """Return the unique tab with the highest score. `has_option`: --sheet-name is available."""
    best_score = max(scores.values())
    candidates = [name for name, score in scores.items() if score == best_score]
    if len(candidates) > 1:
        hint = "Choose one with --sheet-name" if has_option else "Save one as a separate file"
        raise GpumethError(
            f"{file} has several tabs that could be the table: {format_list(candidates)}. {hint}."
        )
    return candidates[0]


def read_rows(
    file: SourceFile,
    separators: str = _SEPARATORS,
    *,
    is_id: Callable[[str], object] | None = None,
) -> NumberedRows:
    """Return the non-empty rows of a small table.

    For a workbook, read the tab that has a cell for which `is_id` is true.
    """
    if detect_file_type(file) is not FileType.WORKBOOK:
        return _parse_text(file, _read_content(file), separators).rows
    tabs = read_tabs(file)
    scores = {
        name: int(is_id is not None and any(is_id(cell) for _, row in rows for cell in row))
        for name, rows in tabs.items()
    }
    return tabs[select_tab(file, scores)] if tabs else []


def read_long_table(file: SourceFile) -> TextTable:
    """Read a text table. The tail of a long, regular one is parsed by Arrow, 10 times faster."""
    content = _read_content(file)
    head = list(islice(_iter_lines(content), _HEAD_LINE_COUNT))
    if len(head) == _HEAD_LINE_COUNT and "".join(head).count('"') % 2 == 0:
        with translate_read_errors(file):
            separator = detect_separator(head)
        if separator != " " and (rows := _parse_rows(file, head, separator)):
            tail = _read_regular_tail(content, separator, len(rows[-1][1]))
            # Comments and other sections are not rows.
            if tail is not None and not tail[0].str.match(r"[#\[]").any():
                return TextTable(rows, separator, tail)
    return _parse_text(file, content)


def _read_regular_tail(content: bytes, separator: str, width: int) -> pd.DataFrame | None:
    """Parse the lines after `_HEAD_LINE_COUNT` with Arrow.

    Return None unless every line has `width` cells that Arrow and the `csv` module parse alike.
    """
    names = list(map(str, range(width)))
    try:
        table = arrow_csv.read_csv(
            pa.py_buffer(content),
            arrow_csv.ReadOptions(
                use_threads=False, skip_rows=_HEAD_LINE_COUNT, column_names=names
            ),
            arrow_csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, "large_string")),
        )
    except pa.ArrowInvalid:
        return None
    frame = table.to_pandas().set_axis(range(width), axis=1)
    if any(text.str.contains(_IRREGULAR_CELL).any() for _, text in frame.items()):
        return None
    frame = frame.apply(lambda text: text.str.strip())
    frame.index += _HEAD_LINE_COUNT + 1
    return frame[(frame != "").any(axis=1)]
