"""Clustering and embedding of samples."""

from dataclasses import dataclass
from typing import Annotated, TypedDict

from gpumeth.options import Option, Seed
from gpumeth.registry import MethodSpec, MethodTable

LINKAGES = ("ward", "average", "complete", "single")
DEFAULT_PERPLEXITY, DEFAULT_NEIGHBOUR_COUNT = 30, 15


class ClusteringOptions(TypedDict, total=False):
    k: Annotated[int | None, Option("The number of clusters; for rpmm, the maximum.", minimum=2)]
    depth: Annotated[int | None, Option("The maximum depth of the tree.", minimum=1)]
    linkage: Annotated[str, Option("The linkage.", choices=LINKAGES, default="ward")]
    smallest: Annotated[int | None, Option("The minimum cluster size.", minimum=2)]
    seed: Seed


# An entry point takes `(features, options, engine)`, and returns `dispatch.ClusteringResult`.
CLUSTERING_METHODS = MethodTable(
    ClusteringOptions,
    {
        "rpmm": MethodSpec(
            f"{__name__}.rpmm:cluster_by_rpmm",
            options=("k", "depth", "tree", "memberships"),
            title="RPMM",
            citation="Houseman et al. 2008, BMC Bioinformatics 9:365",
        ),
        "hierarchical": MethodSpec(
            f"{__name__}.partitioning:cluster_hierarchically", options=("k", "linkage")
        ),
        "kmeans": MethodSpec(f"{__name__}.partitioning:cluster_by_kmeans", options=("k",)),
        "hdbscan": MethodSpec(
            f"{__name__}.partitioning:cluster_by_hdbscan",
            options=("smallest",),
            title="HDBSCAN",
            citation="Campello et al. 2013, Lecture Notes in Computer Science 7819:160",
        ),
    },
)


class EmbeddingOptions(TypedDict, total=False):
    k: Annotated[int, Option("The number of components.", default=10, minimum=2)]
    perplexity: Annotated[
        float | None, Option(f"The perplexity. Default: up to {DEFAULT_PERPLEXITY}.")
    ]
    neighbours: Annotated[
        int | None, Option(f"The number of neighbours. Default: up to {DEFAULT_NEIGHBOUR_COUNT}.")
    ]
    seed: Seed


@dataclass(frozen=True)
class EmbeddingSpec(MethodSpec):
    """The entry point takes `(features, options, engine)`, and returns an unlabelled DataFrame."""

    column_prefix: str = ""  # defaults to the method's name
    min_sample_count: int = 5


EMBEDDING_METHODS = MethodTable(
    EmbeddingOptions,
    {
        "pca": EmbeddingSpec(
            f"{__name__}.embedding:embed_by_pca",
            options=("k",),
            column_prefix="pc",
            min_sample_count=3,
        ),
        "tsne": EmbeddingSpec(
            f"{__name__}.embedding:embed_by_tsne",
            options=("perplexity",),
            title="t-SNE",
            citation="van der Maaten and Hinton 2008, Journal of Machine Learning Research 9:2579",
        ),
        "umap": EmbeddingSpec(
            f"{__name__}.embedding:embed_by_umap",
            options=("neighbours",),
            title="UMAP",
            citation="McInnes et al. 2018, arXiv:1802.03426",
        ),
    },
)
