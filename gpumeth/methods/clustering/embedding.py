"""Low-dimensional embeddings of samples, for `embed`."""

import pandas as pd

from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError
from gpumeth.methods.clustering import (
    DEFAULT_NEIGHBOUR_COUNT,
    DEFAULT_PERPLEXITY,
    EMBEDDING_METHODS,
    EmbeddingOptions,
)
from gpumeth.methods.clustering.estimators import EstimatorFactory
from gpumeth.methods.clustering.features import FeatureMatrix
from gpumeth.methods.clustering.partitioning import COMPONENT_COUNT


def _resolve_bounded_option(
    option: str, value: float | None, default: float, minimum: int, maximum: int
) -> float:
    if value is not None and not minimum <= value <= maximum:
        raise GpumethError(
            f"{option} cannot be {value:g}. These samples allow {minimum} to {maximum:,}."
        )
    return min(default, maximum) if value is None else value


def embed_by_pca(features: FeatureMatrix, options: EmbeddingOptions, _: Engine) -> pd.DataFrame:
    points, variance_ratios = features.compute_components(options["k"])
    table = pd.DataFrame(points)
    table.attrs["variance_explained"] = variance_ratios.tolist()
    return table


def embed_by_tsne(
    features: FeatureMatrix, options: EmbeddingOptions, engine: Engine
) -> pd.DataFrame:
    maximum = len(features.samples) - 1
    default = min(DEFAULT_PERPLEXITY, maximum / 3)
    perplexity = _resolve_bounded_option("--perplexity", options["perplexity"], default, 1, maximum)
    points = features.compute_components(COMPONENT_COUNT)[0]
    return pd.DataFrame(EstimatorFactory(engine, options["seed"]).fit_tsne(points, perplexity))


def embed_by_umap(
    features: FeatureMatrix, options: EmbeddingOptions, engine: Engine
) -> pd.DataFrame:
    maximum = len(features.samples) - 1
    count = _resolve_bounded_option(
        "--neighbours", options["neighbours"], DEFAULT_NEIGHBOUR_COUNT, 2, maximum
    )
    points = features.compute_components(COMPONENT_COUNT)[0]
    return pd.DataFrame(EstimatorFactory(engine, options["seed"]).fit_umap(points, int(count)))


def embed_samples(
    features: FeatureMatrix, method: str, options: EmbeddingOptions, engine: Engine
) -> pd.DataFrame:
    spec = EMBEDDING_METHODS[method]
    if len(features.samples) < spec.min_sample_count or len(features.probes) < 2:
        raise GpumethError(
            f"{method} needs {spec.min_sample_count} or more samples, and 2 probes that vary."
        )
    table = spec.load()(features, options, engine).astype(float).set_axis(features.samples)
    return table.rename(columns=lambda index: f"{spec.column_prefix or method}{index + 1}")
