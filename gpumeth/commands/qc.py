"""`gpumeth qc`."""

from typing import Annotated, Unpack

from gpumeth.arguments import as_list, as_paths, as_store, make_engine, parse_table_path
from gpumeth.commands.declaration import command
from gpumeth.commands.summaries import MAX_LISTED_FAILURES
from gpumeth.errors import GpumethError, format_count
from gpumeth.methods.quality_control import DEFAULT_MIN_DETECTION, DEFAULT_MIN_INTENSITY
from gpumeth.options import (
    TABLE_FILE,
    DataFrame,
    EngineOptions,
    InputFile,
    Option,
    Paths,
    StorePath,
    TableOutput,
    Texts,
)
from gpumeth.registry import Arguments, PipelineStep
from gpumeth.utils.filesystem import PathLike
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)


def _print_qc_summary(table: DataFrame, arguments: Arguments) -> None:
    from gpumeth.methods.quality_control.unchecked import mask_unchecked

    print(
        f"{arguments['out']}: {table['passed'].sum():,} of {format_count(len(table), 'sample')} "
        f"passed; {(table['notes'] != '').sum():,} with notes."
    )
    masks = mask_unchecked(table["not_checked"]).items()
    if counts := [f"{check} ({mask.sum():,})" for check, mask in masks if mask.any()]:
        print(f"not checked: {', '.join(counts)}")
    for sample, reasons in table["reasons"][~table["passed"]].head(MAX_LISTED_FAILURES).items():
        print(f"failed: {sample}: {reasons}")


@command(
    "qc",
    30,
    summarize=_print_qc_summary,
    pipeline_step=PipelineStep(is_repeatable=False, writes_store=True),
)
def qc(
    store: StorePath,
    *,
    out: TableOutput = None,
    subject: Annotated[
        str | None, Option("The column of subject ids, to check against the SNP genotypes.")
    ] = None,
    min_detection: Annotated[
        float, Option("The minimum fraction of probes that pass the detection p-value threshold.")
    ] = DEFAULT_MIN_DETECTION,
    min_intensity: Annotated[
        float, Option("The minimum median total intensity, M + U.")
    ] = DEFAULT_MIN_INTENSITY,
    ignore: Annotated[
        Texts,
        Option(
            "Checks that give notes and not failures: detection, beads, intensity, dye, "
            "conversion, specificity, missing, distribution, profile, sex or identity."
        ),
    ] = (),
    probes_out: Annotated[
        PathLike | None, Option("Write a table of each probe's failures."), TABLE_FILE
    ] = None,
    good_probes_out: Annotated[
        PathLike | None, Option("Write a table of the probes that pass."), TABLE_FILE
    ] = None,
    mask: Annotated[
        Paths | None, Option("A file of probe ids to mark as failed."), InputFile()
    ] = None,
    max_probe_failures: Annotated[
        float, Option("The maximum fraction of samples in which a probe may fail.")
    ] = 0.1,
    **options: Unpack[EngineOptions],
) -> DataFrame:
    """Run quality control: detection p-values, sex and identity.

    It also checks bead counts, intensities, control probes and beta distributions. The store
    records each sample's QC status.

    Returns
    -------
    DataFrame
        A row for each sample, with `passed`, `reasons`, `notes`, `not_checked` and the metrics.
    """
    from gpumeth.io.tables.id_lists import read_probe_list
    from gpumeth.methods.quality_control.checks import QcThresholds
    from gpumeth.methods.quality_control.driver import build_qc_table, run_quality_control
    from gpumeth.methods.quality_control.probes import build_probe_qc_table
    from gpumeth.store.writer import open_writer

    ignored_checks = [check for text in as_list(ignore) for check in text.split(",")]
    thresholds = QcThresholds(subject, float(min_detection), float(min_intensity), ignored_checks)
    output_file, probes_file, passed_probes_file = map(
        parse_table_path, (out, probes_out, good_probes_out)
    )
    if not 0 <= max_probe_failures <= 1:
        raise GpumethError(
            f"--max-probe-failures cannot be {max_probe_failures:g}. Give a fraction from 0 to 1."
        )
    masks = {str(path): read_probe_list(path) for path in as_paths(mask)}
    if masks and not (probes_file or passed_probes_file):
        raise GpumethError(
            "--mask affects only the probe tables. Give --probes-out or --good-probes-out as well."
        )
    engine = make_engine(options)
    with open_writer(as_store(store)) as writer:
        run_quality_control(writer, engine, thresholds)
    table = build_qc_table(writer)
    if output_file:
        output_file.write_frame(table)
    if probes_file or passed_probes_file:
        probes = build_probe_qc_table(writer, masks, max_probe_failures, engine)
        log.info(f"{probes['passed'].sum():,} of {format_count(len(probes), 'probe')} passed.")
        if probes_file:
            probes_file.write_frame(probes)
        if passed_probes_file:
            passed_probes = probes[probes["passed"]].drop(columns=["passed", "reasons"])
            passed_probes_file.write_frame(passed_probes)
    return table
