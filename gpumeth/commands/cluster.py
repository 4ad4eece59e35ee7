"""`gpumeth cluster`."""

from typing import Annotated, Unpack

from gpumeth.arguments import as_list, as_path, parse_table_path
from gpumeth.commands.declaration import command
from gpumeth.commands.subtype_inputs import (
    PlotFile,
    TopProbes,
    load_subtype_cohort,
    reindex_by_sample,
)
from gpumeth.commands.summaries import EXIT_PARTIAL_FAILURE
from gpumeth.errors import format_count
from gpumeth.methods.clustering import CLUSTERING_METHODS, ClusteringOptions
from gpumeth.options import (
    TABLE_FILE,
    CohortOptions,
    DataFrame,
    Option,
    ResultOutput,
    Source,
    Texts,
)
from gpumeth.registry import Arguments, PipelineStep
from gpumeth.utils.filesystem import PathLike


class ClusterOptions(ClusteringOptions, CohortOptions, total=False):
    pass


def _print_clusters(table: DataFrame, arguments: Arguments) -> int | None:
    clusters = table["cluster"]
    count_text = format_count(clusters[clusters != "noise"].nunique(), "cluster")
    print(f"{arguments['out']}: {count_text} of {format_count(clusters.count(), 'sample')}.")
    if arguments["labels"]:
        print(
            f"Against {arguments['labels']}: adjusted Rand index {table.attrs['ari']:.3f}, "
            f"misclassification {table.attrs['misclassification']:.1%}."
        )
    return EXIT_PARTIAL_FAILURE if clusters.hasnans else None


@command("cluster", 71, summarize=_print_clusters, pipeline_step=PipelineStep())
def cluster(
    source: Source,
    *,
    method: Annotated[
        str, Option("The clustering method.", choices=CLUSTERING_METHODS)
    ] = CLUSTERING_METHODS.default_method,
    top: TopProbes = None,
    labels: Annotated[str | None, Option("Compare the clusters with this sample column.")] = None,
    colour: Annotated[Texts, Option("Show this sample column in the heatmap.")] = (),
    out: ResultOutput = None,
    tree: Annotated[PathLike | None, Option("Write the cluster hierarchy."), TABLE_FILE] = None,
    memberships: Annotated[
        PathLike | None, Option("Write the soft memberships."), TABLE_FILE
    ] = None,
    plot: PlotFile = None,
    **options: Unpack[ClusterOptions],
) -> DataFrame:
    """Cluster samples into methylation subtypes.

    Returns
    -------
    DataFrame
        Each sample's `cluster`. With `labels`, `.attrs` has the adjusted Rand index and the
        misclassification rate.
    """
    import pandas as pd

    from gpumeth.io.tables.sidecars import write_table_with_sidecar
    from gpumeth.methods.clustering.dispatch import compute_agreement, find_clusters
    from gpumeth.methods.clustering.features import load_features
    from gpumeth.stats.formula import find_missing_in_column, get_category_column
    from gpumeth_kernels.arrays import to_host

    arguments = {**options, "tree": tree, "memberships": memberships}
    method_options = CLUSTERING_METHODS.resolve_options(method, arguments)
    output_file, tree_file, memberships_file = map(parse_table_path, (out, tree, memberships))
    figure_path = as_path(plot) if plot else None
    sample_columns = as_list(labels) + as_list(colour)
    matrix, sidecar = load_subtype_cohort(source, sample_columns, options)
    samples = matrix.samples
    known_labels = labels and get_category_column(
        samples[~find_missing_in_column(samples, labels, "")], labels, "--labels"
    )
    features = load_features(matrix, top, has_probe_list=options.get("probes") is not None)
    result = find_clusters(features, method, method_options, matrix.engine)
    table = reindex_by_sample(result.table, matrix)
    table.attrs = {"method": method, "probes": len(features.probes)}
    table.attrs.update(sidecar.items())
    if isinstance(known_labels, pd.Series):
        is_tree = result.tree is not None
        scores = compute_agreement(result.table["cluster"], known_labels, is_tree=is_tree)
        table.attrs.update(scores.items())
    if output_file:
        write_table_with_sidecar(output_file.path, table)
    if tree_file and result.tree is not None:
        tree_file.write_frame(result.tree)
    if memberships_file and result.memberships is not None:
        memberships_file.write_frame(reindex_by_sample(result.memberships, matrix))
    if figure_path:
        from gpumeth.reporting.plots.clustering import plot_cluster_heatmap
        from gpumeth.reporting.plots.common import save_figure

        phenotypes = samples[list(dict.fromkeys(sample_columns))]
        annotations = pd.concat([table["cluster"], phenotypes], axis=1)
        betas = pd.DataFrame(to_host(features.betas), features.samples)
        save_figure(plot_cluster_heatmap(betas, annotations), figure_path)
    return table
