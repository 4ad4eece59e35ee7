"""Fitting the target of a between-array method, and saving it in the store."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from gpumeth.engine.devices import RowArrays
from gpumeth.errors import GpumethError
from gpumeth.methods.normalization import STEPS
from gpumeth.methods.normalization.base import BetweenArrayMethod
from gpumeth.methods.normalization.config import NormalizationConfig
from gpumeth.methods.normalization.platform_layout import PlatformLayout
from gpumeth.methods.normalization.transform import summarize_partition
from gpumeth.store.vectors import read_vector
from gpumeth.store.writer import StoreWriter
from gpumeth_kernels.arrays import to_host

NO_TARGET = np.zeros(0, np.float32)
_AXIS_PREFIX = "target_"


class TooFewArraysError(GpumethError):
    """Too few arrays are usable to fit a target."""


class TargetFittingPass:
    """The first pass. Tasks call `compute_summaries`; one thread calls `add_summaries` in order."""

    def __init__(self, config: NormalizationConfig, layout: PlatformLayout) -> None:
        self._config, self._layout = config, layout
        self._method: BetweenArrayMethod = STEPS[str(config.between_array_step)].load()
        self._fitter, self._array_count = self._method.Fitter(layout), 0

    def compute_summaries(self, layers: RowArrays) -> RowArrays:
        return summarize_partition(layers, self._layout, self._config, self._method)

    def add_summaries(self, summaries: RowArrays) -> None:
        for row in np.flatnonzero(to_host(summaries["failure_code"]) == 0).tolist():
            self._fitter.add_summary(to_host(summaries["summary"][row]))
            self._array_count += 1

    def compute_target(self) -> np.ndarray:
        if self._array_count < self._fitter.min_array_count:
            raise TooFewArraysError(
                f"{self._config.between_array_step} is a between-array method, and needs "
                f"{self._fitter.min_array_count} or more usable arrays, not {self._array_count}. "
                "Add arrays, or use a within-array method such as gmqn+bmiq or noob."
            )
        return self._fitter.compute_target().astype(np.float32)


def _get_target_axis(writer: StoreWriter, layer: str) -> str | None:
    return writer.metadata.layers[layer].provenance.get("options", {}).get("target")


def load_or_fit_target(
    writer: StoreWriter, layer: str, fit_target: Callable[[], np.ndarray]
) -> np.ndarray:
    """Return the saved target, or fit one and commit it before any normalized values."""
    metadata = writer.metadata.layers[layer]
    if axis := _get_target_axis(writer, layer):
        return read_vector(writer.path, writer.metadata.get_vector(axis, f"{axis}_value"))
    target = fit_target()
    # Named by its content, so that layers with different targets have different options.
    axis = _AXIS_PREFIX + hashlib.sha256(target.tobytes()).hexdigest()[:12]
    index = pd.Index(np.arange(len(target), dtype=np.int32))
    writer.write_axis(axis, pd.DataFrame({f"{axis}_value": target}, index))
    options = metadata.provenance["options"] | {"target": axis}
    writer.set_layer(
        layer, replace(metadata, provenance=metadata.provenance | {"options": options})
    )
    writer.commit()
    return target


def drop_unused_targets(writer: StoreWriter) -> None:
    used = {_get_target_axis(writer, layer) for layer in writer.metadata.layers}
    vectors = writer.metadata.vectors
    writer.update_metadata(
        vectors=[v for v in vectors if v.axis in used or not v.axis.startswith(_AXIS_PREFIX)]
    )
