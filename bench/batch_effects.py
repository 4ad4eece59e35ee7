"""Batch correction and latent factors against their baselines, and at biobank scale."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import gpumeth
from bench.timing import (
    BASELINE_DIRECTORY,
    GPUMETH_COMMAND,
    BenchmarkContext,
    measure_baseline,
    measure_command,
    measure_seconds,
    print_comparison,
    print_row,
)
from gpumeth.io.manifest.model import Manifest, write_store_manifest
from gpumeth.store.schema import OK, PROBE
from gpumeth.store.writer import PartitionResult, open_writer
from gpumeth_kernels.kmeans import fit_optimal_kmeans

_FACTOR_COUNT = 5


class SimulatedCohort:
    """Slides of eight, five hidden factors, case effects in 5% of probes and genotypes in 3%."""

    def __init__(self, probe_count: int, sample_count: int) -> None:
        self._rng = rng = np.random.default_rng(1)
        columns = {"slide": [f"slide{index // 8}" for index in range(sample_count)]}
        columns |= {
            "case": rng.integers(2, size=sample_count),
            "age": rng.normal(50, 10, sample_count),
        }
        self.samples = pd.DataFrame(
            columns, pd.Index(map("S{}".format, range(sample_count)), name="sample_id")
        )
        self.probes = pd.Index(map("cg{:08}".format, range(probe_count)), name="probe_id")
        self._mean_m = rng.normal(0, 2, probe_count)
        self._genotype_indices = np.flatnonzero(rng.random(probe_count) < 0.03)
        self._mean_m[self._genotype_indices] = 0
        self._case_effects = 0.4 * (rng.random(probe_count) < 0.05)
        self._loadings = rng.normal(0, 0.3, (_FACTOR_COUNT, probe_count)) * (
            rng.random((_FACTOR_COUNT, probe_count)) < 0.3
        )

    def generate_betas(self, rows: np.ndarray) -> np.ndarray:
        """Return betas as samples by probes. `rows` must start at a slide boundary."""
        rng, shape = self._rng, (len(rows), len(self.probes))
        case = self.samples["case"].to_numpy()[rows, None]
        m = 0.4 * rng.standard_normal(shape, np.float32) + self._mean_m + case * self._case_effects
        m += (rng.normal(size=(len(rows), _FACTOR_COUNT)) + 0.3 * case) @ self._loadings
        m += rng.normal(0, 0.3, (-(-len(rows) // 8), shape[1])).repeat(8, axis=0)[: len(rows)]
        m[:, self._genotype_indices] += 4 * (
            rng.binomial(2, 0.4, (len(rows), len(self._genotype_indices))) - 1
        )
        return 1 / (1 + np.exp2(-m))

    def write_store(self, store: Path, missing_fraction: float = 0) -> None:
        with open_writer(store, create=True) as writer:
            write_store_manifest(
                writer,
                Manifest("", pd.DataFrame(index=self.probes)),
                np.ones(len(self.probes), bool),
            )
            writer.add_layer("beta_raw", PROBE, "float32", {"method": "import"})
            writer.add_samples(list(self.samples.index))
            writer.samples = writer.samples.join(self.samples).assign(import_status=OK)
            for rows in writer.partition_by_shard(np.arange(len(self.samples))):
                betas = self.generate_betas(rows)
                missing_count = int(missing_fraction * betas.size)
                betas.flat[self._rng.integers(betas.size, size=missing_count)] = np.nan
                shard = writer.stage_shard("beta_raw", rows, betas, np.ones(len(rows), bool))
                writer.add_result(PartitionResult(rows, {}, [shard]))
            writer.commit()


def measure_baseline_script(
    context: BenchmarkContext,
    script: tuple[object, ...],
    values: pd.DataFrame,
    samples: pd.DataFrame,
) -> float | None:
    arguments = (
        context.work_directory / "values.bin",
        len(values),
        context.work_directory / "samples.csv",
    )
    values.to_numpy(float).T.tofile(arguments[0])
    samples.loc[values.columns].to_csv(arguments[2])
    return measure_baseline(*script, *arguments)


def _measure_baseline_method(
    context: BenchmarkContext, method: str, values: pd.DataFrame, samples: pd.DataFrame
) -> float | None:
    script = ("Rscript", BASELINE_DIRECTORY / "batch_methods.R", method)
    if method == "inmoose":
        script = (context.baseline_python, BASELINE_DIRECTORY / "inmoose_combat.py")
    values = values if method == "kmeans" else np.log2(values / (1 - values))
    return measure_baseline_script(context, script, values, samples)


def benchmark_batch_correction(context: BenchmarkContext) -> None:
    """Time gpumeth from betas to betas, and the baselines on precomputed M-values."""
    cohort = SimulatedCohort(50_000, 500)
    samples = cohort.samples
    complete = pd.DataFrame(cohort.generate_betas(np.arange(500)).T, cohort.probes, samples.index)
    # sva fails if a probe has under two values on a slide, so the last slide of four is complete.
    is_missing = (np.random.default_rng(2).random(complete.shape) < 0.02) & (np.arange(500) < 496)
    incomplete = complete.mask(is_missing)
    options = {"samples": samples, "device": "cpu", "workers": 1}
    correct_protected = partial(gpumeth.correct, batch="slide", keep="case + age", **options)
    correct_standard = partial(correct_protected, protect=False)
    estimate_factors = partial(
        gpumeth.factors, model="case + age", test="case", k=_FACTOR_COUNT, **options
    )
    cases = [
        ("ComBat", correct_standard, complete, ("combat", "inmoose")),
        ("ComBat, 2% missing", correct_standard, incomplete, ("combat",)),
        ("ComBat, protected", correct_protected, complete, ("inmoose",)),
        ("ComBat, protected, 2% missing", correct_protected, incomplete, ()),
        ("ComBat, nonparametric", partial(correct_standard, prior="nonparametric"), complete, ()),
        ("SVA", partial(estimate_factors, method="sva"), complete, ("sva",)),
        ("SVA, 2% missing", partial(estimate_factors, method="sva"), incomplete, ()),
        ("SmartSVA", partial(estimate_factors, method="smartsva"), complete, ("smartsva",)),
        ("ISVA", partial(estimate_factors, method="isva", model="case"), complete, ("isva",)),
        (
            "RUV-4",
            partial(estimate_factors, method="ruv4", controls=complete.index[::10]),
            complete,
            ("ruv4",),
        ),
        (
            "Harman",
            partial(correct_standard, method="harman", keep="case"),
            complete.iloc[:2000, :96],
            ("harman",),
        ),
        (
            "k-means, k = 1 to 5",
            lambda betas: fit_optimal_kmeans(np.ascontiguousarray(betas), 5),
            complete[:10_000],
            ("kmeans",),
        ),
    ]
    for label, function, values, baselines in cases:
        gpumeth_seconds = measure_seconds(
            partial(function, values), repeats=1 if "nonparametric" in label else 5
        )
        row_label = "{}, {:,} x {:,}".format(label, *values.shape)
        for name in baselines:
            print_comparison(
                row_label,
                gpumeth_seconds,
                name,
                _measure_baseline_method(context, name, values, samples),
            )
        if not baselines:
            print_row(row_label, f"{gpumeth_seconds:.3f} s")


def benchmark_biobank_correction(context: BenchmarkContext) -> None:
    store = context.work_directory / "biobank.zarr"
    common_arguments = ("--memory", "4GB", "--device", "cpu")
    commands = {
        "ComBat, protected": ("correct", store, "--batch", "slide", "--keep", "case + age"),
        "SVA": ("factors", store, "--model", "case + age", "--test", "case", "-k", _FACTOR_COUNT),
    }
    commands["SVA"] += ("--out", context.work_directory / "factors.csv")
    for probe_count, sample_count in ((60_000, 10_000), (60_000, 20_000), (160_000, 20_000)):
        SimulatedCohort(probe_count, sample_count).write_store(store)
        for label, arguments in commands.items():
            elapsed, peak_mb = measure_command(*GPUMETH_COMMAND, *arguments, *common_arguments)
            sidecar_path = context.work_directory / "factors.csv.json"
            pass_count = json.loads(sidecar_path.read_text())["passes"] if label == "SVA" else 2
            nanoseconds = elapsed / (pass_count * probe_count * sample_count) * 1e9
            rate_text = f"{pass_count} passes of {nanoseconds:.1f} ns per value"
            print_row(
                f"{label}, {probe_count:,} x {sample_count:,}, whole command",
                f"{elapsed:.1f} s, {peak_mb:.0f} MB",
                rate_text,
            )
        shutil.rmtree(store)
