"""`gpumeth correct`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Unpack, cast

from gpumeth.arguments import (
    as_path,
    as_store,
    as_table,
    is_path,
    load_cohort,
    make_engine,
    mask_missing_values,
    parse_missing_values,
    parse_selection,
    resolve_betas,
)
from gpumeth.commands.declaration import command
from gpumeth.engine.context import get_summary_path
from gpumeth.engine.file_arguments import check_file_arguments
from gpumeth.errors import GpumethError, format_count
from gpumeth.methods.batch_correction import METHODS, PER_SAMPLE_METHODS, MethodOptions
from gpumeth.options import (
    ID_FILE,
    TABLE_FILE,
    CohortOptions,
    InputFile,
    MissingValues,
    Option,
    OutputFile,
    Overwrite,
    Repair,
    Source,
    Table,
)
from gpumeth.registry import Arguments, PipelineStep, get_command
from gpumeth.utils.filesystem import PathLike

if TYPE_CHECKING:
    from gpumeth.methods.batch_correction.dispatch import BatchCorrection
    from gpumeth.methods.batch_correction.plan_driver import CorrectionRequest


class CorrectOptions(MethodOptions, CohortOptions, total=False):
    pass


def get_corrected_layer_name(arguments: Mapping[str, Any]) -> str:
    """Return the layer that `correct` writes with these arguments."""
    default_method = METHODS.default_method if arguments.get("factors") is None else "factors"
    return arguments.get("out") or f"beta_{(arguments.get('method') or default_method).lower()}"


def _parse_correction(arguments: Arguments) -> "BatchCorrection":
    import pandas as pd

    from gpumeth.io.tables.sidecars import read_factors
    from gpumeth.methods.batch_correction.audit import ERRONEOUS
    from gpumeth.methods.batch_correction.audit_driver import read_classified_probes
    from gpumeth.methods.batch_correction.dispatch import BatchCorrection, CorrectionOptions
    from gpumeth.methods.batch_correction.saved_model import load_saved_model
    from gpumeth.recorded_arguments import select_nondefault_options

    protect_probes, factors, apply = map(arguments.get, ("protect_probes", "factors", "apply"))
    saved_model = load_saved_model(as_path(apply)) if apply else None
    if saved_model and (select_nondefault_options(arguments) or protect_probes is not None):
        raise GpumethError("--apply takes its options from the saved model. Omit the others.")
    options = CorrectionOptions.resolve(saved_model.options if saved_model else arguments)
    if (options.method == "factors") != (factors is not None):
        raise GpumethError("--method factors and --factors must be given together.")
    protected_ids = None
    if protect_probes is not None:
        is_table = is_path(protect_probes) or isinstance(protect_probes, pd.DataFrame)
        protected_ids = list(
            read_classified_probes(as_table(protect_probes), ERRONEOUS)
            if is_table
            else protect_probes
        )
    factor_table = None if factors is None else read_factors(as_table(factors))
    missing_values = parse_missing_values(arguments.get("missing_values"))
    factor_table = factor_table and mask_missing_values(factor_table, missing_values)
    return BatchCorrection(options, protected_ids, factor_table, saved_model, missing_values)


def _parse_request(arguments: Arguments, layer_name: str) -> "CorrectionRequest":
    from gpumeth.methods.batch_correction.plan_driver import CorrectionRequest
    from gpumeth.recorded_arguments import format_commands

    return CorrectionRequest(
        _parse_correction(arguments),
        parse_selection(cast(CohortOptions, arguments), is_store=True),
        lambda source: format_commands({**arguments, "layer": source, "out": layer_name}),
    )


def _run_cli(arguments: Arguments) -> None:
    from gpumeth.store.reader import Store

    correct(**{"report": False, **arguments})
    store, layer_name = arguments["source"], get_corrected_layer_name(arguments)
    sample_count = int(Store(as_store(store)).get_coverage(layer_name).sum())
    print(f"{store}: layer {layer_name} has {format_count(sample_count, 'sample')}.")


@command(
    "correct",
    40,
    run_cli=_run_cli,
    pipeline_step=PipelineStep(writes_store=True, get_output_layer=get_corrected_layer_name),
    store_options=("out", "repair"),
)
def correct(
    source: Source,
    *,
    method: Annotated[
        str | None,
        Option("The correction method.", choices=METHODS, effective_default=METHODS.default_method),
    ] = None,
    protect_probes: Annotated[
        Table | Sequence[str] | None,
        Option("A table from `gpumeth audit`, or a list of clustered probes."),
        ID_FILE,
    ] = None,
    factors: Annotated[
        Table | None,
        Option("Regress out these latent factors, from `gpumeth factors`."),
        InputFile(),
    ] = None,
    missing_values: MissingValues = None,
    save: Annotated[PathLike | None, Option("Write the model to this file."), OutputFile()] = None,
    apply: Annotated[
        PathLike | None,
        Option("Correct new samples with a saved model. Their covariates are not needed."),
        InputFile(),
    ] = None,
    out: Annotated[str | None, Option("The layer to write. Default: beta_METHOD.")] = None,
    overwrite: Overwrite = False,
    repair: Repair = False,
    report: Annotated[
        PathLike | bool | None, Option("Write a table of each probe's correction."), TABLE_FILE
    ] = None,
    **options: Unpack[CorrectOptions],
) -> Any:
    """Remove batch effects from M-values, and write a new layer.

    An existing layer keeps each option that is not given, and the value none resets one. Its
    missing or corrupt shards are rebuilt. Samples with a missing batch or covariate are omitted.

    Returns
    -------
    DataFrame or array
        For a store, a table of each probe's correction. With `report=False`, an up-to-date layer
        is not refitted to produce that table. For betas in memory, the corrected betas.
    """
    import pandas as pd

    from gpumeth.cohort.loading import convert_to_source_type
    from gpumeth.io.tables.writer import resolve_table_file
    from gpumeth.methods.batch_correction.driver import correct_in_memory
    from gpumeth.methods.batch_correction.plan_driver import CorrectionPlan
    from gpumeth.recorded_arguments import resolve_arguments
    from gpumeth.store.metadata import is_store, read_metadata
    from gpumeth.store.writer import open_writer

    user_arguments = {
        "method": method or (None if factors is None else "factors"),
        "protect_probes": protect_probes,
        "factors": factors,
        "missing_values": missing_values,
        "save": save,
        "apply": apply,
        **options,
    }
    if user_arguments.get("reference") is not None:
        user_arguments["reference"] = str(user_arguments["reference"])
    layer_name = get_corrected_layer_name(user_arguments | {"out": out})
    model_path = as_path(save) if save else None
    report_file = (
        None if isinstance(report, bool) or not report else resolve_table_file(as_path(report))
    )
    if is_path(source):
        path = as_store(source)
        layer = read_metadata(path).layers.get(layer_name) if is_store(path) else None
        provenance = layer.provenance if layer and layer.is_corrected else None
        arguments = resolve_arguments(user_arguments, layer_name, provenance)
        file_arguments = arguments | {"report": report}
        check_file_arguments(get_command("correct"), file_arguments, get_summary_path())
        request, engine = _parse_request(arguments, layer_name), make_engine(options)
        with open_writer(path) as writer:
            fit = CorrectionPlan(
                writer,
                engine,
                layer_name,
                request,
                lambda: _parse_request(resolve_arguments({}, layer_name, provenance), layer_name),
                model_path,
                overwrite=overwrite,
                repair=repair,
                requires_report=report is not False,
            ).execute_plan()
        result = fit.report if fit else pd.DataFrame({"action": []}, pd.Index([], name="probe_id"))
    else:
        if overwrite and not save:
            raise GpumethError(
                "`overwrite` needs a store or `save`, and `source` is data in memory."
            )
        arguments = resolve_arguments(user_arguments, layer_name, None)
        correction = _parse_correction(arguments)
        source = resolve_betas(source, options)
        matrix = load_cohort(source, cast(CohortOptions, arguments))
        rows = correction.select_rows(matrix.samples)
        if len(rows) < len(matrix.samples) and not hasattr(source, "attrs"):
            raise GpumethError(
                "An array has no sample ids that would show which samples were omitted. Give a "
                "DataFrame, or drop the samples with missing phenotypes first."
            )
        values, fit = correct_in_memory(matrix := matrix.take_samples(rows), correction)
        result = convert_to_source_type(source, matrix, values)
        applied = correction.options
        if hasattr(result, "attrs") and applied.method not in PER_SAMPLE_METHODS:
            result.attrs = {"method": applied.method, "correction": applied.to_json()}
        elif hasattr(result, "attrs"):  # any earlier correction is still in the values
            result.attrs = dict(source.attrs)
        if model_path and fit and fit.model:
            fit.model.write_file(model_path, overwrite=overwrite)
    if report_file and fit:
        report_file.write_frame(fit.report)
    return result
