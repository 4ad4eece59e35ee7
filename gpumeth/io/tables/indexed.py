"""Small tables with a column of ids: factors, cell fractions, annotation, audits."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.io.compression import FileType, detect_file_type
from gpumeth.io.delimited import normalize_column_name, select_tab
from gpumeth.io.matrix.dialect import PROBE_ID, PROBE_ID_HEADERS
from gpumeth.io.sample_sheet.layout import find_row_number_columns
from gpumeth.io.sample_sheet.reader import SAMPLE_ID_HEADERS, read_sample_sheet
from gpumeth.utils.identifiers import find_duplicates, is_in
from gpumeth.utils.type_inference import as_text, infer_column_dtype, parse_numbers

_CHROMOSOME_HEADERS = ("probechromosome", "chromosome", "chr", "chrom", "chrhg19", "chrhg38")
_BOOLEANS = dict.fromkeys(("TRUE", "True", "true"), True) | dict.fromkeys(
    ("FALSE", "False", "false"), False
)


def _find_id_column(table: pd.DataFrame, headers: Collection[str]) -> str | None:
    """Return `sample_id`, else the first column that is named by one of `headers`, or None."""
    names = [name for name in table.columns if normalize_column_name(str(name)) in headers]
    return min(names, key=lambda name: normalize_column_name(str(name)) != "sampleid", default=None)


def _index_by_ids(table: pd.DataFrame, headers: Collection[str]) -> pd.DataFrame:
    """Index `table` by the column in `headers`, else by its labels or its first text column."""
    key = _find_id_column(table, headers)
    text_columns = [name for name, dtype in table.dtypes.items() if dtype.kind not in "fiub"]
    # Filtering or sorting a frame leaves its row numbers as an unnamed integer index.
    is_numbered = table.index.name is None and table.index.dtype.kind in "iu"
    if key is None and not (
        is_numbered and (text_columns or isinstance(table.index, pd.RangeIndex))
    ):
        return table.set_axis(table.index.astype("str"))
    name = key if key is not None else (text_columns or list(table.columns))[0]
    return table.drop(columns=name).set_axis(pd.Index(as_text(table[name]), dtype="str"))


def _score_tab(table: pd.DataFrame, headers: Collection[str]) -> int:
    """Score a tab: 3 for probe ids, 2 for numbers and an id header, 1 for numbers, else 0."""
    first_rows = table.head(200)
    if any(text.str.match(PROBE_ID.pattern).any() for _, text in first_rows.items()):
        return 3
    has_numbers = any(parse_numbers(text).notna().any() for _, text in first_rows.items())
    return 1 + (_find_id_column(table, headers) is not None) if has_numbers else 0


def _convert_column(text: pd.Series, path: Path) -> pd.Series:
    if text.isin(["", *_BOOLEANS]).all() and (text != "").any():
        return text.map(_BOOLEANS)
    return infer_column_dtype(text, f"Column {text.name} of {path}")


def _drop_row_numbers(table: pd.DataFrame) -> pd.DataFrame:
    names = list(map(str, table.columns))
    row_number_columns = table.columns[find_row_number_columns(names, table)]
    return table.drop(columns=row_number_columns)


def read_table_columns(path: Path, headers: Collection[str]) -> pd.DataFrame:
    """Read a table, inferring numeric and boolean dtypes. Chromosomes and ids remain text."""
    if detect_file_type(path) is FileType.PARQUET:
        try:
            return pd.read_parquet(path)
        except ValueError as error:
            raise GpumethError(f"{path} is a truncated or corrupt Parquet file.") from error
    sheet = read_sample_sheet(path)
    if sheet.workbook:
        tabs = sheet.workbook.tabs
        scores = {name: _score_tab(tab.table, headers) for name, tab in tabs.items()}
        sheet = tabs[select_tab(path, scores)]
    columns = {
        name: text
        if normalize_column_name(str(name)) in (*headers, *_CHROMOSOME_HEADERS)
        else _convert_column(text, path)
        for name, text in sheet.table.items()
    }
    if all(column.dtype != "str" for column in columns.values()):
        if sheet.has_row_numbers:
            raise GpumethError(
                f"{path} has no column of ids: its unnamed first column may hold row numbers. "
                "If those are the ids, name that column sample_id."
            )
        # The ids are numeric, so they are taken from the first column.
        ids = sheet.table.iloc[:, 0] if sheet.row_labels is None else sheet.row_labels.rename("")
        columns = {ids.name: ids} | columns | {ids.name: ids}
    return pd.DataFrame(columns).reset_index(drop=True)


def _read_indexed_table(
    path_or_table: Path | pd.DataFrame, headers: Collection[str]
) -> pd.DataFrame:
    table = path_or_table
    if not isinstance(table, pd.DataFrame):
        table = read_table_columns(table, headers)
    return _drop_row_numbers(_index_by_ids(table, headers))


def read_sample_table(path_or_table: Path | pd.DataFrame) -> pd.DataFrame:
    """Index the table by sample id. Other id columns are dropped, as they are not covariates."""
    table = _read_indexed_table(path_or_table, SAMPLE_ID_HEADERS)
    names = [
        name for name in table.columns if normalize_column_name(str(name)) in SAMPLE_ID_HEADERS
    ]
    return table.drop(columns=names)


def get_numeric_rows(table: pd.DataFrame, ids: pd.Index, label: str) -> np.ndarray:
    """Return the rows of `ids` as floats. Raise `GpumethError` for missing or invalid values."""
    if table.index.has_duplicates:
        duplicate_ids = table.index[table.index.duplicated()]
        raise GpumethError(f"{label} has duplicate samples: {format_list(duplicate_ids)}.")
    if len(missing_ids := ids[~is_in(ids, table.index)]):
        raise GpumethError(
            f"{label} is for other samples: it is missing "
            f"{format_count(len(missing_ids), 'sample')}: {format_list(missing_ids)}. "
            "Recompute it, or select its samples with --where."
        )
    rows = table.loc[ids].apply(pd.to_numeric, errors="coerce").astype(float)
    if rows.shape[1] == 0:
        raise GpumethError(f"{label} has no numeric column.")
    if len(invalid_columns := rows.columns[~np.isfinite(rows).all()]):
        raise GpumethError(
            f"{label} has missing or non-numeric values in {format_list(invalid_columns)}. "
            "Every cell must be a number."
        )
    return rows.to_numpy()


def _join_unique(values: pd.Series) -> str:
    return ";".join(dict.fromkeys(values))


def read_annotation_table(path_or_table: Path | pd.DataFrame) -> pd.DataFrame:
    """Index the table by probe id. Duplicate rows are merged into semicolon-separated values."""
    table = _read_indexed_table(path_or_table, PROBE_ID_HEADERS)
    chromosome_columns = [
        name for name in table.columns if normalize_column_name(str(name)) in _CHROMOSOME_HEADERS
    ]
    table = table.rename(columns=dict.fromkeys(chromosome_columns[:1], "probe_chromosome"))
    if len(find_duplicates(table.index)):
        is_duplicate = table.index.duplicated(keep=False)
        text = table.apply(as_text)
        merged_rows = text[is_duplicate].groupby(level=0).agg(_join_unique)
        table = pd.concat([text[~is_duplicate], merged_rows])
    return table.rename_axis("probe_id")
