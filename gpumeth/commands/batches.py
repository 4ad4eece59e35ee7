"""`gpumeth batches`."""

from typing import Annotated

from gpumeth.arguments import as_path, as_store
from gpumeth.commands.declaration import command
from gpumeth.errors import format_count
from gpumeth.options import DataFrame, IncludeFailed, Option, StorePath, TableOutput, Where
from gpumeth.registry import Arguments


def _print_batches(table: DataFrame, arguments: Arguments) -> None:
    batch_count = table["batch"].nunique()
    noun = "batch" if batch_count == 1 else "batches"
    print(f"{arguments['out']}: {format_count(len(table), 'sample')} in {batch_count:,} {noun}.")


@command("batches", 22, summarize=_print_batches)
def batches(
    store: StorePath,
    *,
    out: TableOutput = None,
    layer: Annotated[str, Option("A layer normalized with GMQN.")] = "beta",
    k: Annotated[int | None, Option("The number of batches. Default: estimated.")] = None,
    where: Where = None,
    include_failed: IncludeFailed = False,
) -> DataFrame:
    """Infer batches from the arrays' signal distributions.

    Returns
    -------
    DataFrame
        Each sample's `batch`, and the eight parameters of its GMQN fit.
    """
    from gpumeth.io.tables.writer import resolve_table_file
    from gpumeth.methods.normalization.batch_discovery import find_batches
    from gpumeth.store.reader import Store

    output_file = None if out is None else resolve_table_file(as_path(out))
    table = find_batches(Store(as_store(store)), layer, where, k, include_failed)
    if output_file:
        output_file.write_frame(table)
    return table
