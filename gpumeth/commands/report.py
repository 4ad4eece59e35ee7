"""`gpumeth report`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Unpack

from gpumeth.arguments import as_list, as_path, as_store, is_path, make_engine
from gpumeth.commands.declaration import command
from gpumeth.options import (
    EngineOptions,
    InputFile,
    Layer,
    Option,
    OutputFile,
    StorePath,
    Table,
    Texts,
)
from gpumeth.registry import PipelineStep
from gpumeth.utils.filesystem import PathLike


@command(
    "report",
    81,
    summarize=lambda path, _: print(path),
    pipeline_step=PipelineStep(reads_entire_store=True),
)
def report(
    store: StorePath,
    *,
    out: Annotated[
        PathLike | None,
        Option("The HTML file to write. Default: next to the store."),
        OutputFile((".html", ".htm")),
    ] = None,
    layer: Layer = None,
    results: Annotated[
        Table | Sequence[Table] | dict[str, Table] | None,
        Option("Show this table from another command."),
        InputFile(),
    ] = None,
    probe: Annotated[Texts, Option("Show this probe by slide.")] = (),
    **options: Unpack[EngineOptions],
) -> Path:
    """Write an HTML report on QC, batch effects and results.

    Returns
    -------
    Path
        The path of the HTML file.
    """
    import pandas as pd

    from gpumeth.io.tables.results import read_result_table
    from gpumeth.reporting.data import ReportData
    from gpumeth.reporting.page import write_report
    from gpumeth.store.backends import get_report_path
    from gpumeth.store.reader import Store

    path = as_path(out) if out else get_report_path(as_store(store))
    tables: dict[str, Any]
    if isinstance(results, dict):
        tables = dict(results)
    else:
        sources = [results] if isinstance(results, pd.DataFrame) else as_list(results)
        tables = {
            str(source) if is_path(source) else f"Table {number}": source
            for number, source in enumerate(sources, 1)
        }
    tables = {
        name: read_result_table(as_path(t)) if is_path(t) else t for name, t in tables.items()
    }
    data = ReportData(Store(as_store(store)), make_engine(options), layer, as_list(probe))
    write_report(data, tables, path)
    return path
