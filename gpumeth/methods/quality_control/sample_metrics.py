"""Reading a store's samples, and computing every metric that their layers allow."""

import numpy as np

from gpumeth.engine.buffer_pool import BufferPool
from gpumeth.engine.devices import Device, RowArrays
from gpumeth.io.manifest.control_beads import (
    MAMMAL_CHIP,
    MOUSE_CHIP,
    complete_controls,
    identify_chip,
)
from gpumeth.io.manifest.model import is_genotype
from gpumeth.io.sample_source import IDAT
from gpumeth.methods.quality_control import identity
from gpumeth.methods.quality_control.betas import (
    MIN_CORRELATION_COUNT,
    find_replicates,
    measure_betas,
    select_beta_probes,
)
from gpumeth.methods.quality_control.cohort import encode_sketches
from gpumeth.methods.quality_control.controls import compute_control_metrics, upload_bead_groups
from gpumeth.methods.quality_control.reference_probes import (
    find_profile_probes,
    find_sex_probes,
    parse_cpg_numbers,
)
from gpumeth.methods.quality_control.signals import (
    compute_detection_rate,
    compute_signal_metrics,
    select_probe_sets,
)
from gpumeth.methods.quality_control.snps import find_snps
from gpumeth.store.reader import Store
from gpumeth.store.schema import (
    CONTROL,
    COUNT_COLUMNS,
    FAILED_DETECTION,
    LOW_BEAD_COUNT,
    PROBE,
    QC_GENOTYPES,
    QC_SKETCH,
)
from gpumeth_kernels.arrays import count_true, get_namespace
from gpumeth_kernels.lookup import take_columns
from gpumeth_kernels.signals import compute_beta_values


def _is_human(store: Store, chip: str) -> bool:
    names = {chip, *store.metadata.platform.split("+")}
    has_mouse_genome = store.metadata.genome.startswith(("mm", "GRCm"))
    return not (has_mouse_genome or names & {MOUSE_CHIP, MAMMAL_CHIP})


class SampleMeasurer:
    """The probe selections for a store's metrics. Each task calls `measure_samples`."""

    def __init__(self, store: Store, device: Device) -> None:
        self.store, self.device = store, device
        self._buffer_pools = {name: BufferPool() for name in store.metadata.layers}
        controls = complete_controls(store.read_axis(CONTROL))
        chip = identify_chip(controls)
        self.bead_groups = upload_bead_groups(device, controls, chip)
        self._select_probes(chip)
        self.coverage = {name: store.get_coverage(name) for name in ("meth", "control_green")}
        self.counts = {name: store.samples[name].to_numpy() for name in COUNT_COLUMNS}
        self.is_merged = any(entry["action"] == "merge" for entry in store.metadata.history)
        self.from_idat = (store.samples["import_kind"] == IDAT).to_numpy()
        self.has_rule = ~store.samples["detection_rule"].isin(["", "none"]).to_numpy()

    def _select_probes(self, chip: str) -> None:
        store, is_human = self.store, _is_human(self.store, chip)
        probes = store.read_axis(PROBE, ["probe_code", "probe_chromosome", "probe_imported"])
        is_imported = probes["probe_imported"].to_numpy()
        self.imported_count = int(is_imported.sum())
        on_x, on_y = np.zeros((2, len(probes)), bool)
        if "probe_chromosome" in probes:
            on_x, on_y = ((probes["probe_chromosome"] == c).to_numpy() for c in ("chrX", "chrY"))
        cpg_numbers = np.where(is_imported, parse_cpg_numbers(probes.index), -1)
        human_numbers = cpg_numbers if is_human else cpg_numbers[:0]
        profile, typical = find_profile_probes(human_numbers)
        groups = find_sex_probes(human_numbers)
        known_y = np.concatenate([rows for name, rows in groups.items() if name.startswith("y_")])
        if len(profile) < MIN_CORRELATION_COUNT:  # mouse has no profile, but replicate probes
            replicates = find_replicates(cpg_numbers)
            groups |= replicates if len(replicates["first_replicate"]) > len(profile) else {}
        self.snps = find_snps(store)
        if is_human and (self.snps.rows >= 0).sum() >= identity.MIN_SNP_COUNT:
            groups["snps"] = self.snps.rows.clip(0)
        is_autosomal = is_imported & ~on_x & ~on_y & ~is_genotype(probes.index)
        self.beta_probes = select_beta_probes(
            np.flatnonzero(is_autosomal), profile, typical, groups, self.device
        )
        self.beta_rows = self.device.upload_constant(self.beta_probes.rows.astype(np.int32))
        self.sketch_ids = probes.index[self.beta_probes.sketch_rows].tolist()
        # Half of the probes that SeSAMe puts on EPIC v2's Y bind elsewhere too. Mammal40 has five,
        # which work in only some species.
        y_specific = on_y & (MAMMAL_CHIP not in (chip, store.metadata.platform))
        if len(profile):
            y_specific = np.isin(np.arange(len(probes)), known_y, kind="table")
        self.probe_sets = select_probe_sets(probes, on_x, on_y, y_specific, self.device)

    def _read_layers(self, columns: np.ndarray) -> RowArrays:
        has_signals = self.coverage["meth"][columns]
        names = ["meth", "unmeth"] if has_signals.any() else []
        if self.coverage["control_green"][columns].any():
            names += ["control_green", "control_red"]
        layers = {}
        for name in names:
            shape = len(columns), self.store.metadata.layers[name].length
            buffer = self._buffer_pools[name].acquire_array(self.device, shape, np.float32)
            layers[name] = self.store.read_layer(name, columns, out=buffer)
        if not has_signals.all():
            layers["betas"] = self.store.read_layer("beta_raw", columns, self.beta_probes.rows)
        return layers

    def _compute_metrics(self, layers: RowArrays) -> RowArrays:
        if "meth" not in layers:
            return measure_betas(layers["betas"], self.beta_probes)
        signals = layers["meth"], layers["unmeth"]
        betas = compute_beta_values(*(take_columns(self.beta_rows, values) for values in signals))
        if "betas" in layers:
            xp = get_namespace(betas)
            betas = xp.where(xp.isnan(betas), layers["betas"], betas)
        metrics = measure_betas(betas, self.beta_probes)
        metrics |= compute_signal_metrics(*signals, self.probe_sets)
        if "control_green" in layers:
            colours = layers["control_green"], layers["control_red"]
            ratios = compute_control_metrics(*colours, self.bead_groups)
            metrics |= {f"control_{name}": ratio for name, ratio in ratios.items()}
            if "negative" in self.bead_groups and self.probe_sets.design_groups is not None:
                columns = self.bead_groups["negative"]
                green, red = (take_columns(columns, colour) for colour in colours)
                rate = compute_detection_rate(*signals, green, red, self.probe_sets)
                metrics["detection_negative"] = rate
        return metrics

    def _count_flags(self, columns: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
        """Return each sample's counts of present, undetected and low-bead probes in `rows`."""
        flags, betas = (
            self.store.read_layer(name, columns, rows) for name in ("flags", "beta_raw")
        )
        masks = ~np.isnan(betas), flags & FAILED_DETECTION, flags & LOW_BEAD_COUNT
        return np.array([count_true(mask) for mask in masks])

    def _compute_rates(self, columns: np.ndarray) -> dict[str, np.ndarray]:
        """Return rates from the import's counts, or recount if a merge may have changed probes."""
        probe_count, from_idat = self.store.n_probes, self.from_idat[columns]
        missing_count, *flag_counts = (self.counts[name][columns] for name in COUNT_COLUMNS)
        counts = (
            self._count_flags(columns, None)
            if self.is_merged
            else [probe_count - missing_count, *flag_counts]
        )
        # A probe without beads counts both as missing and as having few beads.
        few_beads_rate = counts[2] / np.where(from_idat, probe_count, np.maximum(counts[0], 1))
        y_counts = self._count_flags(columns, self.probe_sets.y_rows)
        present_count, undetected_count, _ = counts - y_counts
        detection_rate = 1 - undetected_count / np.maximum(present_count, 1)
        return {
            "qc_detection": np.where(self.has_rule[columns], detection_rate.clip(0, 1), np.nan),
            "qc_few_beads": np.where(
                from_idat | (few_beads_rate > 0), few_beads_rate.clip(0, 1), np.nan
            ),
            "qc_beta_count": np.array(counts[0], float),
            "qc_missing": 1 - counts[0] / max(self.imported_count, 1),
        }

    def _call_genotypes(self, betas: np.ndarray, columns: np.ndarray) -> dict[str, np.ndarray]:
        aligned = np.where(self.snps.find_reversed(columns), 1 - betas, betas)
        result = identity.call_genotypes(np.where(self.snps.rows < 0, np.nan, aligned))
        return {
            QC_GENOTYPES: identity.encode_genotypes(result["calls"]),
            "qc_snp_outliers": result["snp_outliers"],
        }

    def measure_samples(self, columns: np.ndarray) -> dict[str, np.ndarray]:
        """Return the values of the sample table's columns that these samples have data for."""
        values = self._compute_rates(columns)
        if not len(self.beta_probes.rows):
            return values
        metrics = self.device.apply_to_rows(self._compute_metrics, self._read_layers(columns))
        if "snps" in metrics:
            values |= self._call_genotypes(metrics.pop("snps"), columns)
        if "sketch" in metrics:
            values[QC_SKETCH] = encode_sketches(metrics.pop("sketch"), self.sketch_ids)
        return values | {f"qc_{name}": np.array(metrics[name], float) for name in metrics}
