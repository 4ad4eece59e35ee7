"""`gpumeth export`."""

from typing import Annotated, Unpack

from gpumeth.arguments import (
    as_list,
    as_path,
    as_store,
    make_engine,
    parse_probe_exclusion,
    resolve_probe_ids,
)
from gpumeth.commands.declaration import command
from gpumeth.options import (
    TABLE_SUFFIXES,
    TRACK_SUFFIXES,
    EngineOptions,
    ExcludeProbes,
    IncludeFailed,
    InputFile,
    Option,
    OutputFile,
    Paths,
    Probes,
    StorePath,
    Texts,
    Where,
)
from gpumeth.registry import PipelineStep
from gpumeth.utils.filesystem import PathLike


def _split_masks(mask: Texts) -> list[str]:
    return [name for text in as_list(mask) for name in text.split(",")]


def _validate_masks(mask: Texts) -> None:
    from gpumeth.io.export import parse_mask_bits

    parse_mask_bits(_split_masks(mask))


@command(
    "export", 80, pipeline_step=PipelineStep(reads_entire_store=True, reads_annotation_tables=True)
)
def export(
    store: StorePath,
    out: Annotated[
        PathLike,
        Option(
            "A .csv, .tsv, .bed or .bedgraph file, or its .gz; .parquet; or .h5ad.", flag="--out"
        ),
        OutputFile((*TABLE_SUFFIXES, *TRACK_SUFFIXES, ".h5ad")),
    ],
    *,
    layer: Annotated[
        str | None,
        Option(
            "A layer, or samples, probes, phenotypes or series. Default: beta, or else beta_raw."
        ),
    ] = None,
    scale: Annotated[
        str,
        Option(
            "Write betas as stored, or as M-values: log2(beta / (1 - beta)).", choices=("beta", "m")
        ),
    ] = "beta",
    annotate: Annotated[
        bool, Option("Add each probe's position, genes, island relation, design and masks.")
    ] = False,
    where: Where = None,
    samples: Annotated[Paths | None, Option("Select these sample ids, or those in a file.")] = None,
    probes: Probes = None,
    exclude_probes: ExcludeProbes = None,
    region: Annotated[
        Paths | None,
        Option("Select a region such as chr6:29000000-33000000, or those in a BED file."),
        InputFile(literal=r"\w+|\w+ *:[-\u2013\d,_ ]+"),
    ] = None,
    mask: Annotated[
        Texts,
        Option(
            "Write flagged values as missing: detection (failed detection p-value), beads "
            "(low bead count), or both.",
            validate=_validate_masks,
        ),
    ] = (),
    include_betas: Annotated[
        bool, Option("Include the samples that were imported as betas, unnormalized.")
    ] = False,
    include_failed: IncludeFailed = False,
    **options: Unpack[EngineOptions],
) -> None:
    """Export betas, M-values or another layer or table to a file.

    Returns
    -------
    None
        The result is written to `out`.
    """
    from gpumeth.io.export import ExportSelection, export_layer, export_series_log
    from gpumeth.io.tables.bed import read_regions
    from gpumeth.io.tables.id_lists import read_sample_list
    from gpumeth.store.metadata import is_store, read_metadata
    from gpumeth.store.reader import Store
    from gpumeth.store.sample_removal import find_sample_columns

    path = as_store(store)
    if layer == "series" and not (is_store(path) and layer in read_metadata(path).layers):
        export_series_log(path, as_path(out))
        return
    reader = Store(path)
    sample_columns = None
    if samples is not None:
        sample_columns = find_sample_columns(reader, read_sample_list(samples, reader).ids)
    selection = ExportSelection(
        layer=layer,
        where=where,
        samples=sample_columns,
        probes=resolve_probe_ids(probes),
        regions=read_regions(as_list(region)),
        masks=_split_masks(mask),
        include_betas=include_betas,
        include_failed=include_failed,
        exclusion=parse_probe_exclusion(exclude_probes),
        as_m_values=scale == "m",
        annotate=annotate,
    )
    export_layer(reader, as_path(out), selection, make_engine(options))
