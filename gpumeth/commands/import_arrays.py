"""`gpumeth import`."""

from typing import Annotated, Unpack

from gpumeth.arguments import run_import
from gpumeth.commands.declaration import command
from gpumeth.commands.summaries import print_sample_statuses
from gpumeth.options import DataFrame, ImportOptions, InputFile, Option, Paths, TargetStore
from gpumeth.registry import PipelineStep

InputPaths = Annotated[
    Paths | None, Option("IDAT files or directories, tables, or archives."), InputFile()
]


@command(
    "import",
    12,
    summarize=print_sample_statuses,
    pipeline_step=PipelineStep(is_repeatable=False, is_incremental=True),
)
def import_arrays(
    inputs: InputPaths = None, *, store: TargetStore, **options: Unpack[ImportOptions]
) -> DataFrame:
    """Import IDAT files, signal tables or beta tables into a store.

    Returns
    -------
    DataFrame
        A row for each sample, with its `status` ("ok", "failed", or "present" if already
        imported), the `reason` for a failure, and its `store`. A failed sample raises no error.
    """
    return run_import(inputs, store, options)
