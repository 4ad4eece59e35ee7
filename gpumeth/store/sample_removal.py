"""Excluding samples from analyses, and erasing those of a participant who has withdrawn."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_list
from gpumeth.store import series_log
from gpumeth.store.erasure import erase_removed_data
from gpumeth.store.foreign_files import check_foreign_files
from gpumeth.store.id_matching import hash_id
from gpumeth.store.metadata import StoreMetadata, mask_to_ranges
from gpumeth.store.phenotype_edits import erase_phenotypes
from gpumeth.store.phenotypes import read_phenotype_table
from gpumeth.store.reader import Store
from gpumeth.store.redaction import (
    Redactor,
    find_removed_ids,
    list_new_texts,
    redact_names,
    redact_samples_and_provenance,
)
from gpumeth.store.schema import REMOVED, SAMPLE_ACCESSION
from gpumeth.store.writer import StoreWriter, get_fill_value


def _get_accession(sample_id: str) -> str:
    """Return GSM1 for GSM1_2001_R01C01, the name of its IDAT files, and other ids unchanged."""
    match = re.match(f"{SAMPLE_ACCESSION}(?=_)", sample_id)
    return match[0] if match else sample_id


def filter_removed_ids(store: Store, ids: Iterable[str]) -> set[str]:
    """Return those of `ids` that were removed, which the store identifies by their hashes."""
    hashes = set(store.metadata.removed_id_hashes)
    return {
        name
        for name in (ids if hashes else ())
        if {hash_id(name), hash_id(_get_accession(name))} & hashes
        and name not in store.samples.index
    }


def has_different_fingerprint(store: Store, sample_id: str, fingerprint: str) -> bool:
    """Return whether the `sample_id` that was removed from `store` had another fingerprint."""
    recorded_hash = store.metadata.removed_fingerprints.get(hash_id(sample_id))
    return bool(recorded_hash and fingerprint) and recorded_hash != hash_id(fingerprint)


def inherit_removals(writer: StoreWriter, source: Store) -> None:
    """Make `writer` skip the ids that were removed from `source`."""
    metadata, inherited = writer.metadata, source.metadata
    writer.update_metadata(
        removed_id_hashes=sorted({*metadata.removed_id_hashes, *inherited.removed_id_hashes}),
        removed_fingerprints=inherited.removed_fingerprints | metadata.removed_fingerprints,
    )


def find_removed_id_references(store: Store) -> set[str]:
    """Return the removed ids that the store's columns, phenotypes or provenance still mention."""
    texts = list_new_texts(store, StoreMetadata(), pd.DataFrame())
    return find_removed_ids(store, [*texts, *read_phenotype_table(store).to_numpy().ravel()])


def find_sample_columns(store: Store, ids: Sequence[str]) -> np.ndarray:
    columns = store.samples.index.get_indexer(pd.Index(ids))
    if (columns < 0).any():
        raise GpumethError(
            f"{store.path} has no sample {format_list(np.array(ids)[columns < 0])}, so nothing was "
            f"done. Its ids look like: {format_list(store.samples.index, 3)}."
        )
    return np.unique(columns)


def set_excluded(writer: StoreWriter, ids: Sequence[str], excluded: bool) -> None:
    columns = find_sample_columns(writer, ids)
    writer.set_column_values("excluded", columns, excluded)
    writer.append_history("exclude" if excluded else "include", samples=len(columns))


def find_columns_to_remove(store: Store, ids: Sequence[str]) -> np.ndarray:
    """Return the columns of `ids`, except those that are already removed. Unknown ids raise."""
    removed_ids = filter_removed_ids(store, ids)
    columns = find_sample_columns(store, [name for name in ids if name not in removed_ids])
    return columns[store.samples["import_status"].to_numpy()[columns] != REMOVED]


def _record_hashes(writer: StoreWriter, columns: np.ndarray) -> None:
    rows, ids = writer.samples.iloc[columns], writer.samples.index
    remaining_accessions = set(map(_get_accession, ids.delete(columns)))
    accessions = set(map(_get_accession, rows.index)) - remaining_accessions
    id_hashes = map(hash_id, {*rows.index, *accessions})
    fingerprints = rows.get("import_fingerprint", pd.Series()).items()
    hashes = {hash_id(str(name)): hash_id(value) for name, value in fingerprints if value}
    writer.update_metadata(
        removed_id_hashes=sorted({*writer.metadata.removed_id_hashes, *id_hashes}),
        removed_fingerprints=writer.metadata.removed_fingerprints | hashes,
    )


def _clear_columns(writer: StoreWriter, columns: np.ndarray) -> None:
    ids = writer.samples.index.to_numpy(object, copy=True)
    ids[columns] = [f"{REMOVED}-{column}" for column in columns]
    writer.samples = writer.samples.set_axis(pd.Index(ids, name="sample_id", dtype="str"))
    # Earlier removals too, in case a sample column has been restored from a backup.
    rows = np.union1d(columns, np.flatnonzero(writer.samples["import_status"] == REMOVED))
    for name, values in writer.samples.items():
        writer.set_column_values(str(name), rows, get_fill_value(values))
    writer.set_column_values("import_status", rows, REMOVED)
    for name, layer in writer.metadata.layers.items():
        is_covered = writer.get_coverage(name)
        is_covered[columns] = False
        cleared_layer = replace(layer, covered_ranges=mask_to_ranges(is_covered))
        writer.update_metadata(layers=writer.metadata.layers | {name: cleared_layer})


def remove_samples(
    writer: StoreWriter, ids: Sequence[str], before_commit: Callable[[StoreWriter], None]
) -> None:
    """Erase `ids` and commit, leaving an empty column for each. They may be removed already."""
    columns = find_columns_to_remove(writer, ids)
    removed_ids = {*writer.samples.index[columns], *filter_removed_ids(writer, ids)}
    disposable_files = check_foreign_files(writer, removed_ids)
    redactor = Redactor(writer, removed_ids)
    _record_hashes(writer, columns)
    with writer.preserve_layer_validity():
        erase_phenotypes(writer, redactor)
        _clear_columns(writer, columns)
        redact_samples_and_provenance(writer, redactor)
        redact_names(writer, redactor)
    if len(columns):
        writer.update_metadata(columns_to_erase=columns.tolist())
        writer.append_history("remove", samples=len(columns))
    before_commit(writer)
    # Before the commit, because the writer that resumes an erasure does not know the ids.
    for path in disposable_files:
        writer.delete_path(path)
    series_log.erase_accessions(writer.path, partial(filter_removed_ids, writer))
    writer.commit()
    erase_removed_data(writer)
