"""Detecting misplaced shards in layers that were written before shards had labels."""

import hashlib

import numpy as np

from gpumeth.store.reader import Store
from gpumeth.store.schema import IMPORTED_LAYERS
from gpumeth.store.shards import CorruptFileError, compute_checksum

# Other imported layers can be constant, and then equal shards are normal.
_NON_CONSTANT_LAYERS = ("meth", "unmeth", "beta_raw", "oob_meth", "oob_unmeth")


class UnlabelledShardChecker:
    """Compares values with `import_fingerprint`, and shards with each other."""

    def __init__(self, store: Store) -> None:
        self._store = store
        table = store.samples.reindex(columns=["import_fingerprint"], fill_value="")
        self._fingerprints = table["import_fingerprint"].to_numpy(object)
        # A merge can change the probes of `beta_raw`, but keeps signals only if it does not.
        self._is_merged = any(entry["action"] == "merge" for entry in store.metadata.history)

    def _get_expected_checksum(self, name: str, column: int) -> str | None:
        checksums = self._fingerprints[column].split("-")
        if len(checksums) == 2:
            return dict(zip(("meth", "unmeth"), checksums, strict=True)).get(name)
        return checksums[0] if name == "beta_raw" and not self._is_merged else None

    def check_shard(self, name: str, shard: int, columns: np.ndarray) -> str | None:
        """Raise for a wrong fingerprint. Return a hash of the shard if it should be unique."""
        layer = self._store.metadata.layers[name]
        if layer.label or (name in IMPORTED_LAYERS and name not in _NON_CONSTANT_LAYERS):
            return None
        path = self._store.path / layer.get_shard_key(shard)
        for column, values in zip(columns, self._store.read_layer(name, columns), strict=True):
            expected = self._get_expected_checksum(name, column)
            if expected and expected != f"{compute_checksum(values.view(np.uint8)):08x}":
                raise CorruptFileError(path, "has other values than were imported")
        return hashlib.sha256(path.read_bytes()).hexdigest()

    def are_duplicates(self, columns: np.ndarray, other_columns: np.ndarray) -> bool:
        """Return whether two shards hold the same imported values, and may therefore be equal."""
        return list(self._fingerprints[columns]) == list(self._fingerprints[other_columns])
