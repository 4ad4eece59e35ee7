"""The mask flags of a store's probes, with any annotation from the user."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.masks.flags import MANIFEST_COLUMNS, FlagLoader, ProbeFlags, compute_probe_flags
from gpumeth.store.reader import Store
from gpumeth.store.schema import PROBE
from gpumeth.utils.identifiers import as_slice, is_in


def join_annotation(probes: pd.DataFrame, annotation: pd.DataFrame | None) -> pd.DataFrame:
    if annotation is None:
        return probes
    if not is_in(probes.index, annotation.index).any():
        raise GpumethError(
            f"The annotation has none of these probes: {format_list(probes.index, 3)}."
        )
    return probes.drop(columns=annotation.columns, errors="ignore").join(annotation)


def create_flag_loader(
    store: Store,
    rows: np.ndarray,
    annotation: pd.DataFrame | None = None,
    loaded_columns: pd.DataFrame | None = None,
) -> FlagLoader:
    """Return a function that computes the flags of the probes at `rows`.

    The platform is inferred from the complete probe axis, so that flags do not depend on `rows`.
    `loaded_columns` has columns of that axis that have already been read.
    """

    def load_flags(required: Collection[str] | None) -> ProbeFlags:
        loaded = pd.DataFrame() if loaded_columns is None else loaded_columns
        reused = {name: loaded[name] for name in MANIFEST_COLUMNS if name in loaded}
        probes = store.read_axis(PROBE, set(MANIFEST_COLUMNS) - reused.keys()).assign(**reused)
        if annotation is not None and "probe_chromosome" in annotation:
            probes = join_annotation(probes, annotation[["probe_chromosome"]])
        metadata = store.metadata
        flags = compute_probe_flags(probes, metadata.platform, metadata.genome, required)
        return flags.select_rows(as_slice(rows))

    return load_flags
