"""The main commands on a simulated store, as calls of a store and a device."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gpumeth

_INPUT_LAYER = "beta_raw"  # so that no analysis depends on the normalization's row
_COMPARED_SAMPLE_COUNT = 8


def simulate_store(directory: Path, probe_count: int, sample_count: int) -> Path:
    store = directory / f"timed-{probe_count}x{sample_count}.zarr"
    gpumeth.simulate(probes=probe_count, samples=sample_count, store=store, device="cpu")
    return store


def _write_layer(
    command: Callable[..., Any], store: Path, device: str, **options: Any
) -> Callable[[], Any]:
    """Run `command`, and return a reader of some samples, so that reading them is not timed."""
    layer_name = f"{command.__name__}_{device}"
    command(store, out=layer_name, device=device, **options)

    def read_samples() -> Any:
        layer = gpumeth.open(store)[layer_name]
        return layer[:, :: max(layer.shape[1] // _COMPARED_SAMPLE_COUNT, 1)]

    return read_samples


STORE_CASES: dict[str, Callable[..., Any]] = {
    "normalize, in a store": partial(_write_layer, gpumeth.normalize),
    "ewas, in a store": partial(gpumeth.ewas, layer=_INPUT_LAYER, test="case", batch="slide"),
    "select, in a store": partial(gpumeth.select, layer=_INPUT_LAYER, by="sd-b"),
    "factors, in a store": partial(gpumeth.factors, layer=_INPUT_LAYER, test="case", k=2),
    "correct, in a store": partial(
        _write_layer, gpumeth.correct, layer=_INPUT_LAYER, batch="slide", keep="case"
    ),
}
