"""One committed state of a store."""

import hashlib
import json
import shlex
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpumeth.engine.serialization import SizedPlaceholder
from gpumeth.errors import GpumethError, format_list
from gpumeth.store.metadata import Layer, StoreMetadata, Vector, read_metadata
from gpumeth.store.phenotypes import join_phenotypes
from gpumeth.store.schema import DEFAULT_LAYER, PROBE, SAMPLE, STAGED_PREFIX
from gpumeth.store.shards import CorruptFileError, read_layer_values
from gpumeth.store.vectors import read_column, read_vector
from gpumeth.utils.type_inference import as_text


class Store:
    """A snapshot of the state that was committed when it was opened. It never locks or writes."""

    _skip_corrupt_columns = False

    def __init__(self, path: Path, *, skip_corrupt_columns: bool = False) -> None:
        """With `skip_corrupt_columns`, `read_axis` moves corrupt columns to `corrupt_columns`."""
        self.path, self._skip_corrupt_columns = path, skip_corrupt_columns
        self.metadata: StoreMetadata = read_metadata(self.path)
        while True:
            try:
                # Row i describes column i of every layer.
                self.samples = self.read_axis(SAMPLE)
                return
            except CorruptFileError:
                latest = read_metadata(self.path)
                if latest.commit == self.metadata.commit:
                    raise
                self.metadata = latest  # a concurrent writer has committed

    def get_worker_state(self) -> dict[str, Any]:
        public_state = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return public_state | {"samples": SizedPlaceholder(len(self.samples))}

    def read_axis(self, axis: str, columns: Collection[str] | None = None) -> pd.DataFrame:
        """Return the table of `axis`, indexed by id, with `columns` or by default all columns."""
        axis_vectors = {v.name: v for v in self.metadata.vectors if v.axis == axis}
        id_name, id_vector = f"{axis}_id", axis_vectors.pop(f"{axis}_id", None)
        arrays = {}
        for key in (key for key in axis_vectors if columns is None or key in columns):
            try:
                arrays[key] = read_column(self.path, axis_vectors[key])
            except CorruptFileError:
                if not self._skip_corrupt_columns or key == "import_status":
                    raise
                self.corrupt_columns.add(axis_vectors[key])
        return pd.DataFrame(arrays, self._read_ids(id_vector).rename(id_name))

    @cached_property
    def corrupt_columns(self) -> set[Vector]:
        return set()

    @cached_property
    def _checked_shards(self) -> dict[int, set[int]]:
        """The shards with verified labels, by layer label, so that each is checked only once."""
        return {}

    def _read_ids(self, vector: Vector | None) -> pd.Index:
        """Return the ids of an axis. They are cached, since a command reads them several times."""
        if vector is None:
            return pd.Index([], dtype="str")
        if self._id_cache.get(vector.axis, (None,))[0] != vector:
            ids = pd.Index(read_column(self.path, vector), dtype="str")
            self._id_cache[vector.axis] = vector, ids
        return self._id_cache[vector.axis][1]

    @cached_property
    def _id_cache(self) -> dict[str, tuple[Vector, pd.Index]]:
        return {}

    def read_imported_probe_mask(self) -> np.ndarray:
        """Return a mask of the probes that occur in any imported input."""
        return read_vector(self.path, self.metadata.get_vector(PROBE, "probe_imported"))

    @property
    def n_probes(self) -> int:
        return self.metadata.get_axis_length(PROBE)

    @property
    def layer_names(self) -> list[str]:
        return [name for name in self.metadata.layers if not name.startswith(STAGED_PREFIX)]

    @property
    def default_layer(self) -> str:
        return DEFAULT_LAYER if DEFAULT_LAYER in self.metadata.layers else "beta_raw"

    def get_sample_table(self) -> pd.DataFrame:
        """Return the sample table without staged columns, and with NaN for empty strings."""
        is_visible = [not name.startswith(STAGED_PREFIX) for name in self.samples.columns]
        table = self.samples.loc[:, is_visible]
        text_names = [str(name) for name, dtype in table.dtypes.items() if dtype.kind == "O"]
        masks = {name: table[name].array == "" for name in text_names}
        return table.assign(**{n: table[n].mask(mask) for n, mask in masks.items() if mask.any()})

    def get_coverage(self, name: str) -> np.ndarray:
        """Return a mask of the samples with values in layer `name`; all False if it is absent."""
        layer = self.metadata.layers.get(name)
        return layer.get_coverage(len(self.samples)) if layer else np.zeros(len(self.samples), bool)

    def compute_input_hash(self, layer: Layer) -> str:
        """Return a digest of the samples, sample columns and layers that `layer` depends on."""
        inputs = layer.provenance.get("inputs")
        return self.compute_digest(layer.get_coverage(len(self.samples)), inputs) if inputs else ""

    def compute_digest(self, sample_mask: np.ndarray, inputs: dict[str, Any]) -> str:
        """Hash the samples in `sample_mask`, and the columns and layers that `inputs` names."""
        names, table = inputs["columns"], self.samples[sample_mask]
        if names:
            table = join_phenotypes(self, table, " ".join(names))[0]
        parts = [table.index.tolist(), table.get("import_fingerprint", table.index).tolist()]
        # As text, since another sample's value can change a column's type.
        parts += [as_text(table[name]).tolist() if name in table else [] for name in names]
        parts.append([self._get_provenance_key(name) for name in inputs["layers"]])
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def _get_provenance_key(self, name: str) -> str:
        """Return a key for layer `name` that changes only if existing samples' values change."""
        layer = self.metadata.layers.get(name)
        if layer is None or "inputs" not in layer.provenance:
            return ""
        provenance = layer.provenance
        model = (
            provenance["correction"].get("model", layer.input_hash) if layer.is_corrected else ""
        )
        source_keys = list(map(self._get_provenance_key, provenance["inputs"]["layers"]))
        return json.dumps(
            [provenance["method"], provenance.get("options"), model, source_keys], sort_keys=True
        )

    def get_lineage(self, name: str) -> list[str]:
        """Return `name`, followed by the names of its direct and indirect input layers."""
        layer = self.metadata.layers.get(name)
        sources = layer.provenance.get("inputs", {}).get("layers", []) if layer else []
        return [name, *(ancestor for source in sources for ancestor in self.get_lineage(source))]

    def get_valid_layer(self, name: str) -> Layer:
        """Return layer `name`. Raise `GpumethError` if it is absent or stale."""
        if name not in self.layer_names:
            raise GpumethError(
                f"{self.path} has no layer {name!r}. It has: {format_list(self.layer_names, 20)}."
            )
        layer = self.metadata.layers[name]
        if self.compute_input_hash(layer) != layer.input_hash:
            raise GpumethError(
                f"Layer {name} of {self.path} is stale: the samples, columns or layers that it was "
                f"made from have changed. Rebuild it with `{self.format_rebuild_command(name)}`."
            )
        if layer.is_corrected:
            for source in layer.provenance.get("inputs", {}).get("layers", []):
                self.get_valid_layer(source)
        return layer

    def format_rebuild_command(self, name: str, *, missing_only: bool = False) -> str:
        """Return the command that rebuilds layer `name`, or with `missing_only` completes it."""
        provenance = self.metadata.layers[name].provenance
        command = provenance["command"]
        if missing_only:
            command = provenance.get("completing_command", command)
        arguments = shlex.split(command)
        is_append_only = missing_only and "--apply" in arguments
        if "correction" in provenance and "--overwrite" not in arguments and not is_append_only:
            command += " --overwrite"  # version 0.5 did not record it
        return command.replace("STORE", shlex.quote(str(self.path)), 1)

    def format_repair_hint(self, name: str) -> str:
        """Return the suggested fix for a missing or corrupt shard of layer `name`."""
        layer = self.metadata.layers[name]
        if "inputs" not in layer.provenance:
            return "Restore it from a backup."
        step = "correct" if layer.is_corrected else "normalize"
        command = shlex.join(["gpumeth", step, str(self.path), "--out", name, "--repair"])
        return f"`{command}` rebuilds it."

    def read_layer(
        self,
        name: str,
        columns: np.ndarray,
        rows: np.ndarray | None = None,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Return an array of `columns` by `rows`. Uncovered samples have the fill value."""
        layer = self.metadata.layers[name]
        if out is None:
            out = np.empty((len(columns), layer.length if rows is None else len(rows)), layer.dtype)
        self.fill_blocks(name, columns, rows, [out])
        return out

    def fill_blocks(
        self, name: str, columns: np.ndarray, rows: np.ndarray | None, blocks: Sequence[np.ndarray]
    ) -> None:
        """Read like `read_layer`, into arrays that are consecutive blocks of `rows`."""
        layer = self.metadata.layers[name]
        checked_shards = self._checked_shards.setdefault(layer.label, set())
        is_covered = self.get_coverage(name)[columns]
        read_layer_values(self.path, layer, columns, rows, is_covered, blocks, checked_shards)
