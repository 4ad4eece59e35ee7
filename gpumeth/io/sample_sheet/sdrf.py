"""ArrayExpress SDRF files, and other sheets with one row per colour channel."""

import re
from collections import Counter

import pandas as pd

from gpumeth.io.delimited import normalize_column_name

_ASSAY_HEADERS = ("assayname", "hybridizationname")
_ATTRIBUTE = re.compile(r"(?i)(?:characteristics|factor ?value) *\[ *(.+?) *\].*")
_CHANNEL_FILE = r"(?i)_(grn|red)\.idat(\.gz)?$"
_CHANNEL_WORD = re.compile(r"(?i)cy[35]|gr(ee)?n|red")
_FILE_PROPERTY = re.compile(r"(?i)md5|sha\d|checksum|file|bytes")


def is_sdrf(header: list[str]) -> bool:
    names = set(map(normalize_column_name, header))
    return "sourcename" in names and bool(names & {*_ASSAY_HEADERS, "protocolref", "arraydatafile"})


def number_repeated_names(header: list[str]) -> list[str]:
    """Return `header` with a second `Protocol REF` named `Protocol REF (2)`, and so on."""
    counts: Counter[str] = Counter()
    names = []
    for name in header:
        counts[name] += 1
        names.append(f"{name} ({counts[name]})" if name and counts[name] > 1 else name)
    return names


def add_attribute_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with a copy of `Characteristics[age]` named `age`, for use in formulas."""
    columns = dict(table.items())
    for name, text in table.items():
        if match := _ATTRIBUTE.fullmatch(str(name)):
            columns.setdefault(match[1], text)
    return pd.DataFrame(columns)


def _find_array_names(table: pd.DataFrame, in_sdrf: bool) -> pd.Series | None:
    for _, text in table.items():
        if text.head(20).str.contains(r"(?i)_(?:grn|red)\.idat").any():
            return text.str.replace(_CHANNEL_FILE, "", regex=True)
    assays = [name for name in table.columns if normalize_column_name(name) in _ASSAY_HEADERS]
    return table[assays[0]] if in_sdrf and assays else None


def merge_channel_rows(table: pd.DataFrame, *, in_sdrf: bool) -> pd.DataFrame:
    """Return one row for each array. Rows that disagree about the sample itself stay separate."""
    array_names = _find_array_names(table, in_sdrf)
    if array_names is None or not array_names.duplicated().any():
        return table

    def is_file_property(name: str, values: list[str]) -> bool:
        if in_sdrf:
            return not _ATTRIBUTE.fullmatch(name) and normalize_column_name(name) != "sourcename"
        is_channel = len({_CHANNEL_WORD.sub("", value) for value in values}) == 1
        return is_channel or bool(_FILE_PROPERTY.search(name))

    rows = table.to_numpy(object, copy=True)
    redundant_indices = []
    for array_name, indices in array_names.groupby(array_names).indices.items():
        unique_values = [list(dict.fromkeys(filter(None, column))) for column in rows[indices].T]
        columns = zip(table.columns, unique_values, strict=True)
        if array_name and all(
            len(values) < 2 or is_file_property(name, values) for name, values in columns
        ):
            # One file name is kept, since the sample is matched by it.
            rows[indices[0]] = [
                values[0] if values and re.search(_CHANNEL_FILE, values[0]) else "; ".join(values)
                for values in unique_values
            ]
            redundant_indices += list(indices[1:])
    merged = pd.DataFrame(rows, table.index, table.columns, dtype="str")
    return merged.drop(table.index[redundant_indices])
