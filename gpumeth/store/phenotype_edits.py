"""Changes to the long table of GEO's characteristics."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from gpumeth.store.phenotypes import KEY, VALUE, read_phenotype_table
from gpumeth.store.redaction import Redactor, find_removed_ids
from gpumeth.store.schema import PHENOTYPE
from gpumeth.store.writer import StoreWriter
from gpumeth.utils.identifiers import is_in


def add_phenotypes(writer: StoreWriter, rows: pd.DataFrame) -> None:
    """Add `rows`, in the format of `read_phenotype_table`, replacing those of the same samples."""
    if len(rows):
        if removed_ids := find_removed_ids(writer, pd.concat([rows[KEY], rows[VALUE]])):
            rows = _redact_rows(rows, Redactor(writer, removed_ids))
        stored_rows = read_phenotype_table(writer)
        retained_rows = stored_rows[~is_in(stored_rows.index, rows.index)]
        writer.write_axis(PHENOTYPE, pd.concat([retained_rows, rows]))


def _redact_rows(rows: pd.DataFrame, redactor: Redactor) -> pd.DataFrame:
    redacted = rows.copy()
    if VALUE in rows:
        by_key = rows.groupby(KEY).indices if KEY in rows else {"": np.arange(len(rows))}
        values = rows[VALUE].to_numpy(object, copy=True)
        for key, indices in by_key.items():
            values[indices] = redactor.redact_column(rows[VALUE].iloc[indices].rename(str(key)))
        redacted[VALUE] = values
    if KEY in rows:
        new_keys = {key: redactor.redact_name(key) for key in rows[KEY].unique()}
        redacted[KEY] = rows[KEY].map(new_keys)
    return redacted


def erase_phenotypes(writer: StoreWriter, redactor: Redactor) -> None:
    """Delete the rows of the removed samples, and their ids from the other rows."""
    rows = writer.read_axis(PHENOTYPE)
    if not len(rows):
        return
    is_removed = rows.index.isin([*redactor.removed_ids, ""])
    if any(vector.axis == PHENOTYPE for vector in writer.corrupt_columns):
        # The axis keeps its length, so that the corrupt column can be restored from a backup.
        rows.loc[is_removed] = ""
        rows = rows.set_axis(rows.index.where(~is_removed, ""))
    else:
        rows = rows[~is_removed]
    writer.write_axis(PHENOTYPE, _redact_rows(rows, redactor))


def set_phenotypes(writer: StoreWriter, by_sample: Mapping[str, dict[str, str]]) -> None:
    rows = [(name, *pair) for name, pairs in by_sample.items() for pair in pairs.items()]
    table = pd.DataFrame(rows, columns=["sample_id", KEY, VALUE], dtype="str")
    add_phenotypes(writer, table.set_index("sample_id"))


def drop_phenotypes(writer: StoreWriter, ids: Collection[str], keys: Collection[str]) -> None:
    """Delete the rows whose sample is in `ids` and whose key is in `keys`."""
    stored_rows = read_phenotype_table(writer)
    is_dropped = stored_rows.index.isin(list(ids)) & stored_rows[KEY].isin(list(keys)).to_numpy()
    if is_dropped.any():
        writer.write_axis(PHENOTYPE, stored_rows[~is_dropped])
