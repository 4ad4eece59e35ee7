"""`compare`: the metrics of Xiong et al. (2022) and Ross et al. (2022), for layers of a store."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pandas as pd

from gpumeth.cohort.loading import CohortSelection, load_store_matrix, resolve_beta_layer
from gpumeth.cohort.matrix import BetaMatrix, Indexer, hash_ids
from gpumeth.engine.executor import Engine
from gpumeth.engine.progress import suppress_logging
from gpumeth.errors import GpumethError, format_count
from gpumeth.io.manifest.annotation import POSITION_COLUMNS, get_probe_annotation
from gpumeth.io.masks.flags import is_methylation_probe
from gpumeth.methods.association import MethodOptions
from gpumeth.methods.association.design import ModelSpec
from gpumeth.methods.association.dispatch import run_association_tests
from gpumeth.methods.batch_correction.audit import (
    compute_correction_levels,
    compute_max_differences,
)
from gpumeth.methods.batch_correction.batch_design import build_batch_labels
from gpumeth.methods.batch_correction.dispatch import BatchCorrection, CorrectionOptions
from gpumeth.stats.formula import find_missing_in_column, get_category_column
from gpumeth.stats.least_squares import build_groups, encode_groups
from gpumeth.stats.multiple_testing import adjust_benjamini_hochberg
from gpumeth.store.reader import Store
from gpumeth.store.schema import FAILED_DETECTION, PROBE
from gpumeth.utils.messages import get_logger
from gpumeth.utils.type_inference import as_text
from gpumeth_kernels.arrays import Array, to_host
from gpumeth_kernels.grouped import compute_group_moments

log = get_logger(__name__)

_ADJACENT_DISTANCE = 10  # bases
_FDR, _TOP_FRACTION = 0.05, 0.01
_LINEAR_BETA_METHOD = MethodOptions(scale="beta", standard_error="model")


@dataclass(frozen=True)
class ComparisonOptions:
    """The sample columns that the metrics use, and the random seed."""

    replicates: str | None = None
    case: str | None = None
    age: str | None = None
    batch: str | None = None
    keep: str | None = None
    seed: int = 1


def _compute_replicate_variance(matrix: BetaMatrix, name: str) -> float:
    has_label = ~find_missing_in_column(matrix.samples, name, "--replicates")
    labels = get_category_column(matrix.samples[has_label], name, "--replicates")
    codes, levels = encode_groups(labels.reindex(matrix.samples.index, fill_value=""), 2)
    if levels.empty:
        raise GpumethError(f"--replicates {name} has no value that occurs in two or more samples.")
    groups = build_groups(codes, matrix)
    means: list[np.ndarray] = []

    def process_tile(probe_slice: slice, betas: Array) -> np.ndarray:
        counts, _, sum_of_squares = compute_group_moments(betas, groups)
        group_counts = to_host((counts > 1).sum(axis=0))
        variance_sums = to_host((sum_of_squares / (counts - 1).clip(1)).sum(axis=0))
        return variance_sums[group_counts > 0] / group_counts[group_counts > 0]

    matrix.map_tiles("Comparing replicates", process_tile, means.append)
    return float(pd.Series(np.concatenate(means)).mean())


def _is_training(samples: pd.DataFrame, options: ComparisonOptions) -> np.ndarray:
    """Return a mask of two thirds of each group, splitting as few batches as possible."""
    has_slides = "slide" in samples and samples["slide"].notna().all()
    name = options.batch or ("slide" if has_slides else "")
    batches = pd.Index(build_batch_labels(samples, name)) if name else samples.index
    order = np.lexsort((hash_ids(samples.index, options.seed), hash_ids(batches, options.seed)))
    groups = as_text(samples[options.case]).iloc[order]
    rank = groups.groupby(groups).cumcount() + 0.5
    return (rank < 2 / 3 * groups.map(groups.value_counts())).to_numpy()[np.argsort(order)]


def _compute_auc(is_true: np.ndarray, scores: np.ndarray) -> float:
    ranks, positive_count = pd.Series(scores).rank().to_numpy(), is_true.sum()
    u_statistic = ranks[is_true].sum() - positive_count * (positive_count + 1) / 2
    return u_statistic / max(positive_count * (~is_true).sum(), 1)


def _measure_associations(matrix: BetaMatrix, options: ComparisonOptions) -> dict[str, float]:
    columns, metrics = {}, {}
    if options.case:
        values, is_training = matrix.samples[options.case], _is_training(matrix.samples, options)
        columns["case, in two thirds"] = values.where(is_training)
        columns["case, in one third"] = values.where(~is_training)
    if options.age:
        columns["age"] = matrix.samples[options.age]
    specs = [ModelSpec(f"`{name}`") for name in columns]
    with suppress_logging():
        results = run_association_tests(
            replace(matrix, samples=pd.DataFrame(columns)), specs, "linear", _LINEAR_BETA_METHOD
        )
    if options.case:
        train_log_p, test_log_p = (result.columns["log_p"] for result in results[:2])
        train_log_p, test_log_p = (
            log_p[~np.isnan(train_log_p + test_log_p)] for log_p in (train_log_p, test_log_p)
        )
        is_significant = adjust_benjamini_hochberg(np.exp(train_log_p)) <= _FDR
        is_positive = is_significant | (train_log_p <= np.quantile(train_log_p, _TOP_FRACTION))
        metrics = {
            "case_probes": is_significant.sum(),
            "case_auc": _compute_auc(is_positive, -test_log_p),
        }
    if options.age:
        t, df, log_p = (results[-1].columns[name] for name in ("statistic", "df", "log_p"))
        r = pd.Series(np.abs(t) / np.sqrt(t**2 + df)).dropna()
        metrics["age_probes"] = (adjust_benjamini_hochberg(np.exp(log_p)) <= _FDR).sum()
        metrics["age_correlation"] = r.nlargest(int(np.ceil(_TOP_FRACTION * len(r)))).mean()
    return metrics


def _measure_adjacent_differences(matrix: BetaMatrix, seed: int) -> dict[str, float]:
    positions = get_probe_annotation(matrix.probes).reindex(columns=["chromosome", "position"])
    positions = (
        positions.assign(row=range(len(positions)))
        .dropna()
        .sort_values(["chromosome", "position", "probe_id"])
    )
    distances = positions.groupby("chromosome")["position"].diff().astype(float).to_numpy()
    rows = positions["row"].to_numpy()
    adjacent_indices = np.flatnonzero((distances > 0) & (distances < _ADJACENT_DISTANCE))
    if not len(adjacent_indices):
        return {}
    shuffled = rows[adjacent_indices][np.argsort(hash_ids(positions.index[adjacent_indices], seed))]
    probes, pairs = np.unique(
        [rows[adjacent_indices - 1], rows[adjacent_indices], shuffled], return_inverse=True
    )
    first, *comparisons = pairs.reshape(3, -1)
    means: list[pd.DataFrame] = []

    def process_partition(samples: np.ndarray) -> pd.DataFrame:
        betas = matrix.read(probes, samples)
        differences = (
            pd.DataFrame(np.abs(betas[:, first] - betas[:, second]).T) for second in comparisons
        )
        return pd.concat([difference.mean() for difference in differences], axis=1)

    bytes_per_sample = 32 * len(probes)
    partitions = matrix.engine.split_partitions(
        np.arange(len(matrix.samples)), bytes_per_sample, matrix.sample_alignment
    )
    matrix.engine.run_tasks(
        "Comparing adjacent probes",
        process_partition,
        partitions,
        partition_bytes=bytes_per_sample * len(partitions[0]),
        on_result=means.append,
        in_order=True,
    )
    adjacent, random = pd.concat(means).astype(float).mean()
    return {"adjacent_difference": adjacent, "random_difference": random}


def _measure_batch_effects(matrix: BetaMatrix, options: ComparisonOptions) -> dict[str, float]:
    arguments = {"batch": options.batch, "keep": options.keep, "protect": False}
    fit = BatchCorrection(CorrectionOptions.resolve(arguments)).fit_matrix(matrix)
    tile_spans: list[np.ndarray] = []

    def process_tile(probe_slice: slice, betas: Array) -> np.ndarray:
        fit.adjust_tile(probe_slice, adjusted := betas.copy())
        return compute_max_differences(adjusted - betas)

    matrix.map_tiles("Measuring batch effects", process_tile, tile_spans.append)
    spans = np.concatenate(tile_spans)
    fractions = {
        f"batch_{level}": fraction for level, fraction in compute_correction_levels(spans).items()
    }
    return {"batch_difference": float(pd.Series(spans).median())} | fractions


def _mask_undetected(store: Store, matrix: BetaMatrix, columns: np.ndarray) -> BetaMatrix:
    """Return `matrix` without genotype probes and undetected values, so that layers compare."""
    matrix = matrix.filter_probes(is_methylation_probe(matrix.probes.index))
    if "flags" not in store.metadata.layers:
        return matrix
    rows = store.read_axis(PROBE, []).index.get_indexer(matrix.probes.index)

    def read_masked(probes: Indexer, samples: Indexer = slice(None)) -> Array:
        betas = matrix.read(probes, samples)
        flags = store.read_layer("flags", columns[samples], rows[probes])
        betas[flags & FAILED_DETECTION > 0] = np.nan
        return betas

    return replace(matrix, read=read_masked)


def compare_layers(
    store: Store,
    names: list[str],
    selection: CohortSelection,
    options: ComparisonOptions,
    engine: Engine,
) -> pd.DataFrame:
    beta_layers = [
        name
        for name in store.layer_names
        if name == "beta_raw" or "inputs" in store.metadata.layers[name].provenance
    ]
    names = [resolve_beta_layer(store, name) for name in dict.fromkeys(names or beta_layers)]
    columns = reduce(np.intersect1d, (selection.select_columns(store, name) for name in names))
    if not len(columns):
        raise GpumethError("The layers have no sample in common. Select a subset with --layer.")
    log.info(f"Comparing the layers on {format_count(len(columns), 'sample')}.")
    required_columns, rows = " ".join(map(str, vars(options).values())), {}
    for name in names:
        matrix = load_store_matrix(
            store,
            name,
            selection,
            engine,
            columns,
            required_columns=required_columns,
            probe_columns=POSITION_COLUMNS,
        )
        _validate_options(matrix.samples, options)
        matrix, metrics = _mask_undetected(store, matrix, columns), {}
        if options.replicates:
            metrics["replicate_variance"] = _compute_replicate_variance(matrix, options.replicates)
        metrics |= _measure_associations(matrix, options) if options.case or options.age else {}
        metrics |= _measure_adjacent_differences(matrix, options.seed)
        metrics |= _measure_batch_effects(matrix, options) if options.batch else {}
        if not metrics:
            raise GpumethError(
                "No metric can be computed: no adjacent probes have known positions. Specify "
                "--replicates, --case, --age or --batch."
            )
        rows[name] = metrics
    return pd.DataFrame.from_dict(rows, "index").rename_axis("layer")


def _validate_options(samples: pd.DataFrame, options: ComparisonOptions) -> None:
    if options.batch:
        CorrectionOptions.resolve({"batch": options.batch, "keep": options.keep})
    if options.case:
        labelled_samples = samples[~find_missing_in_column(samples, options.case, "--case")]
        group_sizes = get_category_column(labelled_samples, options.case, "--case").value_counts()
        if len(group_sizes) != 2 or group_sizes.min() < 6:
            raise GpumethError(f"--case {options.case} must have two groups of 6 or more samples.")
    if options.age and (
        find_missing_in_column(samples, options.age, "--age").all()
        or samples[options.age].dtype.kind not in "fiu"
    ):
        raise GpumethError(f"--age {options.age} must be a numeric column.")
