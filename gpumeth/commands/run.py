"""`gpumeth run`: from files to a report, or a pipeline file."""

from pathlib import Path
from typing import Annotated, TypedDict, Unpack

from gpumeth.arguments import as_store, make_engine, parse_normalization_options, run_import
from gpumeth.commands.declaration import command
from gpumeth.commands.import_arrays import InputPaths
from gpumeth.commands.jobs import run_pipeline
from gpumeth.commands.summaries import print_pipeline_steps, print_sample_statuses
from gpumeth.errors import GpumethError
from gpumeth.methods.normalization import NormalizationOptions
from gpumeth.options import (
    RESOURCE_OPTIONS,
    DataFrame,
    EngineOptions,
    ImportOptions,
    Option,
    Overwrite,
    TargetStore,
)
from gpumeth.registry import Arguments
from gpumeth.utils.filesystem import PathLike
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)


class RunOptions(ImportOptions, NormalizationOptions, total=False):
    pass


class _PipelineCliOptions(TypedDict, total=False):
    store: Annotated[PathLike | None, Option("The store to create or extend.")]
    check: Annotated[bool, Option("Only validate a pipeline file.", default=False)]


def _run_cli(arguments: Arguments) -> int | None:
    inputs = arguments.get("inputs", ())
    if not any(name.lower().endswith(".toml") for name in inputs):
        if "check" in arguments:
            raise GpumethError("--check needs a pipeline file, whose name ends in .toml.")
        if "store" not in arguments:
            raise GpumethError("Name the store to create or extend, as in --store study.zarr.")
        return print_sample_statuses(run(**arguments), arguments)
    options = {name: value for name, value in arguments.items() if name != "inputs"}
    if len(inputs) > 1 or options.keys() - {"check", "overwrite", *RESOURCE_OPTIONS}:
        raise GpumethError(
            "A pipeline file sets the store, inputs and options. Omit the other arguments."
        )
    return print_pipeline_steps(run_pipeline(inputs[0], **options), arguments)


def run_qc_and_report(store: Path, options: EngineOptions, *, qc: bool, report: bool) -> None:
    """Run the optional steps of `run` that follow import and normalization."""
    from gpumeth.engine.progress import suppress_logging
    from gpumeth.methods.quality_control.driver import run_quality_control
    from gpumeth.store.backends import get_report_path
    from gpumeth.store.reader import Store
    from gpumeth.store.writer import open_writer

    with suppress_logging():
        engine = make_engine(options)
    if qc:
        with open_writer(store) as writer:
            run_quality_control(writer, engine)
    if report:
        from gpumeth.reporting.data import ReportData
        from gpumeth.reporting.page import write_report

        with suppress_logging():
            write_report(ReportData(Store(store), engine), {}, get_report_path(store))
        log.info(f"Wrote the report to {get_report_path(store)}.")


@command("run", 10, run_cli=_run_cli, cli_options=_PipelineCliOptions)
def run(
    inputs: InputPaths = None,
    *,
    store: TargetStore,
    overwrite: Overwrite = False,
    qc: Annotated[bool, Option("Whether to run quality control.")] = True,
    report: Annotated[bool, Option("Whether to write the report next to the store.")] = True,
    **options: Unpack[RunOptions],
) -> DataFrame:
    """Import, normalize, run QC and report; or run a pipeline file.

    A rerun adds new samples, with the options of the layer `beta`. In Python, `run_pipeline` runs
    a pipeline file.

    Returns
    -------
    DataFrame
        A row for each sample, with its `status` ("ok", "failed", or "present" if already
        imported), the `reason` for a failure, and its `store`. A failed sample raises no error.
    """
    normalization_options = parse_normalization_options(options)
    statuses = run_import(
        inputs,
        store,
        options,
        normalize=True,
        normalization_request=normalization_options,
        overwrite=overwrite,
        checks_quality=qc,
    )
    for path in statuses["store"].unique():
        run_qc_and_report(as_store(path), options, qc=qc, report=report)
    return statuses
