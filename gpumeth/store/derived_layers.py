"""Name validation and creation of the layers that methods write."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError
from gpumeth.store.schema import DEFAULT_LAYER, PROBE, RESERVED_COLUMNS, STAGED_PREFIX, TABLE_NAMES
from gpumeth.store.vectors import RESERVED_KEYS
from gpumeth.store.writer import StoreWriter


def check_layer_name(writer: StoreWriter, name: str, *, corrected: bool) -> None:
    """Raise unless `name` is unused or names a layer of the same type: normalized or corrected."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,59}", name):
        raise GpumethError(
            f"--out {name!r} cannot name a layer. Use letters, digits and _, as in beta_gmqn; "
            "`gpumeth export` writes files."
        )
    arrays = (*writer.metadata.vectors, *writer.metadata.layers.values())
    used_keys = {key.lower() for key in (*RESERVED_KEYS, *(array.key for array in arrays))}
    existing = writer.metadata.layers.get(name)
    if existing and existing.is_corrected == corrected and name not in RESERVED_KEYS:
        return
    if name == DEFAULT_LAYER and not corrected:
        return
    if name.lower() in used_keys | {"import", *TABLE_NAMES}:
        raise GpumethError(f"--out {name} is taken by other data or a column. Choose another name.")


def add_derived_layer(
    writer: StoreWriter, layer: str, provenance: dict[str, Any], column_suffixes: Sequence[str]
) -> None:
    """Add `layer`, which may have `STAGED_PREFIX`, and a sample column for each suffix."""
    name = layer.removeprefix(STAGED_PREFIX)
    columns = [f"{layer}_{suffix}" for suffix in column_suffixes]
    existing_layer = writer.metadata.layers.get(name)
    for column in (column.removeprefix(STAGED_PREFIX) for column in columns):
        is_used = column in writer.samples or column in RESERVED_COLUMNS
        if is_used and not (existing_layer and column in existing_layer.sample_columns):
            raise GpumethError(
                f"Layer {name} needs the sample column {column}, which is taken. "
                "Give the layer another name with --out."
            )
    writer.add_layer(layer, PROBE, "float32", provenance)
    writer.set_layer(layer, replace(writer.metadata.layers[layer], sample_columns=columns))
    fill_values = {
        column: "" if column.endswith(("_status", "_reason", "_map")) else np.nan
        for column in columns
        if column not in writer.samples
    }
    new_columns = pd.DataFrame(fill_values, writer.samples.index)
    writer.samples = pd.concat([writer.samples, new_columns], axis=1)
