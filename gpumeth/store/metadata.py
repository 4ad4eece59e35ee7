"""The root `zarr.json`, which defines the committed state of a store.

It contains the consolidated metadata of every array, so replacing this one file commits a state
atomically for both gpumeth and xarray. docs/reference/store-format.md describes the format.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from gpumeth.errors import GpumethError
from gpumeth.store.schema import SAMPLE, STAGED_PREFIX
from gpumeth.utils.json_objects import JsonObject

FORMAT_VERSION = 2
METADATA_FILE = "zarr.json"
# Optional fields have a root attribute of their own. Releases that do not know them reject unknown
# fields under "gpumeth", but ignore this attribute, and drop it when they commit.
_EXTENSIONS_KEY = "gpumeth_extensions"

# Zarr has three standard chunk key encodings, which serve as slots: a new version of an array is
# written to the next slot, and becomes visible when the committed metadata refers to it.
_SLOT_KEY_ENCODINGS = (("default", "/"), ("default", "."), ("v2", "/"))
_SLOT_NAME_PATTERNS = (re.compile(r"c"), re.compile(r"c(\.\d+)+"), re.compile(r"\d+"))
_BYTES_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}
_CHECKSUM_CODEC = {"name": "crc32c"}
BLOSC_CONFIG: dict[str, Any] = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle", "blocksize": 0}
_FILL_VALUES = {"string": "", "bool": False, "float32": "NaN", "float64": "NaN"}


def get_next_slot(slot: int) -> int:
    return (slot + 1) % len(_SLOT_KEY_ENCODINGS)


def find_slot(entry_name: str) -> int | None:
    """Return the slot of an entry in an array's directory, or None if it is not a chunk."""
    patterns = enumerate(_SLOT_NAME_PATTERNS)
    return next((slot for slot, pattern in patterns if pattern.fullmatch(entry_name)), None)


@dataclass(frozen=True, kw_only=True)
class StoredArray(JsonObject):
    key: str  # the name of its directory and of its xarray variable
    axis: str
    length: int
    dtype: str
    slot: int = 0

    JSON_KEYS: ClassVar = {
        "key": "key",
        "axis": "axis",
        "length": "length",
        "dtype": "dtype",
        "slot": "slot",
    }

    def _get_chunk_key(self, *indices: int) -> str:
        encoding, separator = _SLOT_KEY_ENCODINGS[self.slot]
        prefix = ["c"] if encoding == "default" else []
        return f"{self.key}/{separator.join([*prefix, *map(str, indices)])}"

    def _build_zarr_metadata(
        self,
        sizes: dict[str, int],
        chunk_shape: list[int],
        codecs: list[Any],
        attributes: dict[str, Any],
    ) -> dict[str, Any]:
        encoding, separator = _SLOT_KEY_ENCODINGS[self.slot]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": list(sizes.values()),
            "dimension_names": list(sizes),
            "data_type": self.dtype,
            "fill_value": _FILL_VALUES.get(self.dtype, 0),
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
            "chunk_key_encoding": {"name": encoding, "configuration": {"separator": separator}},
            "codecs": codecs,
            "attributes": attributes,
        }


@dataclass(frozen=True, kw_only=True)
class Vector(StoredArray):
    """The ids of an axis, or one column along it, stored as a single chunk."""

    name: str
    checksum: int

    JSON_KEYS: ClassVar = {**StoredArray.JSON_KEYS, "name": "name", "checksum": "checksum"}

    @property
    def chunk_key(self) -> str:
        return self._get_chunk_key(0)

    def to_zarr_metadata(self) -> dict[str, Any]:
        codec = (
            {"name": "vlen-utf8", "configuration": {}} if self.dtype == "string" else _BYTES_CODEC
        )
        chunk_shape = [max(self.length, 1)]
        return self._build_zarr_metadata(
            {self.axis: self.length}, chunk_shape, [codec, _CHECKSUM_CODEC], {}
        )


@dataclass(frozen=True, kw_only=True)
class Layer(StoredArray):
    """A matrix of probes by samples. One shard file holds all probes of `shard_width` samples."""

    shard_width: int
    chunk_height: int
    compressed: bool = False
    covered_ranges: list[list[int]] = field(default_factory=list)  # [start, stop) runs of samples
    provenance: dict[str, Any] = field(default_factory=dict)
    sample_columns: list[str] = field(default_factory=list)  # its columns in the sample table
    input_hash: str = ""
    label: int = 0  # identifies this version of the layer in its shards; 0 if they have no labels

    JSON_KEYS: ClassVar = {
        **StoredArray.JSON_KEYS,
        "width": "shard_width",
        "chunk_height": "chunk_height",
        "compressed": "compressed",
        "covers": "covered_ranges",
        "provenance": "provenance",
        "sample_columns": "sample_columns",
        "input_hash": "input_hash",
        "label": "label",
    }

    @property
    def chunks_per_shard(self) -> int:
        return -(-self.length // self.chunk_height)

    @property
    def fill_value(self) -> float:
        return np.nan if self.dtype.startswith("float") else 0

    @property
    def is_corrected(self) -> bool:
        """Whether each sample's values depend on the other samples."""
        return "correction" in self.provenance

    def get_shard_key(self, shard: int) -> str:
        return self._get_chunk_key(0, shard)

    def get_coverage(self, n_samples: int) -> np.ndarray:
        mask = np.zeros(n_samples, bool)
        for start, stop in self.covered_ranges:
            mask[start:stop] = True
        return mask

    def get_shard_coverage(self, shard: int) -> np.ndarray:
        """Return a mask of the covered samples among the `shard_width` samples of `shard`."""
        return self.get_coverage((shard + 1) * self.shard_width)[-self.shard_width :]

    def to_zarr_metadata(self, n_samples: int) -> dict[str, Any]:
        transpose_codec = {"name": "transpose", "configuration": {"order": [1, 0]}}
        blosc = BLOSC_CONFIG | {"typesize": np.dtype(self.dtype).itemsize}
        compression_codecs = [{"name": "blosc", "configuration": blosc}] if self.compressed else []
        sharding = {
            "chunk_shape": [self.chunk_height, self.shard_width],
            "codecs": [transpose_codec, _BYTES_CODEC, *compression_codecs, _CHECKSUM_CODEC],
            "index_codecs": [_BYTES_CODEC, _CHECKSUM_CODEC],
            "index_location": "end",
        }
        return self._build_zarr_metadata(
            {self.axis: self.length, SAMPLE: n_samples},
            [self.chunks_per_shard * self.chunk_height, self.shard_width],
            [{"name": "sharding_indexed", "configuration": sharding}],
            self.provenance,
        )


def mask_to_ranges(mask: np.ndarray) -> list[list[int]]:
    """Return the [start, stop) runs of `mask`. This is the inverse of `Layer.get_coverage`."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


@dataclass(frozen=True, kw_only=True)
class StoreMetadata(JsonObject):
    format: int = FORMAT_VERSION
    commit: int = 0
    platform: str = ""
    genome: str = ""
    manifest: dict[str, str] = field(default_factory=dict)  # its file name and SHA-256
    shard_samples: int = 0  # 0 derives the shard width from the probe count
    compress: bool = False
    n_samples: int = 0
    settled_sample_count: int = 0  # the sample count at the last commit with no pending import
    layers: dict[str, Layer] = field(default_factory=dict)
    vectors: list[Vector] = field(default_factory=list)
    removed_id_hashes: list[str] = field(default_factory=list)  # hashes of removed samples' ids
    # For each of those hashes, a hash of the sample's `import_fingerprint`.
    removed_fingerprints: dict[str, str] = field(default_factory=dict)
    columns_to_erase: list[int] = field(default_factory=list)  # removed, but possibly still on disk
    history: list[dict[str, Any]] = field(default_factory=list)

    JSON_KEYS: ClassVar = {
        "format": "format",
        "commit": "commit",
        "platform": "platform",
        "genome": "genome",
        "manifest": "manifest",
        "shard_samples": "shard_samples",
        "compress": "compress",
        "n_samples": "n_samples",
        "settled": "settled_sample_count",
        "layers": "layers",
        "vectors": "vectors",
        "withdrawn": "removed_id_hashes",
        "removed_fingerprints": "removed_fingerprints",
        "erasing": "columns_to_erase",
        "history": "history",
    }

    def to_json(self) -> dict[str, Any]:
        """Return the root attributes that hold this state."""
        content = super().to_json()
        content["layers"] = {name: layer.to_json() for name, layer in self.layers.items()}
        content["vectors"] = [vector.to_json() for vector in self.vectors]
        extensions = {
            "labels": {name: layer.pop("label") for name, layer in content["layers"].items()},
            "removed_fingerprints": content.pop("removed_fingerprints"),
        }
        return {"gpumeth": content, _EXTENSIONS_KEY: extensions}

    @classmethod
    def from_json(cls, attributes: Mapping[str, Any]) -> Self:
        content, extensions = dict(attributes["gpumeth"]), attributes.get(_EXTENSIONS_KEY, {})
        content["layers"] = {
            name: Layer.from_json(layer | {"label": extensions.get("labels", {}).get(name, 0)})
            for name, layer in content["layers"].items()
        }
        content["vectors"] = list(map(Vector.from_json, content["vectors"]))
        content["removed_fingerprints"] = extensions.get("removed_fingerprints", {})
        return super().from_json(content)

    def get_vector(self, axis: str, name: str) -> Vector:
        return next(v for v in self.vectors if (v.axis, v.name) == (axis, name))

    def get_axis_length(self, axis: str) -> int:
        return self.get_vector(axis, f"{axis}_id").length

    def build_array_metadata(self) -> dict[str, dict[str, Any]]:
        """Return the Zarr metadata of every array that is visible to readers, by key."""
        vectors = {
            v.key: v.to_zarr_metadata()
            for v in self.vectors
            if not v.name.startswith(STAGED_PREFIX)
        }
        return vectors | {
            layer.key: layer.to_zarr_metadata(self.n_samples)
            for name, layer in self.layers.items()
            if not name.startswith(STAGED_PREFIX)
        }

    def to_bytes(self) -> bytes:
        arrays = self.build_array_metadata()
        coordinate_keys = [v.key for v in self.vectors if v.key in arrays and v.key != v.axis]
        group = {
            "zarr_format": 3,
            "node_type": "group",
            "attributes": {"coordinates": " ".join(coordinate_keys), **self.to_json()},
            "consolidated_metadata": {
                "kind": "inline",
                "must_understand": False,
                "metadata": arrays,
            },
        }
        return json.dumps(group).encode()


class StoreNotFoundError(GpumethError):
    """No store exists at the path."""


def is_store(path: Path) -> bool:
    return (path / METADATA_FILE).is_file()


def read_metadata(path: Path) -> StoreMetadata:
    if not is_store(path):
        state = "is not a gpumeth store" if path.exists() else "does not exist"
        raise StoreNotFoundError(f"{path} {state}. `gpumeth run INPUT --store {path}` makes one.")
    try:
        attributes = json.loads((path / METADATA_FILE).read_bytes())["attributes"]
        if (version := attributes["gpumeth"]["format"]) > FORMAT_VERSION:
            raise GpumethError(
                f"{path} has store format {version}, and this gpumeth reads up to "
                f"{FORMAT_VERSION}. Upgrade gpumeth."
            )
        return StoreMetadata.from_json(attributes)
    except (ValueError, KeyError, TypeError) as error:
        raise GpumethError(
            f"{path / METADATA_FILE} is corrupt, or was not written by gpumeth. "
            "Restore it from a backup, or choose another store."
        ) from error
