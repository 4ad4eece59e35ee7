"""Control-probe and out-of-band signals, as negative controls for RUV."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix, Indexer
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.methods.latent_factors import SIGNAL_CONTROLS
from gpumeth.stats.centred_matrix import CentredMatrix
from gpumeth.store.reader import Store
from gpumeth_kernels.arrays import Array, get_namespace

_MAX_CONTROLS_PER_LAYER = {"control-probes": 1000, "out-of-band": 500}


def _log_transform(probe_slice: slice, signals: Array) -> Array:
    return get_namespace(signals).log2(signals.clip(0) + np.float32(1))


def read_control_signals(store: Store, control_type: str, betas: BetaMatrix) -> CentredMatrix:
    """Return the log2 signals with the highest variance, for the samples of `betas`."""
    columns = store.samples.index.get_indexer(betas.samples.index)
    parts = []
    for name in SIGNAL_CONTROLS[control_type]:
        if len(missing_ids := betas.samples.index[~store.get_coverage(name)[columns]]):
            raise GpumethError(
                f"--controls {control_type} needs IDAT files, and there are none for "
                f"{format_count(len(missing_ids), 'sample')}: {format_list(missing_ids)}. "
                "Use empirical, low-variance or a list."
            )
        layer = store.metadata.layers[name]
        rows = np.arange(layer.length)

        def read_signals(
            probes: Indexer,
            samples: Indexer = slice(None),
            name: str = name,
            rows: np.ndarray = rows,
        ) -> Array:
            return store.read_layer(name, columns[samples], rows[probes])

        probe_table = pd.DataFrame(index=rows)
        signal_matrix = replace(
            betas, probes=probe_table, read=read_signals, probe_alignment=layer.chunk_height
        )
        signals = CentredMatrix(signal_matrix, _log_transform)
        signals.map_tiles("Reading controls", lambda *_: None)
        top_rows = np.argsort(-signals.sum_of_squares)[: _MAX_CONTROLS_PER_LAYER[control_type]]
        parts.append(read_signals(np.sort(top_rows)))
    values = np.hstack(parts)
    probe_table = pd.DataFrame(index=range(values.shape[1]))
    control_matrix = replace(
        betas,
        probes=probe_table,
        read=lambda probes, samples=slice(None): values[samples][:, probes],
        probe_alignment=1,
    )
    return CentredMatrix(control_matrix, _log_transform)
