"""Writing a simulated cohort to a store, or as IDAT files with a manifest and sample sheet."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError, validate_choice
from gpumeth.io.idat.codec import encode_idat
from gpumeth.io.manifest.bead_map import get_bead_map, get_idat_layers
from gpumeth.io.manifest.model import Manifest
from gpumeth.io.sample_source import IDAT, SampleSource
from gpumeth.io.tables.writer import resolve_table_file
from gpumeth.simulation.arrays import ARRAY_SHAPES, SimulatedCohort, simulate_manifest
from gpumeth.simulation.store_writer import write_simulation_store
from gpumeth.utils.filesystem import open_atomic

_PROBE_COUNT_RANGE = (1_000, 2_000_000)
_MAX_SAMPLE_COUNT = 1_000_000
# Increment when the simulated values change, so that no directory or store mixes two versions.
_SIMULATOR_VERSION = 2
_SETTINGS_FILE = "simulation.json"


def create_simulated_cohort(
    shape: str, requested_probe_count: int | None, manifest: Manifest | None, seed: int
) -> SimulatedCohort:
    layout = ARRAY_SHAPES[validate_choice("--shape", shape, ARRAY_SHAPES)]
    if seed < 0:
        raise GpumethError(f"--seed cannot be {seed}. Give 0 or more.")
    if manifest and requested_probe_count is not None:
        raise GpumethError("--manifest determines the probes. Omit --probes.")
    probe_count = layout.probe_count if requested_probe_count is None else requested_probe_count
    if not _PROBE_COUNT_RANGE[0] <= probe_count <= _PROBE_COUNT_RANGE[1]:
        raise GpumethError("--probes must be from {:,} to {:,}.".format(*_PROBE_COUNT_RANGE))
    return SimulatedCohort(manifest or simulate_manifest(layout, probe_count, seed), layout, seed)


def _serialize_settings(cohort: SimulatedCohort) -> bytes:
    design = [cohort.manifest.source, len(cohort.manifest.probes), *cohort.shape]
    return json.dumps({"seed": cohort.seed, "design": design, "model": _SIMULATOR_VERSION}).encode()


def _build_sample_sheet(cohort: SimulatedCohort, sample_count: int) -> pd.DataFrame:
    if not 1 <= sample_count <= _MAX_SAMPLE_COUNT:
        raise GpumethError(f"--samples must be from 1 to {_MAX_SAMPLE_COUNT:,}.")
    sheet = pd.DataFrame([cohort.simulate_sample_row(index) for index in range(sample_count)])
    return sheet.set_index(
        (sheet["Sentrix_ID"] + "_" + sheet["Sentrix_Position"]).rename("sample_id")
    )


def _format_illumina_manifest(manifest: Manifest) -> bytes:
    probes = manifest.probes
    assay = pd.DataFrame(
        {
            "IlmnID": probes.index,
            "Name": probes.index,
            "AddressA_ID": probes["probe_address_a"],
            "AddressB_ID": probes["probe_address_b"].astype("str").replace("0", ""),
            "Infinium_Design_Type": probes["probe_design"],
            "Color_Channel": probes["probe_channel"],
            "CHR": probes.get("probe_chromosome", ""),
            "MAPINFO": probes.get("probe_position", ""),
        }
    )
    controls = manifest.controls.assign(colour="Black")
    controls = controls[["control_address", "control_type", "colour", "control_name"]]
    sections = (assay.to_csv(index=False), controls.to_csv(index=False, header=False))
    return "[Heading]\nSimulated by gpumeth\n[Assay]\n{}[Controls]\n{}".format(*sections).encode()


def write_idats(
    cohort: SimulatedCohort, sample_count: int, output_directory: Path, engine: Engine
) -> pd.DataFrame:
    sheet = _build_sample_sheet(cohort, sample_count)
    settings_path = output_directory / _SETTINGS_FILE
    settings = _serialize_settings(cohort)
    has_same_settings = settings_path.is_file() and settings_path.read_bytes() == settings
    if (
        output_directory.exists()
        and not has_same_settings
        and (not output_directory.is_dir() or any(output_directory.iterdir()))
    ):
        raise GpumethError(
            f"{output_directory} already holds other files. Choose a new or empty directory."
        )
    for path, content in (
        (settings_path, settings),
        (output_directory / "manifest.csv", _format_illumina_manifest(cohort.manifest)),
    ):
        with open_atomic(path) as file:
            file.write(content)
    resolve_table_file(output_directory / "samples.csv").write_frame(sheet)
    resolve_table_file(output_directory / "truth.parquet").write_frame(cohort.truth)

    def write_partition(partition: list[int]) -> None:
        for channel, idat in zip(("Grn", "Red"), cohort.simulate_idats(partition[0]), strict=True):
            name = f"{idat.barcode}/{idat.barcode}_{idat.position}_{channel}.idat"
            with open_atomic(output_directory / name) as file:
                file.write(encode_idat(idat, deviations=idat.means // 8))

    partitions = [[index] for index in range(sample_count)]
    partition_bytes = 150 * len(cohort.manifest.probes)
    engine.run_tasks(
        "Simulating",
        write_partition,
        partitions,
        partition_bytes=partition_bytes,
        on_result=lambda _: None,
    )
    return sheet


@dataclass(eq=False, kw_only=True)
class _SimulatedArray(SampleSource):
    cohort: SimulatedCohort
    sample_index: int

    def get_layer_names(self, manifest: Manifest) -> list[str]:
        return get_idat_layers(manifest)

    def get_probe_indices(self, manifest: Manifest) -> slice:
        return slice(None)

    def read_sample(self, manifest: Manifest, rows: dict[str, np.ndarray]) -> dict[str, str]:
        green, red = self.cohort.simulate_idats(self.sample_index)
        get_bead_map(manifest, green.addresses).fill_rows(green, red, rows)
        return {}


def write_cohort_store(
    cohort: SimulatedCohort, sample_count: int, store_path: Path, engine: Engine
) -> pd.DataFrame:
    """Write the cohort to a store, with the ground truth as probe and sample columns."""
    sheet = _build_sample_sheet(cohort, sample_count)
    probes = cohort.manifest.probes.join(cohort.truth.add_prefix("probe_"))
    sources: list[SampleSource] = [
        _SimulatedArray(
            sample_id=sample_id,
            data_type=IDAT,
            file=Path("simulated"),
            file_signature="",
            cohort=cohort,
            sample_index=index,
        )
        for index, sample_id in enumerate(sheet.index)
    ]
    digest = hashlib.sha256(_serialize_settings(cohort)).hexdigest()
    write_simulation_store(
        store_path, replace(cohort.manifest, probes=probes), digest, sources, sheet, engine
    )
    return sheet
