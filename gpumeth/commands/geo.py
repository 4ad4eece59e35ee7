"""`gpumeth geo`."""

from typing import Annotated, Unpack

from gpumeth.arguments import (
    as_list,
    as_path,
    as_paths,
    as_store,
    make_engine,
    parse_normalization_options,
    parse_storage_options,
    parse_table_options,
)
from gpumeth.commands.declaration import command
from gpumeth.commands.summaries import EXIT_INVALID_INPUT, EXIT_PARTIAL_FAILURE
from gpumeth.errors import GpumethError, format_count, validate_choice
from gpumeth.methods.normalization import NormalizationOptions
from gpumeth.options import (
    DataFrame,
    InputFile,
    Manifests,
    Option,
    Overwrite,
    ParserOptions,
    Paths,
    TargetStore,
    Texts,
)
from gpumeth.registry import Arguments, PipelineStep
from gpumeth.utils.filesystem import PathLike
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)


class GeoOptions(ParserOptions, NormalizationOptions, total=False):
    pass


def _print_plan(table: DataFrame) -> None:
    print("series", *table.columns, sep="\t")
    for row in table.itertuples():
        print(*row, sep="\t")
    sample_count, total_bytes = table.loc[table["status"] == "new", ["samples", "bytes"]].sum()
    log.info(f"To fetch: {total_bytes / 1e9:,.3f} GB for {format_count(sample_count, 'sample')}.")


def _print_series(table: DataFrame, arguments: Arguments) -> int | None:
    if arguments["dry_run"]:
        _print_plan(table)
        return None
    counts = ", ".join(f"{n:,} {status}" for status, n in table["status"].value_counts().items())
    print(f"{len(table):,} series: {counts or 'nothing new'}.")
    imported = table[(table["status"] != "present") & (table["imported"] > 0)]
    for store, sample_count in imported.groupby("store")["imported"].sum().items():
        print(f"{store!s}: {format_count(sample_count, 'sample')} from these series.")
    failures = table[table["status"].isin(["failed", "partial"])]
    is_unusable = len(table) > 0 and not table["status"].isin(["ok", "partial", "present"]).any()
    for series, row in (table if is_unusable else failures).iterrows():
        log.info(f"{row['status']}: {series}: {row['reason']}", extra={"facts": {"failed": series}})
    if is_unusable:
        return EXIT_INVALID_INPUT
    return EXIT_PARTIAL_FAILURE if len(failures) else None


@command(
    "geo",
    11,
    summarize=_print_series,
    pipeline_step=PipelineStep(
        is_repeatable=False, is_incremental=True, get_output_layer=lambda _: "beta"
    ),
)
def geo(
    accessions: Annotated[
        Paths | None, Option("GSE or GSM accessions, or files that list them.")
    ] = None,
    *,
    store: TargetStore,
    platform: Annotated[
        Texts | None,
        Option("Import all series of this GPL or array platform, or filter the accessions by it."),
    ] = None,
    skip: Annotated[Paths | None, Option("Series to omit, or a file of them.")] = None,
    source: Annotated[str, Option("The data types to accept.")] = "idat,signals,betas",
    dry_run: Annotated[bool, Option("Only list the sources and their sizes.")] = False,
    refresh: Annotated[bool, Option("Also check completed series for new samples.")] = False,
    matches: Annotated[
        PathLike | None, Option("A table of column names and their GSM accessions."), InputFile()
    ] = None,
    manifest: Manifests = None,
    mirror: Annotated[
        PathLike | None, Option("A local copy of GEO's directories."), InputFile()
    ] = None,
    base_url: Annotated[str | None, Option("The URL of a server with GEO's directories.")] = None,
    eutils_url: Annotated[str | None, Option("The URL of NCBI's E-utilities.")] = None,
    api_key: Annotated[str | None, Option("An NCBI API key. Default: $NCBI_API_KEY.")] = None,
    disk: Annotated[
        str | int | None,
        Option("The disk space for downloads. Default: half of the free space, up to 100GB."),
    ] = None,
    connections: Annotated[int, Option("The number of concurrent downloads, up to 8.")] = 4,
    overwrite: Overwrite = False,
    **options: Unpack[GeoOptions],
) -> DataFrame:
    """Download, import and normalize GEO series.

    A rerun imports new series and retries those that failed.

    Returns
    -------
    DataFrame
        A row for each series, with its `status` ("ok", "partial", "failed", "skipped", or "present"
        if already imported), `source` and `reason`. With `dry_run`, the files and bytes to
        download.
    """
    from gpumeth.engine.resources import parse_memory
    from gpumeth.ingest.driver import ImportJob, complete_default_layer
    from gpumeth.ingest.geo.accessions import parse_accessions, parse_platform_accessions
    from gpumeth.ingest.geo.driver import GeoImportOptions, import_geo_series
    from gpumeth.ingest.geo.inventory import DATA_TYPES
    from gpumeth.ingest.geo.matching import read_matches
    from gpumeth.ingest.geo.repositories import open_repository
    from gpumeth.methods.normalization.driver import resolve_layer_config
    from gpumeth.store.metadata import is_store
    from gpumeth.store.reader import Store
    from gpumeth.store.schema import DEFAULT_LAYER

    accession_ids = parse_accessions(as_list(accessions))
    platforms = parse_platform_accessions(
        [*as_list(platform), *(name for name in accession_ids if name[:3] == "GPL")]
    )
    if not accession_ids and not platforms:
        raise GpumethError("Give accessions such as GSE42861, or --platform GPL13534.")
    request = GeoImportOptions(
        accessions=[name for name in accession_ids if name not in platforms],
        platforms=platforms,
        skipped_series=parse_accessions(as_list(skip)),
        data_types=[
            validate_choice("--source", data_type.strip(), DATA_TYPES)
            for data_type in source.split(",")
        ],
        manifests=as_paths(manifest),
        user_matches=read_matches(as_path(matches)) if matches else {},
        parser_options=parse_table_options(options),
        budget_bytes=None if disk is None else parse_memory(disk, "--disk"),
        connection_count=connections,
        refresh=refresh,
    )
    normalization_options = parse_normalization_options(options)
    storage_options = parse_storage_options(options)
    path, job = as_store(store), None
    if is_store(path):  # reject conflicting options before any download
        resolve_layer_config(Store(path), DEFAULT_LAYER, normalization_options, overwrite=overwrite)
    if not dry_run:
        engine = make_engine(options)
        job = ImportJob(
            engine,
            None,
            True,
            normalization_options,
            overwrite,
            expects_more_samples=True,
            storage_options=storage_options,
        )
    repository = open_repository(as_path(mirror) if mirror else None, base_url, eutils_url, api_key)
    table = import_geo_series(request, repository, path, job)
    if job and is_store(path):
        complete_default_layer(path, job)
    return table
