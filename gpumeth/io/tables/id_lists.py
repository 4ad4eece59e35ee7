"""Lists of probe or sample ids: one per line, or a column of a table."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.delimited import normalize_column_name, read_rows
from gpumeth.io.matrix.dialect import PROBE_ID, PROBE_ID_HEADERS
from gpumeth.io.sample_sheet.reader import SAMPLE_ID_HEADERS
from gpumeth.store.id_matching import hash_id
from gpumeth.store.reader import Store
from gpumeth.utils.filesystem import PathLike

# The default headers of an unnamed column in R and pandas.
_VECTOR_HEADERS = {"x", "v1", "0"}
# Their normalized headers for row numbers, including those after a write and read round trip.
_ROW_NUMBER_HEADER = re.compile(r"|x\d?|v1|\d|unnamed\d+|index|level0|rn|row(names?|number|id)?")
_ROW_NUMBER = re.compile(r"0|[1-9]\d{0,6}")
# A spreadsheet error such as #N/A or #REF! is not a comment: dropping its row would omit an id.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)")
_FORMAT_HINT = "List one id per line, or name the id column sample_id."


@dataclass
class IdList:
    ids: list[str] = field(default_factory=list)
    other_columns: dict[Path, list[str]] = field(default_factory=dict)  # ignored ones, by file


class _Column(NamedTuple):
    number: int
    header: str | None  # None in a file without a header
    values: list[str]  # without empty cells

    @property
    def name(self) -> str:
        return self.header or f"column {self.number}"

    @property
    def normalized_header(self) -> str:
        return normalize_column_name(self.header or "")

    @property
    def has_only_integers(self) -> bool:
        return all(map(_ROW_NUMBER.fullmatch, self.values))

    @property
    def is_sequential(self) -> bool:
        count = len(self.values)
        return any(self.values == list(map(str, range(n, n + count))) for n in (0, 1))


def _read_id_rows(path: Path, is_id: Callable[[str], object]) -> list[list[str]]:
    def read_non_comment_rows(separators: str) -> list[list[str]]:
        rows = (row for _, row in read_rows(path, separators, is_id=is_id))
        return [row for row in rows if not _COMMENT.match(row[0]) or is_id(row[0])]

    rows = read_non_comment_rows("\t;,|")
    # An id may contain spaces, so they separate columns only after a row number, as in write.table.
    cells = [row[0] for row in rows[1:]]
    if cells and all(re.fullmatch(r"\d+ \S+", cell) and not is_id(cell) for cell in cells):
        rows = read_non_comment_rows("\t;,| ")
    if not rows:
        raise GpumethError(f"{path} is empty. It should list one id per line.")
    return rows


def _find_header(
    rows: list[list[str]], is_id: Callable[[str], object], id_headers: Collection[str]
) -> int | None:
    """Return the index of the header row, which may follow title lines."""
    if len(rows) > 1 and not rows[0][0] and rows[1][0]:
        return 0
    first_id_row = next((n for n, row in enumerate(rows) if any(map(is_id, row))), len(rows))
    names = {*id_headers, *_VECTOR_HEADERS}
    indices = [
        index
        for index, row in enumerate(rows[:first_id_row])
        if {normalize_column_name(cell) for cell in row} & names
    ]
    # Any later "0" or "x" is a value, which must not turn the unknown ids above it into a title.
    id_header_indices = [
        index for index in indices if set(map(normalize_column_name, rows[index])) & set(id_headers)
    ]
    return id_header_indices[-1] if id_header_indices else 0 if 0 in indices else None


def _read_columns(
    path: Path, is_id: Callable[[str], object], id_headers: Collection[str]
) -> list[_Column]:
    """Return the columns that have values. A single row of text is one column."""
    rows = _read_id_rows(path, is_id)
    header_index = _find_header(rows, is_id, id_headers)
    if header_index is None and len(rows) == 1 and not any(map(_ROW_NUMBER.fullmatch, rows[0])):
        rows = [[cell] for cell in rows[0]]
    body = rows if header_index is None else rows[header_index + 1 :]
    if not body:
        raise GpumethError(f"{path} has a header but no ids.")
    header = None if header_index is None else rows[header_index]
    if header and all(len(row) == len(header) + 1 and row[-1] for row in body):
        header = ["", *header]  # write.table has no header cell for its row names
    columns = [
        _Column(
            index + 1,
            None if header is None else "".join(header[index : index + 1]),
            [row[index] for row in body if index < len(row) and row[index]],
        )
        for index in range(max(map(len, [*body, header or []])))
    ]
    return [column for column in columns if column.values or column.header]


def _drop_row_numbers(columns: list[_Column]) -> list[_Column]:
    while len(columns) > 1:
        first_column = columns[0]
        has_row_number_header = _ROW_NUMBER_HEADER.fullmatch(first_column.normalized_header)
        has_evidence = (
            first_column.is_sequential if first_column.header is None else has_row_number_header
        )
        if not (first_column.has_only_integers and has_evidence):
            break
        columns = columns[1:]
    return columns


def read_probe_list(path: Path) -> list[str]:
    columns = _drop_row_numbers(_read_columns(path, PROBE_ID.match, PROBE_ID_HEADERS))
    candidates = [column for column in columns if any(map(PROBE_ID.match, column.values))]
    candidates = candidates or columns
    named = [column for column in candidates if column.normalized_header in PROBE_ID_HEADERS]
    return (named or candidates)[0].values


def _select_sample_column(
    path: Path, all_columns: list[_Column], is_id: Callable[[str], object]
) -> _Column:
    columns = _drop_row_numbers(all_columns)
    id_columns = [column for column in columns if any(map(is_id, column.values))]
    named = [column for column in id_columns if column.normalized_header in SAMPLE_ID_HEADERS]
    headerless = (column for column in all_columns if column.header is None)
    candidates = (
        [column for column in columns if column.header == "sample_id"]
        or [column for column in named if not column.is_sequential]  # "ID" may be row numbers
        or id_columns
        or [column for column in headerless if any(map(is_id, column.values))]
        or columns[:1]
    )
    if not (column := candidates[0]).values:
        raise GpumethError(f"{path} has no ids in {column.name}. {_FORMAT_HINT}")
    if any(candidate.values != column.values for candidate in candidates):
        names = format_list(candidate.name for candidate in candidates)
        raise GpumethError(f"{path} is ambiguous: {names} all hold sample ids. {_FORMAT_HINT}")
    first_value = normalize_column_name(column.values[0])
    if column.header is None and first_value in {*_VECTOR_HEADERS, "sampleid"}:
        raise GpumethError(
            f"{path} is ambiguous: its first line, {column.values[0]}, may be a header or a sample "
            "id. Put the header sample_id on the first line."
        )
    is_named = column.normalized_header in SAMPLE_ID_HEADERS
    # R numbers the rows of a vector from 1, unless it has names. Then those may be the ids.
    is_vector = len(columns) == 1 and (
        column.header == "0" or (column.header in ("x", "V1") and all_columns[0].is_sequential)
    )
    if len(all_columns) > 1 and column.has_only_integers and not is_named and not is_vector:
        raise GpumethError(
            f"{path} is ambiguous: the integers in {column.name} may be sample ids, row numbers or "
            f"other values. {_FORMAT_HINT}"
        )
    return column


def _parse_arguments(arguments: PathLike | Iterable[PathLike]) -> list[str]:
    if isinstance(arguments, str | os.PathLike) or not isinstance(arguments, Iterable):
        return [str(arguments)]
    # Iterating over these would give column names, keys or flags instead of ids.
    is_flags = (
        isinstance(arguments, pd.Series) and len(arguments) > 2 and arguments.isin([0, 1]).all()
    )
    if isinstance(arguments, pd.DataFrame | Mapping) or is_flags:
        raise GpumethError(
            f"This {type(arguments).__name__} is ambiguous as a list of samples. Pass their ids, "
            "such as list(table.index[table['withdrawn']])."
        )
    return list(map(str, arguments))


def read_sample_list(arguments: PathLike | Iterable[PathLike], store: Store) -> IdList:
    """Parse `arguments`: each is a sample id, a comma-separated list of ids, or a file of ids."""
    removed_hashes = set(store.metadata.removed_id_hashes)

    def is_id(text: str) -> bool:
        return text in store.samples.index or hash_id(text) in removed_hashes

    result = IdList()
    for argument in _parse_arguments(arguments):
        # Unlike those of Path, these functions do not raise for a very long list of ids.
        file_name = os.path.expanduser(argument)  # noqa: PTH111
        if not os.path.isfile(file_name):  # noqa: PTH113
            result.ids += [argument] if is_id(argument) else re.split(r"\s*,\s*", argument.strip())
            continue
        if is_id(argument):
            raise GpumethError(
                f"{argument} is ambiguous: it is a sample id and a file. Write ./{argument} for "
                "the file, or list the id in another file."
            )
        columns = _read_columns(path := Path(file_name), is_id, SAMPLE_ID_HEADERS)
        id_column = _select_sample_column(path, columns, is_id)
        result.ids += id_column.values
        if names := [other.name for other in _drop_row_numbers(columns) if other is not id_column]:
            result.other_columns[path] = names
    return result
