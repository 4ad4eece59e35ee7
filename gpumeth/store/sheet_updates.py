"""The sample values that `samples --update` has replaced, so a rerun does not restore them."""

import hashlib
from functools import cache

import numpy as np
import pandas as pd

from gpumeth.store.writer import StoreWriter
from gpumeth.utils.type_inference import as_text, is_id_name, parse_numbers

# A sample column of `<digest of column name>:<digest of value>` pairs, separated by spaces.
REPLACED_VALUES = "import_replaced_values"


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def _compute_value_digests(name: str, text: pd.Series) -> list[str]:
    """Hash `text` so that 22.50 equals 22.5, since the stored type depends on other samples."""
    if not is_id_name(name):
        numbers = parse_numbers(text)
        text = text.mask(numbers.notna(), as_text(numbers))
    return list(map(cache(_compute_digest), text))


class ReplacedValues:
    """Digests of the imported values that updates have replaced, for the samples at `rows`."""

    def __init__(self, writer: StoreWriter, rows: np.ndarray) -> None:
        self._writer, self._rows = writer, rows
        stored_column = writer.samples.get(REPLACED_VALUES, pd.Series("", writer.samples.index))
        self._digests = [
            dict(pair.split(":") for pair in text.split()) for text in stored_column.iloc[rows]
        ]

    def record_update(self, name: str, old_text: pd.Series, new_text: pd.Series) -> None:
        """Record `old_text` where it changes, unless an earlier update has changed it."""
        key = _compute_digest(name)
        old, new = (_compute_value_digests(name, text) for text in (old_text, new_text))
        for digests, old_digest, new_digest in zip(self._digests, old, new, strict=True):
            if digests.setdefault(key, old_digest) == new_digest:
                del digests[key]

    def record_import(self, name: str, new_text: pd.Series) -> np.ndarray:
        """Return where `new_text` is a replaced value. Elsewhere it supersedes any update."""
        key = _compute_digest(name)
        is_replaced = np.zeros(len(new_text), bool)
        if any(key in digests for digests in self._digests):
            for index, digest in enumerate(_compute_value_digests(name, new_text)):
                is_replaced[index] = self._digests[index].get(key) == digest
                if not is_replaced[index]:
                    self._digests[index].pop(key, None)
        return is_replaced

    def save(self) -> None:
        texts = [" ".join(map(":".join, digests.items())) for digests in self._digests]
        if any(texts) or REPLACED_VALUES in self._writer.samples:
            self._writer.set_column_values(REPLACED_VALUES, self._rows, np.array(texts, object))
