"""`gpumeth compare`."""

from typing import Annotated, TypedDict, Unpack

from gpumeth.arguments import as_list, as_store, make_engine, parse_selection, parse_table_path
from gpumeth.commands.declaration import command
from gpumeth.options import TABLE_FILE, CohortOptions, DataFrame, Option, Seed, StorePath, Texts
from gpumeth.registry import Arguments
from gpumeth.utils.filesystem import PathLike


class _CompareCliOptions(TypedDict, total=False):
    layer: Annotated[Texts | None, Option("A layer to compare. Default: all with betas.")]


def _run_cli(arguments: Arguments) -> None:
    options = {name: value for name, value in arguments.items() if name != "layer"}
    table = compare(layers=arguments.get("layer", ()), **options)
    print(table.T.to_string(float_format="{:.4g}".format))


@command("compare", 43, run_cli=_run_cli, cli_options=_CompareCliOptions)
def compare(
    store: StorePath,
    *,
    layers: Annotated[
        Texts, Option("The layers to compare. Default: all with betas.", is_python_only=True)
    ] = (),
    replicates: Annotated[str | None, Option("The sample column of replicate groups.")] = None,
    case: Annotated[str | None, Option("A sample column of two groups.")] = None,
    age: Annotated[str | None, Option("The sample column of ages.")] = None,
    batch: Annotated[str | None, Option("The sample column of batches.")] = None,
    keep: Annotated[str | None, Option("The biological covariates to preserve, or none.")] = None,
    out: Annotated[PathLike | None, Option("Also write the table."), TABLE_FILE] = None,
    seed: Seed = 1,
    **options: Unpack[CohortOptions],
) -> DataFrame:
    """Compare layers by noise, biological signal and batch effects.

    Each sample column that is given adds its metrics. The metric of adjacent CpGs needs only the
    probes' positions.

    Returns
    -------
    DataFrame
        A row for each layer.
    """
    from gpumeth.methods.evaluation import ComparisonOptions, compare_layers
    from gpumeth.store.reader import Store

    output_file, selection = parse_table_path(out), parse_selection(options, is_store=True)
    layer_names = as_list(layers) + as_list(selection.layer)
    comparison = ComparisonOptions(replicates, case, age, batch, keep, seed)
    reader, engine = Store(as_store(store)), make_engine(options)
    table = compare_layers(reader, layer_names, selection, comparison, engine)
    if output_file:
        output_file.write_frame(table)
    return table
