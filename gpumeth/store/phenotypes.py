"""GEO's characteristics: stored as one long table, and pivoted to typed columns on request."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

import pandas as pd

from gpumeth.errors import format_list
from gpumeth.store.recorded_sex import is_sex_column
from gpumeth.store.schema import CATEGORY_COLUMNS, PHENOTYPE, RESERVED_COLUMNS
from gpumeth.utils.identifiers import is_in
from gpumeth.utils.messages import get_logger
from gpumeth.utils.type_inference import (
    AMBIGUOUS_COMMA_PATTERN,
    as_text,
    infer_column_dtype,
    normalize_dates,
)

if TYPE_CHECKING:
    from gpumeth.store.reader import Store

log = get_logger(__name__)

KEY, VALUE = "phenotype_key", "phenotype_value"
MAX_PHENOTYPE_COLUMNS = 200


def read_phenotype_table(store: Store) -> pd.DataFrame:
    """Return the long table, indexed by sample id, with one row per sample and key."""
    return store.read_axis(PHENOTYPE).reindex(columns=[KEY, VALUE]).astype("str")


def normalize_phenotypes(by_sample: Mapping[str, dict[str, str]], series: str) -> None:
    """Convert the dates of `series` to ISO format in place, and warn about similar keys."""
    by_key: dict[str, dict[str, str]] = defaultdict(dict)
    for sample, phenotypes in by_sample.items():
        for key, value in phenotypes.items():
            by_key[key][sample] = value
    similar_keys = defaultdict(list)
    for key, values in by_key.items():
        similar_keys["".join(filter(str.isalnum, key.lower()))].append(key)
        fields = _split_date_fields(next(iter(values.values())))
        if any(field.isdigit() and len(field) == 4 for field in fields):
            dates = normalize_dates(pd.Series(values, dtype="str"), f"Key {key} of {series}")
            for sample, date in zip(values, dates, strict=True):
                by_sample[sample][key] = date
    for keys in (keys for keys in similar_keys.values() if len(keys) > 1):
        log.warning(
            f"{series} has the similar keys {format_list(map(repr, keys))}. They are not merged."
        )


def _split_date_fields(text: str) -> list[str]:
    return text.translate(str.maketrans("-./,", "    ")).split()


def _infer_phenotype_dtype(text: pd.Series, key: str) -> pd.Series:
    is_text = key in CATEGORY_COLUMNS or text.str.fullmatch(AMBIGUOUS_COMMA_PATTERN).any()
    column = text if is_text else infer_column_dtype(text, f"Phenotype {key}")
    return column.mask(text == "")


def join_phenotypes(
    store: Store,
    table: pd.DataFrame,
    required_columns: str = "",
    *,
    include_frequent: bool = False,
    include_sex: bool = False,
) -> tuple[pd.DataFrame, list[str]]:
    """Return `table` with phenotype columns added, and the names of those columns.

    Keys that occur in the text `required_columns` are always added. `include_frequent` adds the
    most frequent keys, and `include_sex` those that record sex. In a column that `table` already
    has, only missing values are filled.
    """
    if not any(vector.axis == PHENOTYPE for vector in store.metadata.vectors):
        return table, []
    rows = read_phenotype_table(store)
    rows = rows[is_in(rows.index, table.index)]
    key_counts = rows[KEY].value_counts(sort=False)
    keys = list(key_counts.sort_values(ascending=False, kind="stable").index)
    if include_frequent and not required_columns and len(keys) > MAX_PHENOTYPE_COLUMNS:
        log.warning(
            f"These samples have {len(keys):,} phenotype keys, of which the "
            f"{MAX_PHENOTYPE_COLUMNS} most frequent are shown. Choose fewer samples with --where, "
            "or export --layer phenotypes."
        )
    keys = [
        key
        for rank, key in enumerate(keys)
        if key in required_columns
        or (include_frequent and rank < MAX_PHENOTYPE_COLUMNS)
        or (include_sex and is_sex_column(key))
    ]
    if not keys:
        return table, []
    layers = store.metadata.layers.values()
    layer_columns = (name for layer in layers for name in layer.sample_columns)
    reserved_columns = {"sample_id", *RESERVED_COLUMNS, *layer_columns}
    columns = dict(table.items())
    names = []
    for key, values in rows[rows[KEY].isin(keys)].groupby(KEY, sort=False)[VALUE]:
        names.append(name := f"geo_{key!s}" if key in reserved_columns else str(key))
        text = values.reindex(table.index, fill_value="")
        if name in table:
            stored_text = as_text(table[name])
            text = stored_text.where(stored_text != "", text)
        columns[name] = _infer_phenotype_dtype(text, name)
    return pd.DataFrame(columns), names
