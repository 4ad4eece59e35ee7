"""The betas in an xarray Dataset or an AnnData, and the store that they were read from."""

from typing import Any

import pandas as pd
import xarray as xr

from gpumeth.cohort.lazy_arrays import spill_dask_variable, wrap_disk_array
from gpumeth.errors import GpumethError, format_list
from gpumeth.store.schema import DEFAULT_LAYER, IMPORTED_LAYERS, PROBE, SAMPLE

_MAIN_MATRIX = "X"


def is_anndata(source: Any) -> bool:
    return hasattr(type(source), "obs_names") and hasattr(type(source), "var_names")


def _convert_matrix(name: str, matrix: Any) -> xr.Variable:
    if matrix is None or hasattr(matrix, "format"):
        state = "missing" if matrix is None else "sparse, and a zero is not a missing value"
        raise GpumethError(f"Matrix {name} of the AnnData is {state}. Pass a dense matrix.")
    if hasattr(matrix, "chunks") and not hasattr(matrix, "compute"):
        return wrap_disk_array(matrix)
    return xr.Variable((SAMPLE, PROBE), matrix)


def _convert_anndata(source: Any, name: str) -> xr.DataArray:
    coordinates: dict[str, Any] = {}
    # A sample column takes precedence over a probe column of the same name.
    for axis, table in ((PROBE, source.var), (SAMPLE, source.obs)):
        for key in table.columns:
            column = pd.Series(table[key])
            if axis == SAMPLE and key in coordinates:
                coordinates[f"probe_{key}"] = coordinates[key]
            coordinates[str(key)] = axis, column.to_numpy()
    coordinates |= {PROBE: source.var_names.rename(PROBE), SAMPLE: source.obs_names.rename(SAMPLE)}
    variable = _convert_matrix(name, source.X if name == _MAIN_MATRIX else source.layers[name])
    if name == _MAIN_MATRIX and (method := source.uns.get("gpumeth_correction")):
        variable.attrs = {"method": method, "correction": {}}  # `export` wrote corrected betas
    return xr.Dataset({name: variable}, coordinates)[name]


def convert_anndata_layers(source: Any) -> Any:
    """Return an AnnData as the layers that `normalize` takes, and any other source unchanged."""
    if not is_anndata(source):
        return source
    names = [name for name in source.layers if name in IMPORTED_LAYERS]
    layers = {name: _convert_anndata(source, name) for name in names}
    if not {"meth", "beta_raw"} & layers.keys():
        layers["beta_raw"] = _convert_anndata(source, _MAIN_MATRIX)
    dataset = xr.Dataset({name: layer.variable for name, layer in layers.items()})
    return dataset.assign_coords(next(iter(layers.values())).coords)


def _choose_layer(layer: str | None, defaults: list[str], names: list[str], owner: str) -> str:
    name = layer or next((default for default in defaults if default in names), defaults[0])
    if name not in names:
        raise GpumethError(f"The {owner} has no layer {name!r}. It has: {format_list(names, 20)}.")
    if name in IMPORTED_LAYERS and name != "beta_raw":
        raise GpumethError(f"Layer {name} does not hold betas.")
    return name


def extract_betas(source: Any, layer: str | None, memory: int) -> Any:
    """Return a Dataset's or an AnnData's `layer` as a DataArray that is not Dask-backed."""
    if is_anndata(source):
        names = [_MAIN_MATRIX, *filter(None, source.layers)]
        source = _convert_anndata(source, _choose_layer(layer, [_MAIN_MATRIX], names, "AnnData"))
    elif isinstance(source, xr.Dataset):
        names = list(map(str, source.data_vars))
        source = source[_choose_layer(layer, [DEFAULT_LAYER, "beta_raw"], names, "Dataset")]
    if isinstance(source, xr.DataArray) and source.chunks and set(source.dims) == {PROBE, SAMPLE}:
        return replace_variable(source, spill_dask_variable(source.variable, memory))
    return source


def replace_variable(betas: xr.DataArray, variable: xr.Variable) -> xr.DataArray:
    """Return `variable`, unread, with the name, coordinates and attributes of `betas`."""
    replaced = betas.coords.to_dataset().assign({"": variable})[""]
    replaced.name, replaced.attrs = betas.name, betas.attrs
    return replaced
