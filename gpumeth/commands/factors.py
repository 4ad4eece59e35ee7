"""`gpumeth factors`."""

import shlex
from typing import Annotated, Any, Unpack

from gpumeth.arguments import (
    as_path,
    as_store,
    format_cli_flags,
    format_missing_values,
    get_selection_options,
    is_path,
    load_cohort,
    make_engine,
    open_source_store,
    parse_missing_values,
    parse_selection,
    resolve_betas,
    resolve_probe_ids,
)
from gpumeth.commands.declaration import command
from gpumeth.errors import GpumethError, format_count, validate_choice
from gpumeth.methods.latent_factors import (
    CONTROL_RULES,
    COUNT_ESTIMATORS,
    EMPIRICAL,
    LOW_VARIANCE,
    METHODS,
    SIGNAL_CONTROLS,
    MethodOptions,
)
from gpumeth.options import (
    TABLE_FILE,
    CohortOptions,
    DataFrame,
    MissingValues,
    Option,
    ResultOutput,
    Source,
    Table,
)
from gpumeth.registry import Arguments, PipelineStep
from gpumeth.utils.filesystem import PathLike


class FactorsOptions(MethodOptions, CohortOptions, total=False):
    pass


def _validate_count(k: int | str) -> None:
    if not str(k).lstrip("-").isdecimal():
        validate_choice("-k", str(k), COUNT_ESTIMATORS)


def _print_factors(table: DataFrame, arguments: Arguments) -> None:
    print(
        f"{arguments['out']}: {format_count(table.shape[1], 'factor')} for {len(table):,} samples. "
        f"Passes over the store: {table.attrs['passes']}."
    )


@command("factors", 52, summarize=_print_factors, pipeline_step=PipelineStep())
def factors(
    source: Source,
    *,
    method: Annotated[str, Option("The method.", choices=METHODS)] = METHODS.default_method,
    model: Annotated[
        str | None, Option('All known covariates, as in "case + age".', is_formula=True)
    ] = None,
    test: Annotated[str | None, Option("The terms of interest.", is_formula=True)] = None,
    k: Annotated[
        int | str | None,
        Option(
            "The number of factors, or its estimator: permutation or rmt.", validate=_validate_count
        ),
    ] = None,
    missing_values: MissingValues = None,
    out: ResultOutput = None,
    associations: Annotated[
        PathLike | None,
        Option("Write each factor's association with each sample column."),
        TABLE_FILE,
    ] = None,
    **options: Unpack[FactorsOptions],
) -> DataFrame:
    """Estimate surrogate variables or other latent factors.

    Returns
    -------
    DataFrame
        A row for each sample that has no missing covariate.
    """
    from functools import partial

    from gpumeth.cohort.loading import load_store_matrix, resolve_beta_layer
    from gpumeth.io.tables.sidecars import write_table_with_sidecar
    from gpumeth.io.tables.writer import resolve_table_file
    from gpumeth.methods.latent_factors.dispatch import FactorRequest, estimate_factors
    from gpumeth.methods.latent_factors.driver import read_control_signals
    from gpumeth.stats.formula import find_model_rows, list_variables
    from gpumeth.store.reader import Store
    from gpumeth.store.result_status import compute_inputs_digest

    output_file, associations_file = (
        resolve_table_file(as_path(path)) if path else None for path in (out, associations)
    )
    method_options, controls = METHODS.resolve_options(method, options), options.get("controls")
    user_arguments: dict[str, Any] = {"method": method, "model": model, "test": test, "k": k}
    user_arguments |= {**method_options, "missing_values": format_missing_values(missing_values)}
    user_arguments |= get_selection_options(options, "layer") | {"out": out}
    flags = format_cli_flags(user_arguments)
    store = Store(as_store(source)) if is_path(source) else None
    if store:
        selection = parse_selection(options, is_store=True)
        layer = resolve_beta_layer(store, selection.layer)
        matrix = load_store_matrix(
            store, layer, selection, make_engine(options), required_columns=f"{model} {test}"
        )
    else:
        matrix = load_cohort(source := resolve_betas(source, options), options)
    formulas = {"--model": model, "--test": test}
    missing_codes = parse_missing_values(missing_values)
    rows = find_model_rows(matrix.samples, formulas, missing_codes, "`factors`")
    matrix = matrix.take_samples(rows)
    control_source: Any = controls.lower() if isinstance(controls, str) else None
    if control_source in SIGNAL_CONTROLS:
        if not (origin := store or open_source_store(source)):
            raise GpumethError(
                f"controls={control_source!r} needs a store that was made from IDAT files."
            )
        control_source = partial(read_control_signals, origin, control_source, matrix)
    elif control_source not in (EMPIRICAL, LOW_VARIANCE):
        if isinstance(controls, str) and not as_path(controls).exists():
            validate_choice("--controls, unless it is a file,", controls, CONTROL_RULES)
        control_source = resolve_probe_ids(controls)
    request = FactorRequest(method, model, test, k, control_source, method_options)
    table = estimate_factors(matrix, request)
    table.attrs |= {"model": model, "test": test}
    if store:
        inputs = {"layers": [layer], "columns": sorted(list_variables(model, test))}
        table.attrs["inputs"] = inputs
        table.attrs["input_hash"] = compute_inputs_digest(store, table.index, inputs)
        table.attrs["command"] = shlex.join(["gpumeth", "factors", str(store.path), *flags])
    if output_file:
        write_table_with_sidecar(output_file.path, table)
    if associations_file:
        associations_file.write_frame(factor_associations(table, matrix.samples))
    return table


def factor_associations(factors: DataFrame, samples: Table) -> DataFrame:
    """Test each latent factor for association with each sample column.

    Parameters
    ----------
    factors : DataFrame
        Samples by factors, as returned by `gpumeth.factors`.
    samples : path or DataFrame
        A store, or a sample table indexed by sample id.

    Returns
    -------
    DataFrame
        The R squared and p-value of each pair of a factor and a sample column.
    """
    from gpumeth.commands.samples import samples as sample_table
    from gpumeth.methods.latent_factors.associations import compute_factor_associations

    table: Any = sample_table(samples) if is_path(samples) else samples  # type: ignore[arg-type]
    table = table.set_axis(table.index.astype("str")).reindex(factors.index.astype("str"))
    return compute_factor_associations(factors.set_axis(table.index), table)
