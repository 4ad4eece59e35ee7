"""Whether a result was computed from a store's current samples, columns and layers."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Any

import numpy as np
import pandas as pd

from gpumeth.engine.progress import suppress_logging
from gpumeth.errors import GpumethError
from gpumeth.store.reader import Store
from gpumeth.store.selection import select_samples
from gpumeth.utils.identifiers import is_in


class ResultStatus(StrEnum):
    CURRENT = "current"
    STALE = "stale"  # or computed from another store
    UNCHECKED = "unchecked"  # nothing records its inputs


def _hash_selection(store: Store, inputs: Mapping[str, Any]) -> str:
    with suppress_logging():
        columns = select_samples(store, inputs["layers"][0], **inputs["selection"])
    return store.compute_digest(np.isin(np.arange(len(store.samples)), columns), dict(inputs))


def describe_inputs(
    store: Store, layers: Collection[str], columns: Collection[str], selection: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the sidecar entries that identify the inputs of a result.

    `selection` holds the keywords of `select_samples` for the first layer, so no id is recorded.
    """
    inputs = {"layers": list(layers), "columns": sorted(columns), "selection": dict(selection)}
    return {"inputs": inputs, "input_hash": _hash_selection(store, inputs)}


def compute_inputs_digest(store: Store, ids: pd.Index, inputs: dict[str, Any]) -> str:
    return store.compute_digest(is_in(store.samples.index, ids), inputs)


def check_result_status(store: Store, ids: pd.Index, sidecar: Mapping[Any, Any]) -> ResultStatus:
    """Return the status of a result. `ids` are its samples, unless `sidecar` has a selection."""
    if not (inputs := sidecar.get("inputs")):
        return ResultStatus.UNCHECKED
    try:
        for name in inputs["layers"]:
            store.get_valid_layer(name)
        if "selection" in inputs:
            digest = _hash_selection(store, inputs)
        else:
            digest = compute_inputs_digest(store, ids, inputs)
    except GpumethError:  # a layer or column is missing or stale
        return ResultStatus.STALE
    return ResultStatus.CURRENT if digest == sidecar.get("input_hash") else ResultStatus.STALE
