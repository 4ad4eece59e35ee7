"""Detection of arrays that are stored twice under different ids, by their values.

A sketch holds one checksum for each of several small, fixed groups of probes. Two copies of an
array share most checksums even if one has lost probes or precision; distinct arrays share none.
"""

import numpy as np
import pandas as pd

from gpumeth.errors import format_count, format_list
from gpumeth.io.sample_source import BETAS, SampleSource
from gpumeth.store.schema import DUPLICATE_OF, OK
from gpumeth.store.shards import compute_checksum
from gpumeth.store.writer import StoreWriter
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

_GROUP_COUNT, _MIN_MATCHING_GROUPS = 16, 2
# Replicate scans agree in a beta's first two decimals at up to 40% of probes, but rarely in a
# signal.
_BETAS_PER_GROUP, _SIGNALS_PER_GROUP = 16, 3
_NULL_CHECKSUM = "0" * 8


def compute_sketch(source: SampleSource, rows: dict[str, np.ndarray]) -> str:
    is_betas = source.data_type == BETAS
    layers = [rows["beta_raw"]] if is_betas else [rows["meth"], rows["unmeth"]]
    probe_count = _GROUP_COUNT * (_BETAS_PER_GROUP if is_betas else _SIGNALS_PER_GROUP)
    if len(layers[0]) < probe_count:
        return ""
    stride_indices = np.arange(probe_count) * len(layers[0]) // probe_count
    probe_indices = stride_indices.reshape(-1, _GROUP_COUNT).T
    values = np.concatenate([layer[probe_indices] for layer in layers], axis=1).astype(np.float64)
    # Offset the bin edges from the values to which submitters round.
    levels = np.floor(values * 100 + 0.0505) if is_betas else np.floor(values + 0.505)
    sorted_levels = np.sort(levels)
    distinct_counts = 1 + (sorted_levels[:, 1:] != sorted_levels[:, :-1]).sum(axis=1)
    is_usable = np.isfinite(levels).all(axis=1) & (2 * distinct_counts > levels.shape[1])
    integer_levels = np.where(is_usable[:, None], levels, 0).astype("<i8")
    checksums = np.array(list(map(compute_checksum, map(np.ndarray.tobytes, integer_levels))))
    return (checksums * is_usable).astype(">u4").tobytes().hex()


def _find_first_occurrences(values: np.ndarray | pd.Series) -> np.ndarray:
    """Return the index of the first occurrence of each of `values`."""
    codes, unique_values = pd.factorize(values)
    first_indices = np.empty(len(unique_values), np.int64)
    first_indices[codes[::-1]] = np.arange(len(codes))[::-1]
    return first_indices[codes]


def flag_duplicate_arrays(writer: StoreWriter) -> None:
    """Set `import_duplicate_of` of each duplicate to the id of the earlier sample."""
    table = writer.samples.reindex(columns=["import_fingerprint", "import_sketch", DUPLICATE_OF])
    columns = np.flatnonzero(writer.samples["import_status"] == OK)
    table = table.iloc[columns].astype("str").fillna("")
    row_indices = np.arange(len(table))
    sketches = table["import_sketch"].replace("", _NULL_CHECKSUM * _GROUP_COUNT)
    checksums = np.frombuffer(bytes.fromhex("".join(sketches.tolist())), np.uint32)
    groups = checksums.reshape(-1, _GROUP_COUNT).T
    votes = np.sort(
        [np.where(group > 0, _find_first_occurrences(group), row_indices) for group in groups],
        axis=0,
    )
    has_quorum = votes[_MIN_MATCHING_GROUPS - 1 :] == votes[: 1 - _MIN_MATCHING_GROUPS]
    candidates = np.where(has_quorum, votes[_MIN_MATCHING_GROUPS - 1 :], row_indices)
    first_indices = candidates.min(axis=0, initial=len(row_indices))
    first_indices = np.minimum(first_indices, _find_first_occurrences(table["import_fingerprint"]))
    duplicate_rows = np.flatnonzero(
        (first_indices < row_indices) & (table[DUPLICATE_OF] == "").to_numpy()
    )
    if len(duplicate_rows):
        original_ids = table.index[first_indices[duplicate_rows]]
        writer.set_column_values(
            DUPLICATE_OF, columns[duplicate_rows], original_ids.to_numpy(object)
        )
        pairs = map("{} = {}".format, table.index[duplicate_rows], original_ids)
        log.warning(
            f"{format_count(len(duplicate_rows), 'sample')} with the values of an earlier one: "
            f"{format_list(pairs)}. "
            f'--where "{DUPLICATE_OF} is None" excludes them.'
        )
