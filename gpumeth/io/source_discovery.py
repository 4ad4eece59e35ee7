"""Discovery of the samples in input files of any supported type, including archives."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path, PurePath

from gpumeth.errors import GpumethError
from gpumeth.io.archives import list_archive_members
from gpumeth.io.compression import FileType, detect_file_type, open_input
from gpumeth.io.delimited import find_tab
from gpumeth.io.geo_metadata import (
    METADATA_FILE_TYPES,
    GeoSeries,
    build_geo_column_values,
    read_geo_series,
)
from gpumeth.io.idat.pairs import is_idat_name, pair_idat_files
from gpumeth.io.matrix.column_groups import AUXILIARY_ROLES, build_table_samples, get_column_roles
from gpumeth.io.matrix.dialect import NotATableError
from gpumeth.io.matrix.reader import MatrixTable, TableContext
from gpumeth.io.sample_source import SIGNALS, SampleSource
from gpumeth.io.virtual_files import SourceFile, iter_chunks
from gpumeth.store.phenotypes import normalize_phenotypes
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

_MAX_NESTING_DEPTH = 3
_DATA_FILE_NAME = re.compile(
    r"(?i)(?!GPL\d|readme|filelist).*\.(idat|txt|csv|tsv|tab|xlsx?|parquet|soft|xml|zip|tar|tgz)"
    r"(\.gz|\.bz2)?"
)


def is_data_file_name(name: str) -> bool:
    """Return whether `name` may contain sample data. Platform files (GPL*) in a RAW.tar do not."""
    return bool(_DATA_FILE_NAME.fullmatch(name.rpartition("/")[2]))


@dataclass
class InputCollection:
    context: TableContext
    idats: list[SourceFile] = field(default_factory=list)
    tables: list[MatrixTable] = field(default_factory=list)
    explicit_roles: dict[MatrixTable, str] = field(default_factory=dict)
    series: list[GeoSeries] = field(default_factory=list)
    archived_tables: set[MatrixTable] = field(default_factory=set)  # from an archive or workbook

    def add_file(self, file: SourceFile, depth: int = 0) -> None:
        """Add `file`. Raise `NotATableError` if it contains no array data."""
        if is_idat_name(file):
            self.idats.append(file)
            return
        file_type = detect_file_type(file)
        if file_type in (FileType.TAR, FileType.ZIP, FileType.WORKBOOK):
            if depth == _MAX_NESTING_DEPTH:
                raise GpumethError(f"{file} is an archive nested over {depth} deep, the limit.")
            members = list_archive_members(file, file_type, is_data_file_name, self.context.scratch)
            if file_type is FileType.WORKBOOK and (sheet_name := self.context.options.sheet_name):
                tabs = {member.name: member for member in members}
                members = [tabs[find_tab(file, tabs, sheet_name)]]
            self.add_file_group(file, members, depth + 1)
        elif file_type in METADATA_FILE_TYPES:
            self._add_geo_metadata(file, file_type, {})
        else:
            self.tables.append(MatrixTable(file, file_type, self.context))

    @property
    def has_values(self) -> bool:
        return any(
            not set(get_column_roles(table)) <= set(AUXILIARY_ROLES) for table in self.tables
        )

    def add_file_with_role(self, file: SourceFile, role: str) -> None:
        inputs = InputCollection(self.context)
        inputs.add_file(file)
        if len(inputs.tables) > 1:
            matching_tables = [table for table in inputs.tables if role in get_column_roles(table)]
            inputs.tables = matching_tables or inputs.tables
        if len(inputs.tables) != 1:
            raise GpumethError(f"{file} must contain one {role} table, not {len(inputs.tables)}.")
        self.tables += inputs.tables
        self.explicit_roles[inputs.tables[0]] = role

    def add_file_group(self, origin: object, files: Iterable[SourceFile], depth: int = 0) -> None:
        """Add the IDAT files among `files` or, if there are none, those that are tables."""
        files = list(files)
        if idats := [file for file in files if is_idat_name(file)]:
            self.idats += idats
            return
        for xml in (file for file in files if file.name.lower().endswith(".xml")):
            if detect_file_type(xml) is FileType.MINIML:
                self._add_geo_metadata(xml, FileType.MINIML, {file.name: file for file in files})
                return
        start_index, skip_reasons = len(self.tables), []
        for file in files:
            try:
                self.add_file(file, depth)
            except NotATableError as error:
                skip_reasons.append(str(error))
        if any(table.has_infinium_ids for table in self.tables[start_index:]):
            # The tables without Infinium ids are then sample sheets, keys or file lists.
            new_tables = self.tables[start_index:]
            self.tables[start_index:] = [table for table in new_tables if table.has_infinium_ids]
            skip_reasons += [
                f"{t.file} has no Infinium probe ids." for t in new_tables if not t.has_infinium_ids
            ]
        self.archived_tables.update(self.tables[start_index:])
        if len(skip_reasons) == len(files) and len(self.tables) == start_index:
            if len(skip_reasons) == 1:
                raise NotATableError(skip_reasons[0])
            raise NotATableError(f"{origin} holds no IDAT file and no table.")
        for reason in skip_reasons:
            log.info(f"Skipping: {reason}")

    def _add_geo_metadata(
        self, file: SourceFile, file_type: FileType, sibling_files: dict[str, SourceFile]
    ) -> None:
        scratch = self.context.scratch
        series = read_geo_series(file, file_type, scratch)
        self.series.append(series)
        tables: list[SourceFile] = [*series.tables]
        for sample in series.samples:
            name = PurePath(sample.table_file).name
            if not name:
                continue
            source = sibling_files.get(name)
            if source is None and isinstance(file, Path):
                source = file.parent / name
            if source is None or (isinstance(source, Path) and not source.is_file()):
                raise NotATableError(
                    f"{file} needs its tables in the same directory, and {name} is missing. Pass "
                    "the complete .tgz file, or pass this file as --samples to import only the "
                    "phenotypes."
                )
            with open_input(source) as stream:
                header = "\t".join(sample.table_header).encode() + b"\n"
                chunks = chain([header], iter_chunks(stream))
                label = f"{file}/{sample.accession}"
                tables.append(scratch.add_virtual_file(label, source, chunks))
        if file_type is FileType.MATRIX and any(sample.has_table for sample in series.samples):
            self.tables.append(MatrixTable(file, file_type, self.context))
        elif tables:
            self.tables += [MatrixTable(table, FileType.TEXT, self.context) for table in tables]
        else:
            raise NotATableError(
                f"{file} describes samples but holds no values. Pass it as --samples with the "
                f"series' other files, or run `gpumeth geo {series.accession}`."
            )

    def build_sources(self) -> list[SampleSource]:
        """Return one source per sample. Archived betas are dropped if the sample has signals."""
        matrix_samples = build_table_samples(self.tables, self.explicit_roles)
        ids_with_signals = {
            sample.sample_id for sample in matrix_samples if sample.data_type == SIGNALS
        }
        sources: list[SampleSource] = [*pair_idat_files(self.idats)]
        sources += [
            sample
            for sample in matrix_samples
            if sample.data_type == SIGNALS
            or sample.table not in self.archived_tables
            or sample.sample_id not in ids_with_signals
        ]
        records = {
            s.accession: (series.accession, s) for series in self.series for s in series.samples
        }
        for source in sources:
            if geo_entry := records.get(source.sample_id):
                source.column_values = build_geo_column_values(*geo_entry)
                source.phenotypes = geo_entry[1].get_phenotypes()
        for series in self.series:
            phenotypes = {
                source.sample_id: source.phenotypes
                for source in sources
                if source.column_values.get("geo_series") == series.accession
            }
            normalize_phenotypes(phenotypes, series.accession)
        return sources
