"""Converts validated options to paths, an engine, a selection or a cohort."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from gpumeth.errors import GpumethError
from gpumeth.methods.normalization import STEPS, NormalizationOptions
from gpumeth.options import (
    RESOURCE_OPTIONS,
    CohortOptions,
    EngineOptions,
    ImportOptions,
    MissingValueCodes,
    NewStoreOptions,
    ParserOptions,
    Paths,
)
from gpumeth.registry import Arguments, format_flag
from gpumeth.utils.filesystem import PathLike

if TYPE_CHECKING:
    import pandas as pd

    from gpumeth.cohort.loading import CohortSelection
    from gpumeth.cohort.matrix import BetaMatrix
    from gpumeth.cohort.phenotypes import MissingValues
    from gpumeth.engine.executor import Engine
    from gpumeth.io.manifest.resolver import ManifestResolver
    from gpumeth.io.masks.exclusion import ProbeExclusion
    from gpumeth.io.matrix.reader import ParserConfig
    from gpumeth.io.sample_sheet.reader import SampleSheet
    from gpumeth.io.tables.sidecars import FactorTable
    from gpumeth.io.tables.writer import TableFile
    from gpumeth.methods.normalization.config import NormalizationRequest
    from gpumeth.store.reader import Store
    from gpumeth.store.writer import StorageOptions, StoreWriter

_MAX_RECORDED_VALUES = 20


def as_path(path: PathLike) -> Path:
    if "://" in os.fspath(path):
        raise GpumethError(f"{path} is a URL. Give the path of a local or mounted file.")
    return Path(path).expanduser()


def as_store(store: PathLike) -> Path:
    if str(store).lower().startswith("s3://"):
        from gpumeth.store.backends import create_s3_path

        return create_s3_path(str(store))
    return as_path(store)


def parse_storage_options(options: NewStoreOptions) -> StorageOptions:
    from gpumeth.store.writer import StorageOptions

    return StorageOptions(options.get("shard_samples"), options.get("compress"))


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def as_list(value: Any) -> list[Any]:
    """Return None, a single string or path, or an iterable as a list."""
    return [] if value is None else [value] if is_path(value) else list(value)


def as_paths(paths: Any) -> list[Path]:
    return list(map(as_path, as_list(paths)))


def select_resources(options: Arguments) -> dict[str, Any]:
    return {name: options[name] for name in RESOURCE_OPTIONS if options.get(name) is not None}


def make_engine(options: EngineOptions) -> Engine:
    """Return an engine. Without `scheduler` and `workers`, it uses any active Dask client."""
    from gpumeth.engine.clusters import find_active_client
    from gpumeth.engine.executor import Engine

    resources = select_resources(options)
    if not resources.keys() & {"scheduler", "workers"} and (client := find_active_client()):
        resources["scheduler"] = client
    return Engine(**resources)


def create_manifest_resolver(manifest: Paths | None, platform: str | None) -> ManifestResolver:
    from gpumeth.io.manifest.resolver import ManifestResolver

    return ManifestResolver(as_paths(manifest), platform)


def is_workbook(source: Any) -> bool:
    from gpumeth.io.compression import FileType, detect_file_type

    return is_path(source) and detect_file_type(as_path(source)) is FileType.WORKBOOK


def as_sheet(sheet: Any, sheet_name: str | None = None) -> SampleSheet:
    from gpumeth.io.sample_sheet.reader import convert_frame_to_sheet, read_sample_sheet

    if is_path(sheet):
        return read_sample_sheet(as_path(sheet), sheet_name)
    return convert_frame_to_sheet(sheet)


def parse_table_options(options: ParserOptions) -> ParserConfig:
    from gpumeth.io.matrix.reader import parse_table_options

    values, columns = options.get("values"), options.get("columns")
    return parse_table_options(values, columns, options["on_swap"])


def as_table(path_or_table: Any) -> Path | pd.DataFrame:
    return as_path(path_or_table) if is_path(path_or_table) else path_or_table


def parse_table_path(path: PathLike | None) -> TableFile | None:
    from gpumeth.io.tables.writer import resolve_table_file

    file = resolve_table_file(as_path(path)) if path else None
    if file and file.layout:
        raise GpumethError(f"{path} must end in .csv, .tsv, .csv.gz, .tsv.gz or .parquet.")
    return file


def read_cell_fractions(path_or_table: Any) -> FactorTable:
    from gpumeth.io.tables.sidecars import read_factors
    from gpumeth.methods.biomarkers import CELL_QC_COLUMNS

    factors = read_factors(as_table(path_or_table), "the cell fractions")
    fractions = factors.table.drop(columns=list(CELL_QC_COLUMNS), errors="ignore")
    return replace(factors, table=fractions)


def resolve_probe_ids(path_or_ids: Any) -> Sequence[str] | None:
    from gpumeth.io.tables.id_lists import read_probe_list

    if path_or_ids is None:
        return None
    return read_probe_list(as_path(path_or_ids)) if is_path(path_or_ids) else list(path_or_ids)


def parse_probe_exclusion(values: Paths | None) -> ProbeExclusion | None:
    from gpumeth.io.masks.exclusion import parse_exclusion

    return parse_exclusion(as_list(values))


def parse_missing_values(codes: MissingValueCodes) -> MissingValues:
    from gpumeth.cohort.phenotypes import MissingValues

    return MissingValues.parse([codes] if isinstance(codes, int | float) else as_list(codes))


def format_missing_values(codes: MissingValueCodes) -> str | None:
    return ",".join(parse_missing_values(codes).entries) or None


def parse_selection(options: CohortOptions, *, is_store: bool) -> CohortSelection:
    from gpumeth.cohort.loading import CohortSelection
    from gpumeth.io.tables.indexed import read_annotation_table

    if is_store and options.get("samples") is not None:
        raise GpumethError("A store has its own sample table. Change it with `gpumeth.samples`.")
    if (annotation := options.get("annotation")) is not None:
        annotation = read_annotation_table(as_table(annotation))
    layer, where = options.get("layer"), options.get("where")
    probes = resolve_probe_ids(options.get("probes"))
    include_failed = bool(options.get("include_failed"))
    exclusion = parse_probe_exclusion(options.get("exclude_probes"))
    return CohortSelection(layer, where, probes, annotation, include_failed, exclusion)


class _RepeatedOption(list[Any]):
    """Values for which `format_cli_flags` repeats the flag."""


def get_exclusion_values(options: Arguments) -> list[str]:
    """Return `exclude_probes` as it is recorded. A long list of ids becomes the word FILE."""
    values = list(map(str, as_list(options.get("exclude_probes"))))
    return values if len(values) <= _MAX_RECORDED_VALUES else ["FILE"]


def get_selection_options(options: Arguments, *names: str) -> dict[str, Any]:
    """Return the options that select samples and probes, plus `names`, for `format_cli_flags`."""
    selected = {name: options.get(name) for name in (*names, "where", "probes")}
    selected["exclude_probes"] = _RepeatedOption(get_exclusion_values(options))
    return selected | {"include_failed": options.get("include_failed") or None}


def resolve_betas(source: Any, options: CohortOptions) -> Any:
    """Return a Dataset, AnnData or Dask-backed DataArray as a DataArray; others unchanged."""
    if is_path(source) or not sys.modules.keys() & {"xarray", "anndata"}:  # xarray is slow to load
        return source
    from gpumeth.cohort.containers import extract_betas
    from gpumeth.engine.resources import get_memory_budget

    return extract_betas(source, options.get("layer"), get_memory_budget(options.get("memory")))


def open_source_store(betas: Any) -> Store | None:
    """Return the store that `gpumeth.open` read `betas` from, if it still exists."""
    from gpumeth.store.metadata import is_store
    from gpumeth.store.reader import Store

    if not hasattr(betas, "dims") or "gpumeth_store" not in betas.encoding:
        return None
    return Store(path) if is_store(path := as_store(betas.encoding["gpumeth_store"])) else None


def load_cohort(
    source: Any,
    options: CohortOptions,
    probe_ids: pd.Index | None = None,
    *,
    with_genes: bool = False,
) -> BetaMatrix:
    from gpumeth.cohort.loading import load_memory_matrix

    selection, sheet = parse_selection(options, is_store=False), options.get("samples")
    samples: Any = as_sheet(sheet) if is_path(sheet) else sheet
    betas, engine = resolve_betas(source, options), make_engine(options).local
    store = open_source_store(betas)
    return load_memory_matrix(
        betas, samples, selection, engine, probe_ids, store, with_genes=with_genes
    )


def load_layer_pair(
    source: Any, before: str | None, after: str, options: CohortOptions
) -> list[BetaMatrix]:
    """Return two layers of a Dataset or AnnData, with the samples that are usable in both.

    `before` defaults to the input of `after`, or else to the default layer.
    """
    after_options: CohortOptions = {**options, "layer": after}
    betas = resolve_betas(source, after_options)
    after_matrix = load_cohort(betas, after_options)
    if not before and "layer" in betas.attrs:
        if "correction" not in betas.attrs:
            raise GpumethError(f"Layer {after} is not a corrected layer. Specify `before` too.")
        before = betas.attrs["inputs"]["layers"][0]
    before_matrix = load_cohort(source, {**options, "layer": before})
    shared_ids = before_matrix.samples.index.intersection(after_matrix.samples.index)
    if shared_ids.empty:
        raise GpumethError(f"Layers {before} and {after} have no sample in common.")
    return [
        matrix.take_samples(matrix.samples.index.get_indexer(shared_ids))
        for matrix in (before_matrix, after_matrix)
    ]


def format_cli_flags(options: dict[str, Any]) -> list[str]:
    """Return `options` as command-line arguments. Data in memory becomes the word FILE."""
    flags = []
    for name, value in options.items():
        flag = format_flag(name)
        if isinstance(value, bool):
            flags.append(flag if value else f"--no-{name}")
        elif isinstance(value, _RepeatedOption):
            flags += [token for item in value for token in (flag, item)]
        elif value is not None:
            is_literal = is_path(value) or isinstance(value, int | float)
            flags += [flag, str(value) if is_literal else "FILE"]
    return flags


def mask_missing_values(factors: FactorTable, missing_values: MissingValues) -> FactorTable:
    """Return `factors` with NaN for missing values, by the rules of the sample table."""
    from gpumeth.utils.missing_values import find_missing

    table = missing_values.mask_table(factors.table, factors.table.columns)
    return replace(factors, table=table.apply(lambda column: column.mask(find_missing(column))))


def parse_normalization_options(options: NormalizationOptions) -> NormalizationRequest:
    from gpumeth.methods.normalization.config import parse_normalization_config

    reference = options.get("reference")
    return parse_normalization_config(
        options.get("method"),
        options.get("map"),
        as_path(reference) if isinstance(reference, str) else reference,
        options.get("mask"),
        options.get("detection"),
        **{name: value for name, value in options.items() if name in STEPS.defaults},
    )


class _ImportJobOptions(TypedDict, total=False):
    normalize: bool
    normalization_request: NormalizationRequest
    overwrite: bool
    checks_quality: bool
    plan_job_array: Callable[[StoreWriter], None]


def run_import(
    inputs: Paths | None,
    store: PathLike,
    options: ImportOptions,
    **job_options: Unpack[_ImportJobOptions],
) -> pd.DataFrame:
    from gpumeth.ingest.driver import ImportJob, import_inputs
    from gpumeth.ingest.inputs import ImportInputs

    tables = options.get("meth"), options.get("unmeth"), options.get("detection_p")
    meth, unmeth, detection_p = (as_path(table) if table else None for table in tables)
    parser_options = parse_table_options(options)
    sheet, sheet_name = options.get("samples"), options.get("sheet_name")
    if not is_workbook(sheet):
        parser_options, sheet_name = replace(parser_options, sheet_name=sheet_name), None
    sources = ImportInputs(
        as_paths(inputs), meth, unmeth, detection_p, options["prefix"], parser_options
    )
    storage_options, engine = parse_storage_options(options), make_engine(options)
    sample_sheet = None if sheet is None else as_sheet(sheet, sheet_name)
    job = ImportJob(engine, sample_sheet, storage_options=storage_options, **job_options)
    manifests = as_paths(options.get("manifest"))
    return import_inputs(sources, as_store(store), manifests, options.get("platform"), job)
