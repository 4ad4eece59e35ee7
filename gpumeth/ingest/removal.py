"""`samples --remove`, and the propagation of removals by `merge`."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.ingest.duplicate_flags import flag_duplicate_arrays
from gpumeth.io.tables.id_lists import IdList
from gpumeth.methods.quality_control.driver import update_qc_status
from gpumeth.store.foreign_files import check_foreign_files
from gpumeth.store.reader import Store
from gpumeth.store.sample_removal import (
    filter_removed_ids,
    find_columns_to_remove,
    find_removed_id_references,
    has_different_fingerprint,
    inherit_removals,
    remove_samples,
)
from gpumeth.store.schema import DUPLICATE_OF, REMOVED
from gpumeth.store.shards import CorruptFileError
from gpumeth.store.writer import StoreWriter
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

_MAX_UNCONFIRMED_FRACTION = 0.25
_MAX_UNCONFIRMED_COUNT = 100


def _list_sample_ids(store: Store) -> pd.Index:
    return store.samples.index[store.samples["import_status"] != REMOVED]


def _get_confirmation_reason(store: Store, id_list: IdList, ids: pd.Index) -> str:
    """Return why erasing `ids` needs --yes, or an empty string if it does not."""
    sample_count = len(_list_sample_ids(store))
    max_count = min(_MAX_UNCONFIRMED_FRACTION * sample_count, _MAX_UNCONFIRMED_COUNT)
    reasons = [
        f"{path} has other columns ({format_list(names)}), which are ignored: every row is erased."
        for path, names in id_list.other_columns.items()
    ]
    if len(ids) > max(max_count, 1) or len(ids) == sample_count:
        reasons.append(
            f"The ids cover {len(ids):,} of the {sample_count:,} samples of {store.path}."
        )
    return " ".join(reasons) if len(ids) else ""


def _warn_about_duplicates(store: Store, ids: pd.Index) -> None:
    if DUPLICATE_OF not in store.samples:
        return
    original_ids = store.samples[DUPLICATE_OF]
    groups = original_ids.mask(original_ids == "", original_ids.index.to_series())
    if len(duplicate_ids := groups.index[groups.isin(groups[ids])].difference(ids)):
        log.warning(
            f"The values of an erased sample are also stored as {format_list(duplicate_ids)}, "
            "which will remain. Remove those ids too if they are the same participant."
        )


def preview_removal(store: Store, id_list: IdList) -> np.ndarray:
    """Return the columns that `erase_samples` would erase, and change nothing."""
    columns = find_columns_to_remove(store, id_list.ids)
    ids = store.samples.index[columns]
    check_foreign_files(store, list(ids))
    _warn_about_duplicates(store, ids)
    if reason := _get_confirmation_reason(store, id_list, ids):
        log.warning(f"{reason} The removal needs --yes.")
    return columns


def _update_derived_columns(writer: StoreWriter) -> None:
    if not writer.corrupt_columns:
        if DUPLICATE_OF in writer.samples:  # two copies of an erased sample are still duplicates
            flag_duplicate_arrays(writer)
        with suppress(CorruptFileError):  # corrupt annotation must not block an erasure
            update_qc_status(writer)


def erase_samples(writer: StoreWriter, id_list: IdList, *, is_confirmed: bool) -> list[str]:
    """Erase the listed samples and commit. Return the ids that were in the store."""
    ids = writer.samples.index[find_columns_to_remove(writer, id_list.ids)]
    if not is_confirmed and (reason := _get_confirmation_reason(writer, id_list, ids)):
        raise GpumethError(
            f"Nothing was erased. {reason} --remove would permanently erase {format_list(ids)}. "
            "List them with --dry-run, and add --yes if all of them should be erased."
        )
    _warn_about_duplicates(writer, ids)
    if earlier_ids := filter_removed_ids(writer, id_list.ids):
        log.info(f"Already erased: {format_list(sorted(earlier_ids))}.")
    remove_samples(writer, id_list.ids, _update_derived_columns)
    return list(ids)


def propagate_removals(writer: StoreWriter, sources: Sequence[Store]) -> None:
    """Erase from a merged store the samples erased from `sources`, and block their reimport."""
    erased_ids: dict[str, Store] = {}
    fingerprints = writer.samples.get("import_fingerprint", pd.Series())
    for source in sources:
        for sample_id in sorted(filter_removed_ids(source, writer.samples.index)):
            if has_different_fingerprint(source, sample_id, fingerprints.get(sample_id, "")):
                raise GpumethError(
                    f"{sample_id} was erased from {source.path}, and {writer.path} has different "
                    "values under that id. If both are one participant, run `gpumeth samples "
                    f"{writer.path} --remove {sample_id}`. Otherwise import that sample again with "
                    "--prefix, and merge into a new store."
                )
            erased_ids[sample_id] = source
    if erased_ids:
        remove_samples(writer, list(erased_ids), _update_derived_columns)
    for sample_id, source in erased_ids.items():
        log.warning(
            f"Erased {sample_id} from {writer.path}, because it was erased from {source.path}."
        )
    hash_count = len(writer.metadata.removed_id_hashes)
    for source in sources:
        inherit_removals(writer, source)
    has_new_hashes = writer.metadata.commit and len(writer.metadata.removed_id_hashes) > hash_count
    if has_new_hashes and (referenced_ids := find_removed_id_references(writer)):
        remove_samples(writer, list(referenced_ids), _update_derived_columns)
    for source in sources:
        if skipped_ids := sorted(filter_removed_ids(writer, source.samples.index)):
            log.warning(
                f"Skipping {format_count(len(skipped_ids), 'erased sample')} that {source.path} "
                f"still holds: {format_list(skipped_ids, len(skipped_ids))}."
            )
