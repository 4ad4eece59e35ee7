"""Detection of a sample sheet's header, sections and row numbers."""

import re

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.delimited import MISSING_VALUE_TOKENS, TextTable, normalize_column_name
from gpumeth.io.sample_sheet import sdrf
from gpumeth.io.sample_sheet.numbers import normalize_numbers
from gpumeth.utils.type_inference import as_text

_HEADER_SEARCH_ROWS = 1000
_DECIMAL_NUMBER = re.compile(r"-?\d*[.,]\d+([eE][-+]?\d+)?")
# What pandas, R, readr and data.table call a column of row numbers, also after reading it back.
_ROW_NUMBER_HEADER = re.compile(
    r"|X(\.\d+)?|V1|#|\.{3}\d+|Unnamed: \d+(\.\d+)?|(?i:index|level_0|row[._ ]?names?|rn)"
    r"|__index_level_0__"
)


def _find_header_row(rows: list[list[str]], known_headers: set[str]) -> int:
    """Return the index of the row after [Data], else with a known name, else nearly full."""
    for index, row in enumerate(rows[:-1]):
        if row[0].lower() == "[data]":
            return index + 1
    non_empty_counts = [sum(map(bool, row)) for row in rows[:_HEADER_SEARCH_ROWS]]
    for index, row in enumerate(rows[:_HEADER_SEARCH_ROWS]):
        is_data = any(map(_DECIMAL_NUMBER.fullmatch, row))  # in which a known name is only a value
        is_known = known_headers & set(map(normalize_column_name, row)) or sdrf.is_sdrf(row)
        if non_empty_counts[index] > 1 and not is_data and is_known:
            return index
    width = max(non_empty_counts)
    for index, count in enumerate(non_empty_counts):
        # R and pandas leave the name of the first column empty.
        if count >= 0.6 * width or (count == width - 1 and not rows[index][0]):
            break
    return index


def find_data_section(table: TextTable, known_headers: set[str]) -> TextTable:
    """Return the header and its rows, without titles, comments and other sections."""
    start = _find_header_row([row for _, row in table.rows], known_headers)
    rows = [table.rows[start]]
    for line, row in table.rows[start + 1 :]:
        if row[0].startswith("[") and row[0].endswith("]") and not any(row[1:]):
            return TextTable(rows, table.separator)
        if not row[0].startswith("#") or any(row[1:]):
            rows.append((line, row))
    return table._replace(rows=rows)


def _build_frame(label: str, table: TextTable) -> tuple[list[str], pd.DataFrame]:
    """Return a name for each column, which may be empty, and the cells under column indices."""
    header, rows = table.rows[0][1], dict(table.rows[1:])
    if not rows:
        raise GpumethError(f"{label} has a header but no rows.")
    width = max([len(header), *map(len, rows.values())])
    frame = pd.DataFrame(
        [row + [""] * (width - len(row)) for row in rows.values()], list(rows), dtype="str"
    )
    if table.tail is not None:
        frame = pd.concat([frame, table.tail.reindex(columns=frame.columns, fill_value="")])
    is_overflow = (frame.iloc[:, len(header) :] != "").to_numpy()
    if min(map(len, rows.values())) == len(header) + 1 and is_overflow.any():
        header = ["", *header]  # R omits the name of the column of row names
        is_overflow = is_overflow[:, 1:]
    if is_overflow.any():
        raise GpumethError(
            f"Line {frame.index[np.nonzero(is_overflow)[0][0]]} of {label} has more cells than its "
            "header. Put quotes around text that holds the separator."
        )
    names = [*header, *[""] * (width - len(header))]
    return names, frame.mask(frame.isin(MISSING_VALUE_TOKENS), "")


def is_permuted_range(text: pd.Series, start: int) -> bool:
    """Return whether the distinct integers in `text` are a permutation of a range from `start`."""
    numbers = text.astype("int64")
    return bool(numbers.min() == start and numbers.max() == start + len(text) - 1)


def find_row_number_columns(names: list[str], frame: pd.DataFrame) -> list[int]:
    """Return the indices of the columns of distinct integers that a program added to the table."""
    indices: list[int] = []
    for index, name in enumerate(names):
        if not _ROW_NUMBER_HEADER.fullmatch(name):
            continue
        text = as_text(frame.iloc[:, index])
        if (
            text.str.fullmatch(r"0|[1-9][0-9]{0,14}").all()
            and text.is_unique
            # Except in a leading column, `X` or `index` may be a measurement.
            and (index == len(indices) or is_permuted_range(text, 0) or is_permuted_range(text, 1))
        ):
            indices.append(index)
    return indices


def build_sheet_columns(label: str, table: TextTable) -> tuple[pd.DataFrame, pd.Series | None]:
    """Return the named columns, indexed by line number, and any leading row numbers."""
    names, frame = _build_frame(label, table)
    row_number_indices = find_row_number_columns(names, frame)
    row_numbers = frame[0] if 0 in row_number_indices else None
    if in_sdrf := sdrf.is_sdrf(names):
        names = sdrf.number_repeated_names(names)
    columns: dict[str, pd.Series] = {}
    conflicting_names = []
    for index, name in enumerate(names):
        if index not in row_number_indices and (name or (frame[index] != "").any()):
            first_column = columns.setdefault(name or f"column_{index + 1}", frame[index])
            if not first_column.equals(frame[index]):
                conflicting_names.append(name)
    if conflicting_names:
        raise GpumethError(
            f"{label} has more than one column named {format_list(conflicting_names)}. Rename one."
        )
    frame = sdrf.merge_channel_rows(pd.DataFrame(columns, frame.index), in_sdrf=in_sdrf)
    frame = normalize_numbers(frame, table.separator, label)
    return sdrf.add_attribute_columns(frame) if in_sdrf else frame, row_numbers
