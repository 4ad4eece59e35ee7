"""Pipeline files: `gpumeth.run_pipeline`, and `gpumeth jobs` for a job array."""

from collections.abc import Iterable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from gpumeth.arguments import as_list, as_path, select_resources
from gpumeth.commands.declaration import command
from gpumeth.commands.summaries import print_pipeline_steps
from gpumeth.errors import GpumethError, format_count
from gpumeth.options import DataFrame, EngineOptions, Option, OutputFile, Overwrite, Texts
from gpumeth.registry import Arguments
from gpumeth.utils.filesystem import PathLike

if TYPE_CHECKING:
    from gpumeth.workflow.config import Pipeline


PipelineFile = Annotated[PathLike, Option("A pipeline's TOML file.", flag="PIPELINE")]
_SCRIPT_FILES = ("plan.sbatch", "part.sbatch", "finalise.sbatch", "submit.sh")


@contextmanager
def _enter_pipeline(
    file: PathLike, options: EngineOptions, *, is_job_array: bool = True, overwrite: bool = False
) -> Iterator["Pipeline"]:
    """Change to the file's directory, to which its paths are relative."""
    from dataclasses import replace

    from gpumeth.workflow.config import read_pipeline
    from gpumeth.workflow.runner import check_job_array_support

    pipeline = read_pipeline(as_path(file))
    if is_job_array:
        check_job_array_support(pipeline)
    resources = select_resources(options)
    if isinstance(scheduler := resources.get("scheduler"), str) and Path(scheduler).is_file():
        resources = resources | {"scheduler": str(Path(scheduler).absolute())}
    with chdir(pipeline.path.parent):
        yield replace(pipeline, resources=pipeline.resources | resources, overwrite=overwrite)


def _print_plan(counts: dict[str, int], _: Arguments) -> None:
    samples = format_count(counts["samples"], "sample")
    print(f"Planned {samples} in {format_count(counts['shards'], 'shard')}.")


def _print_part(sample_count: int, arguments: Arguments) -> None:
    samples = format_count(sample_count, "sample")
    print(f"Part {arguments['number']} of {arguments['of']}: {samples} done.")


def _format_ranges(numbers: Iterable[int]) -> str:
    """Return `numbers` in the syntax of `sbatch --array`, such as `1-3,7`."""
    members = set(numbers)
    starts = sorted(number for number in members if number - 1 not in members)
    ends = sorted(number for number in members if number + 1 not in members)
    return ",".join(
        f"{start}-{end}" if start < end else str(start)
        for start, end in zip(starts, ends, strict=True)
    )


def _print_part_status(table: DataFrame, _: Arguments) -> None:
    if table.empty:
        print("No sample is planned for a part. `gpumeth jobs plan` plans new samples.")
        return
    is_complete = table["status"] == "complete"
    print(f"Complete parts, of {len(table)}: {_format_ranges(table.index[is_complete]) or 'none'}")
    if is_complete.all():
        print("Run `gpumeth jobs finalise` next.")
    else:
        print(f"Samples remaining: {table['remaining'].sum():,} of {table['samples'].sum():,}")
        print(f"Parts to rerun: --array={_format_ranges(table.index[~is_complete])}")


def _print_scripts(submit_script: Path, arguments: Arguments) -> None:
    print(f"Review the scripts in {arguments['out']}, then run {submit_script}.")


@command("pipeline", 10, has_subcommand=False)
def run_pipeline(
    file: PipelineFile,
    *,
    check: Annotated[bool, Option("Only validate the file.")] = False,
    overwrite: Overwrite = False,
    **options: Unpack[EngineOptions],
) -> DataFrame:
    """Validate a pipeline file, then run the steps whose inputs or options have changed.

    The working directory is the file's until this returns.

    Returns
    -------
    DataFrame
        A row for each step, with its `status` ("done", "unchanged" or "checked"), the number of
        samples or series that `failed`, and its `seconds`.
    """
    import pandas as pd

    from gpumeth.workflow.runner import run_stages
    from gpumeth.workflow.validation import check_pipeline

    with _enter_pipeline(file, options, is_job_array=False, overwrite=overwrite) as pipeline:
        check_pipeline(pipeline)
        step_names = pd.Index([stage.name for stage in pipeline.stages], name="step")
        check_table = pd.DataFrame({"status": "checked", "failed": 0, "seconds": 0.0}, step_names)
        return check_table if check else run_stages(pipeline)


@command("jobs plan", 85, summarize=_print_plan)
def plan_parts(
    file: PipelineFile, *, overwrite: Overwrite = False, **options: Unpack[EngineOptions]
) -> dict[str, int]:
    """Allocate store columns to a pipeline's new samples.

    Run this before the parts of the job array.

    Returns
    -------
    dict
        The numbers of pending `samples` and `shards`.
    """
    from gpumeth.workflow.runner import plan_job_array
    from gpumeth.workflow.validation import check_pipeline

    with _enter_pipeline(file, options, overwrite=overwrite) as pipeline:
        check_pipeline(pipeline)
        return plan_job_array(pipeline)


@command("jobs part", 86, summarize=_print_part)
def run_part(
    file: PipelineFile,
    number: Annotated[int, Option("The part's number, from 1.")],
    *,
    of: Annotated[int, Option("The number of parts.")],
    **options: Unpack[EngineOptions],
) -> int:
    """Import and normalize one part of the plan. A rerun resumes it.

    Returns
    -------
    int
        The number of samples that this call processed.
    """
    from gpumeth.workflow.runner import run_pipeline_task

    if not 1 <= number <= of:
        raise GpumethError(f"There is no part {number} of {of}. Parts are numbered from 1.")
    with _enter_pipeline(file, options) as pipeline:
        return run_pipeline_task(pipeline, number, of)


@command("jobs status", 87, summarize=_print_part_status)
def get_part_status(
    file: PipelineFile,
    *,
    of: Annotated[
        int | None,
        Option("The number of parts. Default: that of the last part that started.", minimum=1),
    ] = None,
) -> DataFrame:
    """List the complete parts of the plan, and those to rerun.

    A part that is queued or still running is incomplete.

    Returns
    -------
    DataFrame
        A row for each part, with its `status` ("complete" or "incomplete"), its number of
        `samples`, and the number `remaining`. It is empty if no sample is planned.
    """
    from gpumeth.workflow.runner import get_job_array_status

    with _enter_pipeline(file, {}) as pipeline:
        return get_job_array_status(pipeline, of)


@command("jobs finalise", 88, summarize=print_pipeline_steps)
def finalise_parts(
    file: PipelineFile, *, overwrite: Overwrite = False, **options: Unpack[EngineOptions]
) -> DataFrame:
    """Commit the parts' results, and run the remaining steps.

    Returns
    -------
    DataFrame
        A table like that of `run_pipeline`.
    """
    from gpumeth.workflow.runner import finalise_job_array
    from gpumeth.workflow.validation import check_pipeline_files

    with _enter_pipeline(file, options, overwrite=overwrite) as pipeline:
        check_pipeline_files(pipeline)
        return finalise_job_array(pipeline)


@command("jobs slurm", 89, summarize=_print_scripts)
def write_slurm_scripts(
    file: PipelineFile,
    *,
    out: Annotated[
        PathLike,
        Option("The directory for the scripts and their logs."),
        OutputFile(contents=_SCRIPT_FILES),
    ],
    parts: Annotated[
        int | None, Option("The number of parts. Default: one per 2,000 samples.")
    ] = None,
    directives: Annotated[
        Texts, Option("An sbatch option, such as --account=lab.", flag="--directive")
    ] = (),
) -> Path:
    """Write sbatch scripts for plan, part and finalise.

    Returns
    -------
    Path
        The script that submits them.
    """
    from gpumeth.workflow.slurm import write_sbatch_scripts
    from gpumeth.workflow.validation import check_pipeline

    directory = as_path(out).absolute()
    with _enter_pipeline(file, {}) as pipeline:
        check_pipeline(pipeline)
        return write_sbatch_scripts(pipeline, directory, parts, as_list(directives))
