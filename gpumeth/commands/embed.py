"""`gpumeth embed`."""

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
from gpumeth.methods.clustering import EMBEDDING_METHODS, EmbeddingOptions
from gpumeth.options import CohortOptions, DataFrame, Option, ResultOutput, Source
from gpumeth.registry import Arguments, PipelineStep


class EmbedOptions(EmbeddingOptions, CohortOptions, total=False):
    pass


def _print_sample_count(table: DataFrame, arguments: Arguments) -> int | None:
    first_column = table.iloc[:, 0]
    print(f"{arguments['out']}: {format_count(first_column.count(), 'sample')}.")
    return EXIT_PARTIAL_FAILURE if first_column.hasnans else None


@command("embed", 72, summarize=_print_sample_count, pipeline_step=PipelineStep())
def embed(
    source: Source,
    *,
    method: Annotated[
        str, Option("The embedding method.", choices=EMBEDDING_METHODS)
    ] = EMBEDDING_METHODS.default_method,
    top: TopProbes = None,
    colour: Annotated[str | None, Option("Colour the plot by this sample column.")] = None,
    out: ResultOutput = None,
    plot: PlotFile = None,
    **options: Unpack[EmbedOptions],
) -> DataFrame:
    """Embed samples in low dimensions with PCA, t-SNE or UMAP.

    Returns
    -------
    DataFrame
        Each sample's coordinates: `k` for PCA, and otherwise two.
    """
    from gpumeth.io.tables.sidecars import write_table_with_sidecar
    from gpumeth.methods.clustering.embedding import embed_samples
    from gpumeth.methods.clustering.features import load_features

    method_options = EMBEDDING_METHODS.resolve_options(method, options)
    output_file, figure_path = parse_table_path(out), as_path(plot) if plot else None
    matrix, sidecar = load_subtype_cohort(source, as_list(colour), options)
    features = load_features(matrix, top, has_probe_list=options.get("probes") is not None)
    coordinates = embed_samples(features, method, method_options, matrix.engine)
    table = reindex_by_sample(coordinates, matrix)
    table.attrs |= {"method": method, "probes": len(features.probes)} | sidecar
    if output_file:
        write_table_with_sidecar(output_file.path, table)
    if figure_path:
        from gpumeth.reporting.plots.clustering import plot_embedding
        from gpumeth.reporting.plots.common import save_figure

        save_figure(plot_embedding(table, matrix.samples[colour] if colour else None), figure_path)
    return table
