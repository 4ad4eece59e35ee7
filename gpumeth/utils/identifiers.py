"""Operations on large id indexes, for which pandas would create a Python object per id."""

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

_MAX_PANDAS_LENGTH = 2000


def is_in(ids: pd.Index, other_ids: pd.Index) -> np.ndarray:
    if ids.dtype == other_ids.dtype == "str":
        return np.array(compute.is_in(pa.array(ids), pa.array(other_ids)))
    return other_ids.unique().get_indexer(ids) >= 0


def find_indices(ids: pd.Index, query_ids: pd.Index) -> np.ndarray:
    """Return the index in `ids` of each of `query_ids`, or -1 if it is absent.

    Faster than `ids.get_indexer` when `query_ids` is much shorter than `ids`.
    """
    matched_indices = np.flatnonzero(is_in(ids, query_ids))
    return np.append(matched_indices, -1)[ids[matched_indices].get_indexer(query_ids)]


def _hash_text(text: pa.Array) -> np.ndarray:
    from gpumeth_kernels.text_hashes import hash_strings

    _, offset_buffer, content = text.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(text) + 1, 8 * text.offset)
    return hash_strings(np.frombuffer(memoryview(content).toreadonly(), np.uint8), offsets.copy())


def find_duplicates(ids: pd.Index) -> pd.Index:
    """Return the ids that occur more than once."""
    # For 900,000 ids, sorting hashes takes 53 ms, and Arrow's `value_counts` 570 ms.
    if ids.dtype == "str" and len(ids) > _MAX_PANDAS_LENGTH:
        hashes = np.concatenate(list(map(_hash_text, pa.chunked_array(pa.array(ids)).chunks)))
        sorted_hashes = np.sort(hashes)
        duplicate_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
        if not len(duplicate_hashes):
            return ids[:0]
        ids = ids[pd.Index(hashes, copy=False).isin(duplicate_hashes)]
    return ids[ids.duplicated()].unique()


def may_contain(text: pa.Array | pa.ChunkedArray, characters: bytes) -> bool:
    """Return False only if no value of `text` contains any of `characters`."""
    contents = (bytes(chunk.buffers()[2] or b"") for chunk in pa.chunked_array(text).chunks)
    return any(character in content for content in contents for character in characters)


def as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Return consecutive `indices` as a slice, with which indexing makes no copy."""
    is_consecutive = len(indices) > 0 and (np.diff(indices) == 1).all()
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_consecutive else indices
