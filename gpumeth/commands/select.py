"""`gpumeth select`."""

from collections.abc import Sequence
from typing import Annotated, Unpack

from gpumeth.arguments import parse_table_path, resolve_probe_ids
from gpumeth.commands.declaration import command
from gpumeth.commands.subtype_inputs import load_subtype_cohort
from gpumeth.commands.summaries import print_probe_count
from gpumeth.errors import GpumethError
from gpumeth.methods.feature_selection import (
    DEFAULT_MIN_PRESENT_FRACTION,
    METHODS,
    RANK_SUMMARIES,
    MethodOptions,
)
from gpumeth.options import (
    ID_FILE,
    TABLE_FILE,
    CohortOptions,
    DataFrame,
    Option,
    Source,
    TableOutput,
)
from gpumeth.registry import PipelineStep
from gpumeth.utils.filesystem import PathLike


class SelectOptions(MethodOptions, CohortOptions, total=False):
    pass


@command(
    "select",
    70,
    summarize=print_probe_count,
    pipeline_step=PipelineStep(reads_annotation_tables=True),
)
def select(
    source: Source,
    *,
    by: Annotated[
        str,
        Option(f"A filter, or a summary of ranks ({', '.join(RANK_SUMMARIES)}).", choices=METHODS),
    ] = "hybrid",
    top: Annotated[int | None, Option("The number of probes to keep. Default: all.")] = None,
    autosomes: Annotated[bool, Option("Omit the X and Y chromosomes.")] = False,
    mask: Annotated[
        PathLike | Sequence[str] | None, Option("Omit the probes in this list of ids."), ID_FILE
    ] = None,
    drop_outliers: Annotated[
        bool, Option("Omit probes with a value 3 IQR from the median.")
    ] = False,
    least_present: Annotated[
        float, Option("The minimum fraction of samples in which a probe has a value.")
    ] = DEFAULT_MIN_PRESENT_FRACTION,
    out: TableOutput = None,
    context: Annotated[
        PathLike | None, Option("Write the genomic context of the top probes."), TABLE_FILE
    ] = None,
    **options: Unpack[SelectOptions],
) -> DataFrame:
    """Rank CpGs for feature selection before clustering.

    Returns
    -------
    DataFrame
        Each probe's `score` and `rank`, the best first.
    """
    from gpumeth.methods.feature_selection.enrichment import (
        compute_context_enrichment,
        get_context_categories,
    )
    from gpumeth.methods.feature_selection.ranking import EligibilityCriteria, rank_probes

    method_options = METHODS.resolve_options(by, options)
    output_file, context_file = parse_table_path(out), parse_table_path(context)
    if context_file and top is None:
        raise GpumethError("--context describes the top probes, so give their number with --top.")
    criteria = EligibilityCriteria(
        autosomes, resolve_probe_ids(mask) or (), drop_outliers, least_present
    )
    matrix, _ = load_subtype_cohort(source, [], options, with_genes=context_file is not None)
    categories = get_context_categories(matrix.probes) if context_file else None
    table, rows = rank_probes(matrix, by, method_options, criteria, top)
    table = matrix.load_flags().select_rows(rows).append_to(table)
    if output_file:
        output_file.write_frame(table, matrix.engine.worker_count)
    if context_file and categories is not None:
        context_file.write_frame(compute_context_enrichment(categories, table.index))
    return table
