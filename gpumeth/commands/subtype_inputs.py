"""Code common to `select`, `cluster` and `embed`: feature options, and loading the cohort."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from gpumeth.arguments import as_store, is_path, load_cohort, make_engine, parse_selection
from gpumeth.errors import GpumethError
from gpumeth.options import FIGURE_FILE, CohortOptions, DataFrame, Option
from gpumeth.utils.filesystem import PathLike

if TYPE_CHECKING:
    from gpumeth.cohort.matrix import BetaMatrix


TopProbes = Annotated[
    int | None,
    Option("The number of most variable probes to use. Default without a probe list: 1000."),
]
PlotFile = Annotated[PathLike | None, Option("Write a figure: .png, .pdf or .svg."), FIGURE_FILE]


def load_subtype_cohort(
    source: Any, columns: Sequence[str], options: CohortOptions, *, with_genes: bool = False
) -> tuple["BetaMatrix", dict[str, Any]]:
    """Return the matrix with these sample `columns`, and the sidecar entries of its inputs."""
    from gpumeth.cohort.loading import load_store_matrix, resolve_beta_layer
    from gpumeth.io.manifest.annotation import ANNOTATION_COLUMNS, POSITION_COLUMNS
    from gpumeth.stats.formula import find_missing_in_column
    from gpumeth.store.reader import Store

    if is_path(source):
        store, selection = Store(as_store(source)), parse_selection(options, is_store=True)
        layer, engine = resolve_beta_layer(store, selection.layer), make_engine(options)
        matrix = load_store_matrix(
            store,
            layer,
            selection,
            engine,
            required_columns=" ".join(columns),
            probe_columns=ANNOTATION_COLUMNS if with_genes else POSITION_COLUMNS,
        )
        sidecar = {"layer": layer} | selection.describe_inputs(store, [layer])
    else:
        matrix, sidecar = load_cohort(source, options, with_genes=with_genes), {}
    for name in columns:
        if find_missing_in_column(matrix.samples, name, "--labels or --colour").all():
            raise GpumethError(f"No sample has a value for {name}.")
    return matrix, sidecar


def reindex_by_sample(table: DataFrame, matrix: "BetaMatrix") -> DataFrame:
    """Return `table` in the sample order of `matrix`, with missing values for omitted samples."""
    return table.reindex(matrix.samples.index).rename_axis("sample_id")
