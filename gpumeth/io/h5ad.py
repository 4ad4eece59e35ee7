"""AnnData's HDF5 layout, written directly so that the matrix can be streamed into it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from gpumeth.utils.filesystem import open_atomic


def _set_encoding(element: Any, encoding: str, version: str = "0.2.0") -> Any:
    element.attrs.update({"encoding-type": encoding, "encoding-version": version})
    return element


def _write_array(group: Any, name: str, values: np.ndarray) -> None:
    if values.dtype == object:
        dataset = group.create_dataset(name, data=values, dtype=h5py.string_dtype())
        _set_encoding(dataset, "string-array")
    else:
        _set_encoding(group.create_dataset(name, data=values), "array")


def _write_frame(root: Any, name: str, frame: pd.DataFrame) -> None:
    group = _set_encoding(root.create_group(name), "dataframe")
    _write_array(group, str(frame.index.name), frame.index.to_numpy(object))
    keys = []
    for column, values in frame.items():
        key = str(column).replace("/", "_")  # "/" separates HDF5 groups
        while key in group:
            key += "_"
        keys.append(key)
        if values.dtype == "boolean":
            subgroup = _set_encoding(group.create_group(key), "nullable-boolean", "0.1.0")
            _write_array(subgroup, "values", values.to_numpy(bool, na_value=False))
            _write_array(subgroup, "mask", values.isna().to_numpy())
        elif pd.api.types.is_numeric_dtype(values):
            _write_array(group, key, values.to_numpy())
        else:
            codes, categories = pd.factorize(values.mask(values == ""), sort=True)
            subgroup = _set_encoding(group.create_group(key), "categorical")
            subgroup.attrs["ordered"] = False
            _write_array(subgroup, "codes", codes.astype(np.int32))
            _write_array(subgroup, "categories", categories.to_numpy(object))
    group.attrs["_index"] = frame.index.name
    group.attrs.create("column-order", keys, (len(keys),), h5py.string_dtype())


@contextmanager
def open_anndata_writer(
    path: Path, samples: pd.DataFrame, probes: pd.DataFrame, dtype: str, correction: str
) -> Iterator[Any]:
    """Yield the unfilled dataset `X` (samples, probes). `correction` is a method name or ""."""
    with open_atomic(path) as file, h5py.File(file, "w") as root:
        _set_encoding(root, "anndata", "0.1.0")
        _write_frame(root, "obs", samples)
        _write_frame(root, "var", probes)
        for name in ("layers", "obsm", "obsp", "uns", "varm", "varp"):
            _set_encoding(root.create_group(name), "dict", "0.1.0")
        if correction:
            dataset = root["uns"].create_dataset("gpumeth_correction", data=correction)
            _set_encoding(dataset, "string")
        yield _set_encoding(root.create_dataset("X", (len(samples), len(probes)), dtype), "array")
