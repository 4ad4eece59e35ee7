"""`gpumeth audit` and `gpumeth intersect`."""

from collections.abc import Sequence
from typing import Annotated, Any, Unpack

from gpumeth.arguments import (
    as_list,
    as_path,
    as_store,
    as_table,
    is_path,
    load_cohort,
    load_layer_pair,
    make_engine,
    parse_selection,
    read_cell_fractions,
)
from gpumeth.commands.declaration import command
from gpumeth.commands.summaries import print_probe_count
from gpumeth.errors import GpumethError
from gpumeth.options import CohortOptions, DataFrame, InputFile, Option, Table, TableOutput, Texts


@command("audit", 41, summarize=print_probe_count)
def audit(
    source: Annotated[
        Any,
        Option(
            "The store. In Python, `before` and `after` may be betas in memory instead.",
            flag="STORE",
            is_required_by_cli=True,
        ),
    ] = None,
    *,
    before: Annotated[
        Any, Option("The uncorrected layer. Default: the input of the corrected one.")
    ] = None,
    after: Annotated[Any, Option("The corrected layer.")],
    batch: Annotated[str, Option("The sample column of batches.")],
    set_aside: Annotated[
        Texts, Option("Exclude these batches when choosing the number of clusters.")
    ] = (),
    cells: Annotated[
        Table | None, Option("A table of cell fractions by sample."), InputFile()
    ] = None,
    out: TableOutput = None,
    **options: Unpack[CohortOptions],
) -> DataFrame:
    """Classify each probe by how batch correction affected it.

    Returns
    -------
    DataFrame
        A row for each probe, with its clusters, the correction's effect and its `verdict`.
    """
    import numpy as np

    from gpumeth.cohort.loading import load_store_matrix, resolve_beta_layer
    from gpumeth.io.tables.writer import resolve_table_file
    from gpumeth.methods.batch_correction.audit_driver import audit_matrices
    from gpumeth.store.reader import Store

    output_file = resolve_table_file(as_path(out)) if out else None
    fractions = None if cells is None else read_cell_fractions(cells)
    if is_path(source):
        store, selection = Store(as_store(source)), parse_selection(options, is_store=True)
        after_layer = store.get_valid_layer(after)
        if fractions:
            fractions.check_up_to_date(store)
        before = before or (
            after_layer.provenance["inputs"]["layers"][0] if after_layer.is_corrected else None
        )
        if not before:
            raise GpumethError(f"Layer {after} is not a corrected layer. Specify --before too.")
        layer_names = [resolve_beta_layer(store, name) for name in (before, after)]
        engine = make_engine(options)
        old_columns, new_columns = (selection.select_columns(store, name) for name in layer_names)
        columns = np.intersect1d(old_columns, new_columns)
        if not len(columns):
            raise GpumethError(f"Layers {before} and {after} have no sample in common.")
        before_matrix, after_matrix = (
            load_store_matrix(store, name, selection, engine, columns, required_columns=batch)
            for name in layer_names
        )
    elif isinstance(after, str):
        before_matrix, after_matrix = load_layer_pair(source, before, after, options)
    else:
        before_matrix, after_matrix = (
            load_cohort(betas, options) for betas in (source if before is None else before, after)
        )
    excluded_batches = [
        part.strip() for item in as_list(set_aside) for part in str(item).split(",")
    ]
    table = audit_matrices(before_matrix, after_matrix, batch, excluded_batches, fractions)
    if output_file:
        output_file.write_frame(table)
    return table


@command("intersect", 42, summarize=print_probe_count)
def intersect(
    audits: Annotated[
        Sequence[Table], Option("Tables from `gpumeth audit`, or lists of probes."), InputFile()
    ],
    *,
    verdict: Annotated[str, Option("The classification: erroneous or susceptible.")] = "erroneous",
    least: Annotated[int | None, Option("The minimum number of audits. Default: all.")] = None,
    out: TableOutput = None,
) -> DataFrame:
    """List the probes that several audits classify the same way.

    Returns
    -------
    DataFrame
        A row for each of those probes.
    """
    from gpumeth.io.tables.writer import resolve_table_file
    from gpumeth.methods.batch_correction.audit_driver import intersect_lists

    table = intersect_lists(list(map(as_table, as_list(audits))), verdict, least)
    if out:
        resolve_table_file(as_path(out)).write_frame(table)
    return table
