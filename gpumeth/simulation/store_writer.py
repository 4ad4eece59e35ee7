"""Writing a simulated study to a new store."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError
from gpumeth.ingest.driver import ImportJob, import_route
from gpumeth.ingest.routing import ImportRoute
from gpumeth.io.manifest.model import Manifest
from gpumeth.io.sample_sheet.reader import convert_frame_to_sheet, match_sheet_rows
from gpumeth.io.sample_source import BETAS, SIGNALS, SampleSource
from gpumeth.simulation.base import SimulatedStudy
from gpumeth.store.metadata import is_store, read_metadata


@dataclass(eq=False, kw_only=True)
class _SimulatedSample(SampleSource):
    values: dict[str, np.ndarray]

    def get_layer_names(self, manifest: Manifest) -> list[str]:
        return list(self.values)

    def get_probe_indices(self, manifest: Manifest) -> slice:
        return slice(None)

    def read_sample(self, manifest: Manifest, rows: dict[str, np.ndarray]) -> dict[str, str]:
        for name, values in self.values.items():
            rows[name][:] = values
        return {}


def _hash_study(study: SimulatedStudy) -> str:
    digest = hashlib.sha256()
    for values in study.layers.values():
        digest.update(values.tobytes())
    return digest.hexdigest()


def write_simulation_store(
    store_path: Path,
    manifest: Manifest,
    digest: str,
    sources: list[SampleSource],
    samples: pd.DataFrame,
    engine: Engine,
) -> None:
    """Create the store, or resume one with the same `digest`. Raise for any other store."""
    origin = {"file": "simulated", "sha256": digest}
    if is_store(store_path) and read_metadata(store_path).manifest != origin:
        raise GpumethError(f"{store_path} already holds other data. Choose a new store.")
    route = ImportRoute(store_path, replace(manifest, source=origin), sources)
    sheet = convert_frame_to_sheet(samples)
    import_route(route, ImportJob(engine, sheet), match_sheet_rows(sheet, samples))


def write_study_store(study: SimulatedStudy, store_path: Path, engine: Engine) -> None:
    sources: list[SampleSource] = [
        _SimulatedSample(
            sample_id=sample_id,
            data_type=SIGNALS if "meth" in study.layers else BETAS,
            file=Path("simulated"),
            file_signature="",
            values={layer: values[:, index] for layer, values in study.layers.items()},
        )
        for index, sample_id in enumerate(study.samples.index)
    ]
    manifest = Manifest("simulated", study.probes)
    write_simulation_store(store_path, manifest, _hash_study(study), sources, study.samples, engine)
