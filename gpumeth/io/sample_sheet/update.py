"""Writing of a sample sheet's values to the sample table, as numbers or text."""

import re
from collections import defaultdict
from collections.abc import Collection

import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.io.delimited import normalize_column_name
from gpumeth.io.sample_sheet.reader import CATEGORY_HEADERS, SampleSheet
from gpumeth.store.phenotype_edits import drop_phenotypes
from gpumeth.store.phenotypes import KEY, read_phenotype_table
from gpumeth.store.qc_status import (
    has_qc_results,
    invalidate_qc_status,
    is_qc_column,
    rename_conflicting_qc_columns,
)
from gpumeth.store.schema import (
    CATEGORY_COLUMNS,
    NORMALIZATION_COLUMNS,
    RESERVED_COLUMNS,
    STAGED_PREFIX,
)
from gpumeth.store.sheet_updates import REPLACED_VALUES, ReplacedValues
from gpumeth.store.writer import StoreWriter
from gpumeth.utils.messages import get_logger
from gpumeth.utils.type_inference import (
    as_text,
    convert_numeric_column,
    is_id_column,
    is_id_name,
    normalize_dates,
)

log = get_logger(__name__)

_CATEGORY_NAMES = {name for names in CATEGORY_HEADERS.values() for name in names}


def _normalize_header(name: str) -> str:
    """Drop case and word separators, but not what tells CD4+ from CD4- or 1.5 from 15."""
    name = re.sub(r"(?<=\d)[\s._-]+(?=\d)", "|", name.casefold())
    return re.sub(r"[\s._:/()\[\]]|(?<=\w)-(?=\w)", "", name)


def _find_stored_names(sheet: SampleSheet, stored_names: Collection[str]) -> dict[str, str]:
    """Map each header such as `Case` or `cell.type` to the stored column that it matches."""
    names_by_key = defaultdict(list)
    for name in stored_names:
        if name not in sheet.table:
            names_by_key[_normalize_header(name)].append(name)
    result: dict[str, str] = {}
    for header in (header for header in sheet.table.columns if header not in stored_names):
        candidates = names_by_key.get(_normalize_header(header), [])
        if len(candidates) > 1 or set(candidates) & set(result.values()):
            raise GpumethError(
                f"Column {header} of {sheet.name} is ambiguous: the store has "
                f"{format_list(candidates)}. Spell the header exactly like the column that it sets."
            )
        if candidates:
            log.info(f"Column {header} of {sheet.name} sets the column {candidates[0]}.")
            result[header] = candidates[0]
    return result


def _select_columns_to_store(
    sheet: SampleSheet, writer: StoreWriter, matched_lines: pd.Series
) -> dict[str, pd.Series]:
    """Return the text of each column for all lines of the sheet, by its name in the store."""
    table = sheet.table.loc[matched_lines.to_numpy()]
    layers = writer.metadata.layers.values()
    reserved_names = {
        "sample_id",
        *RESERVED_COLUMNS,
        *(name for layer in layers for name in layer.sample_columns),
    }
    reserved_names |= {REPLACED_VALUES, *filter(is_qc_column, table.columns)}
    phenotype_names = read_phenotype_table(writer)[KEY].unique()
    user_names = {*writer.samples.columns, *phenotype_names} - reserved_names
    stored_names = _find_stored_names(sheet, sorted(user_names - {*CATEGORY_COLUMNS}))
    is_exported = "import_status" in table  # an edited copy of this or another store's sample table
    if is_exported:
        steps = [
            name.removesuffix("_undetected") for name in table.columns if "_undetected" in name
        ]
        reserved_names |= {f"{step}_{name}" for step in steps for name in NORMALIZATION_COLUMNS}
    columns = {}
    for name, text in table.items():
        name = str(name)
        repeats_ids = name == "sample_id" and (text.to_numpy() == matched_lines.index).all()
        is_reserved = has_qc_results(table) if is_qc_column(name) else name in reserved_names
        if repeats_ids or (is_exported and is_reserved):
            continue
        text = sheet.table[name].str.normalize("NFC")  # macOS may write accents separately
        if is_id_name(name) and text.str.fullmatch(r"|\d+\.0").all():
            text = text.str.removesuffix(".0")  # how pandas writes integers if one is missing
        if normalize_column_name(name) not in _CATEGORY_NAMES:
            text = normalize_dates(text, f"Column {name} of {sheet.name}")
        if name in reserved_names or name.startswith(STAGED_PREFIX):
            log.warning(f"Column {name} is reserved; that of {sheet.name} is now sheet_{name}.")
            name = f"sheet_{name}"
        columns[stored_names.get(name, name)] = text
    for name in CATEGORY_COLUMNS:
        if (category := sheet.find_category_column(name)) is not None:
            columns[name] = category
    return columns


def _is_text_column(name: str, sheet_text: pd.Series, stored: pd.Series | None) -> bool:
    """Return whether the column holds categories or ids, which must not be converted to numbers.

    `stored` counts only if it is text, since stored numbers have lost their formatting.
    """
    if normalize_column_name(name) in _CATEGORY_NAMES or is_id_column(sheet_text.rename(name)):
        return True
    return stored is not None and stored.dtype == "str" and is_id_column(stored)


def apply_sheet(
    writer: StoreWriter, sheet: SampleSheet, matched_lines: pd.Series, *, is_update: bool = False
) -> None:
    """Write the `matched_lines` from `match_sheet_rows`. Unlisted samples keep their values.

    Unless `is_update`, a cell is ignored if it still has a value that an update has replaced.
    """
    rows = writer.samples.index.get_indexer(matched_lines.index)
    if any(map(is_qc_column, sheet.table.columns)):
        writer.samples = rename_conflicting_qc_columns(writer.samples)
    change_messages, preserved_messages = [], []
    columns = dict(writer.samples.items())
    replaced_values = ReplacedValues(writer, rows)
    sheet_columns = _select_columns_to_store(sheet, writer, matched_lines)
    for name, sheet_text in sheet_columns.items():
        empty_column = pd.Series("", writer.samples.index, dtype="str")
        old_column = as_text(writer.samples[name]) if name in writer.samples else empty_column
        old_text = old_column.iloc[rows]
        new_text = sheet_text.loc[matched_lines.to_numpy()].set_axis(old_text.index)
        if name in ("slide", "position"):
            # Keep the value from the file name if the cell is empty or a spreadsheet rounded it.
            new_text = new_text.mask(new_text.str.fullmatch(r"|\d[.,]\d+[eE]\+?\d+"), old_text)
        if is_update:
            replaced_values.record_update(name, old_text, new_text)
        elif (is_replaced := replaced_values.record_import(name, new_text)).any():
            new_text = new_text.mask(is_replaced, old_text)
            preserved_messages.append(f"{format_count(int(is_replaced.sum()), 'value')} of {name}")
        text = old_column.to_numpy(object, copy=True)
        text[rows] = new_text.to_numpy(object)
        new_column = pd.Series(text, old_column.index, dtype="str")
        if not _is_text_column(name, sheet_text, writer.samples.get(name)):
            new_column = convert_numeric_column(new_column, f"Column {name} of {sheet.name}")
        if changed_count := int(((old_column != "") & (old_column != as_text(new_column))).sum()):
            change_messages.append(f"{format_count(changed_count, 'value')} of {name}")
        columns[name] = new_column
    previous_samples, writer.samples = writer.samples, pd.DataFrame(columns)
    replaced_values.save()
    invalidate_qc_status(writer, previous_samples)
    drop_phenotypes(writer, matched_lines.index, {*sheet.table.columns, *sheet_columns})
    if change_messages:
        log.warning(f"{sheet.name} changes {format_list(change_messages)}.")
    if preserved_messages:
        log.info(
            f"Keeping {format_list(preserved_messages)} from `samples --update`, not from "
            f"{sheet.name}."
        )
