"""Filters and clustering against their baselines."""

from functools import partial

import diptest
import numpy as np
import pandas as pd
from scipy import special, stats
from scipy.cluster import hierarchy
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline

import gpumeth
from bench.batch_effects import measure_baseline_script
from bench.timing import (
    BASELINE_DIRECTORY,
    BenchmarkContext,
    measure_cpu_seconds,
    print_comparison,
    print_row,
)
from gpumeth.methods.feature_selection.filters import QUANTILES

_SINGLE_CORE = {"device": "cpu", "workers": 1}


def simulate_subtype_betas(
    probe_count: int, sample_count: int, subtype_count: int = 4
) -> pd.DataFrame:
    """Return betas with precisions from 5 to 200. Every tenth probe differs between subtypes."""
    rng = np.random.default_rng(1)
    mean = np.tile(rng.beta(0.6, 0.6, (probe_count, 1)).clip(0.03, 0.97), subtype_count)
    mean[::10] = rng.uniform(0.1, 0.9, mean[::10].shape)
    mean = mean[:, np.arange(sample_count) % subtype_count]
    precision = 5 * 40 ** rng.random((probe_count, 1))
    values = rng.beta(mean * precision, (1 - mean) * precision).clip(1e-6, 1 - 1e-6)
    return pd.DataFrame(
        values, map("cg{:08}".format, range(probe_count)), map("S{}".format, range(sample_count))
    )


def compute_scipy_tm_gof(x: np.ndarray) -> np.ndarray:
    mean = x.mean(axis=1, keepdims=True)
    precision = mean * (1 - mean) / x.var(axis=1, ddof=1, keepdims=True) - 1
    y = special.betainc(mean * precision, (1 - mean) * precision, x)
    mean, sd = y.mean(axis=1), y.std(axis=1, ddof=1)
    return np.hypot((mean - 0.5) / mean.std(), (sd - 12**-0.5) / sd.std())


def compute_scipy_filters(x: np.ndarray) -> None:
    """Compute the scores only, with no ranks or summaries."""
    mean = x.mean(axis=1, keepdims=True)
    precision = mean * (1 - mean) / x.var(axis=1, ddof=1, keepdims=True) - 1
    shapes = mean * precision, (1 - mean) * precision
    uniform = special.betainc(*shapes, x)
    uniform.mean(axis=1), uniform.std(axis=1), np.log2(x / (1 - x)).std(axis=1)
    np.abs(np.quantile(uniform, QUANTILES, axis=1).T - QUANTILES).sum(axis=1)
    np.abs(np.quantile(x, QUANTILES, axis=1).T - special.betaincinv(*shapes, QUANTILES)).sum(axis=1)
    stats.median_abs_deviation(x, axis=1)
    for row in x:
        diptest.dipstat(row)


def benchmark_filters(_: BenchmarkContext) -> None:
    for shape in ((50_000, 500), (2500, 10_000), (450_000, 24)):
        betas, size_label = simulate_subtype_betas(*shape), "{:,} x {:,}".format(*shape)
        select, rows = partial(gpumeth.select, betas, **_SINGLE_CORE), np.ascontiguousarray(betas)
        baseline_seconds = measure_cpu_seconds(partial(compute_scipy_tm_gof, rows), 1)
        print_comparison(
            f"TM-GOF, {size_label}",
            measure_cpu_seconds(partial(select, by="tm-gof")),
            "SciPy",
            baseline_seconds,
        )
        baseline_seconds = measure_cpu_seconds(partial(compute_scipy_filters, rows), 1)
        print_comparison(
            f"All filters, {size_label}",
            measure_cpu_seconds(partial(select, by="all")),
            "SciPy",
            baseline_seconds,
        )
        baseline_seconds = measure_cpu_seconds(lambda: [diptest.dipstat(row) for row in rows])  # noqa: B023
        print_comparison(
            f"Dip, {size_label}",
            measure_cpu_seconds(partial(select, by="dip")),
            "diptest",
            baseline_seconds,
        )


def benchmark_clustering(context: BenchmarkContext) -> None:
    for sample_count in (200, 10_000):
        betas, size_label = simulate_subtype_betas(1000, sample_count), f"1,000 x {sample_count:,}"
        cluster = partial(gpumeth.cluster, betas, **_SINGLE_CORE)
        points = np.ascontiguousarray(betas.T)
        # R needs the full distance matrix, and hours, for 10,000 samples.
        script = ("Rscript", BASELINE_DIRECTORY / "rpmm.R")
        samples = pd.DataFrame(index=betas.columns)
        if sample_count == 200:
            print_comparison(
                f"RPMM, {size_label}",
                measure_cpu_seconds(cluster),
                "R's RPMM",
                measure_baseline_script(context, script, betas, samples),
            )
        else:
            print_row(f"RPMM, {size_label}", f"{measure_cpu_seconds(cluster, 1):.2f} s")
        cases = {
            "hierarchical": ({"k": 4}, "SciPy", partial(hierarchy.linkage, method="ward")),
            "kmeans": ({"k": 4}, "scikit-learn", KMeans(4, n_init=10, random_state=1).fit),
            "hdbscan": (
                {},
                "scikit-learn",
                make_pipeline(PCA(50), HDBSCAN(max(sample_count // 100, 5), copy=True)).fit,
            ),
        }
        for method, (options, baseline_name, fit) in cases.items():
            gpumeth_seconds = measure_cpu_seconds(partial(cluster, method=method, **options), 1)
            print_comparison(
                f"{method}, {size_label}",
                gpumeth_seconds,
                baseline_name,
                measure_cpu_seconds(partial(fit, points), 1),
            )
        gpumeth_seconds = measure_cpu_seconds(partial(gpumeth.embed, betas, **_SINGLE_CORE))
        print_comparison(
            f"PCA, {size_label}",
            gpumeth_seconds,
            "scikit-learn",
            measure_cpu_seconds(partial(PCA(10).fit_transform, points)),
        )
