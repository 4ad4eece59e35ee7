"""The candidate data sources of a series, best first, from its metadata and table headers."""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.ingest.geo.accessions import get_accession_directory
from gpumeth.ingest.geo.downloads import RemoteFile
from gpumeth.ingest.geo.matching import match_sources
from gpumeth.ingest.geo.repositories import GeoRepository
from gpumeth.io.archives import list_archive_members
from gpumeth.io.compression import FileType, detect_file_type
from gpumeth.io.delimited import iter_file_lines
from gpumeth.io.geo_metadata import GeoSample, GeoSeries, read_geo_series
from gpumeth.io.http import NotFoundError
from gpumeth.io.idat.codec import read_address_count
from gpumeth.io.manifest.platforms import find_platform_by_address_count, find_platform_by_gpl
from gpumeth.io.matrix.column_groups import build_table_samples
from gpumeth.io.matrix.column_roles import BETA, INTENSITY_THRESHOLD
from gpumeth.io.matrix.dialect import NotATableError, detect_table_layout
from gpumeth.io.matrix.reader import MatrixTable, ParserConfig, TableContext, TableSample
from gpumeth.io.sample_source import BETAS, IDAT, SIGNALS, SampleSource
from gpumeth.io.source_discovery import is_data_file_name
from gpumeth.io.virtual_files import ScratchFile, VirtualFile, iter_chunks

DATA_TYPES = (IDAT, SIGNALS, BETAS)  # best first
_TYPICAL_IDAT_BYTES = 8 * 10**6
_IDAT_HEADER_BYTES = 2**17
_SAMPLE_IDAT_PATTERN = re.compile(r"(?i)(GSM\d+).*[_.-](grn|green|red)\.idat(\.gz)?")
_PROCESSED_NAME_PATTERN = re.compile(
    r"(?i)beta|(?<!un)(?<!non)(?<!non[-_])(?<!not[-_])(processed|normali[sz])"
)


@dataclass(frozen=True)
class DataSourceCandidate:
    """Files that may supply the data of some samples, as `data_type` or a better type."""

    data_type: str
    files: Sequence[RemoteFile] = ()
    geo_samples: Sequence[GeoSample] = ()  # the samples that its columns may match
    covered_accessions: frozenset[str] | None = None  # None if unknown until it is read
    files_by_sample: Mapping[str, Sequence[RemoteFile]] | None = None  # replaces `files`
    reference_matrices: Sequence[RemoteFile] = ()  # series matrices, for matching by values
    error_message: str = ""


@dataclass
class SeriesInventory:
    series: GeoSeries
    samples: list[GeoSample] = field(default_factory=list)  # those on methylation arrays
    candidates: list[DataSourceCandidate] = field(default_factory=list)


def format_unmatched_error(sources: Sequence[SampleSource]) -> str:
    return (
        f"{format_list(dict.fromkeys(source.file for source in sources), 2)} has "
        f"{format_count(len(sources), 'column')} with no unambiguous match to a sample: "
        f"{format_list((source.sample_id for source in sources), 4)}. Give --matches FILE."
    )


@dataclass(frozen=True)
class InventoryBuilder:
    repository: GeoRepository
    scratch_directory: Path
    parser_options: ParserConfig
    user_matches: Mapping[str, set[str]]
    extra_platforms: Sequence[str]  # GPLs from --platform, which may be unknown to gpumeth

    def build_inventory(self, accession: str) -> SeriesInventory:
        with ScratchFile(self.scratch_directory) as scratch:
            series, metadata_candidates = self._read_series_metadata(accession, scratch)
            gpls = [
                gpl
                for gpl in dict.fromkeys(sample.platform for sample in series.samples)
                if find_platform_by_gpl(gpl)
                or gpl in self.extra_platforms
                or self._has_methylation_idats(gpl, series.samples)
            ]
            samples = [sample for sample in series.samples if sample.platform in gpls]
            if not samples:
                return SeriesInventory(series)
            directory = f"{get_accession_directory(accession)}/suppl"
            filenames = {
                *self.repository.list_directory(directory),
                *(name for name in series.files if name.startswith("G")),
            }
            candidates, raw_archive = self._find_idat_candidates(
                accession, samples, f"{accession}_RAW.tar" in filenames
            )
            sample_accessions = {sample.accession for sample in samples}
            matrix_candidates = [
                replace(candidate, geo_samples=samples)
                for candidate in metadata_candidates
                if sample_accessions & (candidate.covered_accessions or set())
            ]
            if not candidates or len(candidates[0].covered_accessions or ()) < len(samples):
                data_filenames = sorted(
                    filter(is_data_file_name, filenames - {f"{accession}_RAW.tar"})
                )
                paths = [f"{directory}/{name}" for name in data_filenames]
                candidates += self._find_table_candidates(
                    paths, raw_archive, samples, matrix_candidates, scratch
                )
            candidates = sorted(
                [*matrix_candidates, *candidates],
                key=lambda candidate: DATA_TYPES.index(candidate.data_type),
            )
            return SeriesInventory(series, samples, candidates)

    def _has_methylation_idats(self, gpl: str, samples: Sequence[GeoSample]) -> bool:
        """Return whether the first IDAT file of `gpl` has the address count of a known platform.

        Genotyping and expression arrays have IDAT files too, with other address counts.
        """
        paths = (
            f"{get_accession_directory(sample.accession)}/suppl/{name}"
            for sample in samples
            for name in sample.files
            if sample.platform == gpl and _SAMPLE_IDAT_PATTERN.fullmatch(name) and "/" not in name
        )
        if (path := next(paths, None)) is None:
            return False
        try:
            with self.repository.open_lazily(path) as file, file.open("rb") as stream:
                header_bytes = stream.read(_IDAT_HEADER_BYTES)
        except NotFoundError:
            return False
        header = VirtualFile(
            path, len(header_bytes), "", lambda: io.BufferedReader(io.BytesIO(header_bytes))
        )
        try:
            return find_platform_by_address_count(read_address_count(header)) is not None
        except GpumethError:  # an expression array's files are encrypted
            return False

    def _read_series_metadata(
        self, accession: str, scratch: ScratchFile
    ) -> tuple[GeoSeries, list[DataSourceCandidate]]:
        """Read the series matrices, else SOFT, else MINiML. Each file is a candidate for betas."""
        directory = get_accession_directory(accession)
        listed_names = [
            name
            for name in self.repository.list_directory(f"{directory}/matrix")
            if "_series_matrix.txt" in name
        ]
        matrix_paths = [
            f"matrix/{name}" for name in listed_names or [f"{accession}_series_matrix.txt.gz"]
        ]
        family_paths = [f"soft/{accession}_family.soft.gz"], [f"miniml/{accession}_family.xml.tgz"]
        for paths in (matrix_paths, *family_paths):
            try:
                results = [
                    self._read_metadata_file(f"{directory}/{name}", scratch) for name in paths
                ]
            except NotFoundError:
                if listed_names:
                    raise
                continue
            samples = {
                sample.accession: sample
                for partial_series, _ in results
                for sample in partial_series.samples
            }
            series = replace(results[0][0], accession=accession, samples=list(samples.values()))
            return series, [candidate for _, candidate in results]
        raise NotFoundError(
            f"There is no series matrix, SOFT or MINiML file under {directory}. The series may be "
            "private or withdrawn; check the accession."
        )

    def _read_metadata_file(
        self, path: str, scratch: ScratchFile
    ) -> tuple[GeoSeries, DataSourceCandidate]:
        with self.repository.open_lazily(path) as file:
            remote_file, file_type = RemoteFile(path, file.size), detect_file_type(file)
            if file_type is FileType.TAR:
                with file.open("rb") as stream:
                    local_copy = scratch.add_virtual_file(path, file, iter_chunks(stream))
                xml_members = list_archive_members(
                    local_copy, file_type, lambda name: name.endswith(".xml"), scratch
                )
                if xml_members:
                    file, file_type = xml_members[0], FileType.MINIML
            series = read_geo_series(file, file_type)
        covered = frozenset(sample.accession for sample in series.samples if sample.has_table)
        return series, DataSourceCandidate(BETAS, [remote_file], covered_accessions=covered)

    def _read_raw_file_sizes(self, directory: str) -> dict[str, int] | None:
        """Return the sizes of RAW.tar and its members, or None without a usable filelist.txt."""
        try:
            with self.repository.open_lazily(f"{directory}/filelist.txt") as file:
                rows = [line.rstrip().split("\t") for line in iter_file_lines(file)]
        except NotFoundError:
            return None
        return {row[1]: int(row[3]) for row in rows if len(row) > 3 and row[3].isdigit()} or None

    def _find_idat_candidates(
        self, accession: str, samples: list[GeoSample], has_raw_archive: bool
    ) -> tuple[list[DataSourceCandidate], RemoteFile | None]:
        """Return the IDAT candidates (sample files, then RAW.tar), and RAW.tar if it may hold
        tables.
        """
        directory = f"{get_accession_directory(accession)}/suppl"
        archive_name = f"{accession}_RAW.tar"
        sizes = self._read_raw_file_sizes(directory) if has_raw_archive else {}
        pairs: dict[str, dict[bool, RemoteFile]] = {sample.accession: {} for sample in samples}
        for file in (*(file for sample in samples for file in sample.files), *(sizes or ())):
            match = _SAMPLE_IDAT_PATTERN.fullmatch(file)
            if match and match[1].upper() in pairs and "/" not in file:
                path = f"{get_accession_directory(match[1].upper())}/suppl/{file}"
                size = (sizes or {}).get(file)
                remote_file = RemoteFile(
                    path, size or _TYPICAL_IDAT_BYTES, is_size_listed=bool(size)
                )
                pairs[match[1].upper()].setdefault(match[2].lower() == "red", remote_file)
        files_by_sample = {
            gsm: list(pair.values()) for gsm, pair in pairs.items() if len(pair) == 2
        }
        covered_accessions = frozenset(files_by_sample)
        candidates = []
        if files_by_sample:
            candidates.append(
                DataSourceCandidate(IDAT, (), samples, covered_accessions, files_by_sample)
            )
        if not has_raw_archive:
            return candidates, None
        try:
            raw_archive = (
                RemoteFile(f"{directory}/{archive_name}", sizes[archive_name], is_size_listed=True)
                if sizes and archive_name in sizes
                else self._stat_file(f"{directory}/{archive_name}")
            )
        except NotFoundError:
            return candidates, None
        members = [name for name in sizes or () if name != archive_name and is_data_file_name(name)]
        idat_flags = [".idat" in name.lower() for name in members]
        if files_by_sample:
            candidates.append(DataSourceCandidate(IDAT, [raw_archive], samples, covered_accessions))
        elif sizes is None or any(idat_flags):
            candidates.append(DataSourceCandidate(IDAT, [raw_archive], samples))
        return candidates, raw_archive if sizes is None or not all(idat_flags) else None

    def _stat_file(self, path: str) -> RemoteFile:
        with self.repository.open_lazily(path) as file:
            return RemoteFile(path, file.size)

    def _find_table_candidates(
        self,
        paths: list[str],
        raw_archive: RemoteFile | None,
        samples: list[GeoSample],
        matrix_candidates: list[DataSourceCandidate],
        scratch: ScratchFile,
    ) -> list[DataSourceCandidate]:
        tables: dict[MatrixTable, RemoteFile] = {}
        opaque_files = [raw_archive] if raw_archive else []  # content unknown until downloaded
        failed_candidates = []
        for path in paths:
            try:
                with self.repository.open_lazily(path) as file:
                    remote_file, file_type = RemoteFile(path, file.size), detect_file_type(file)
                    layout = (
                        detect_table_layout(file, allow_custom_ids=False)
                        if file_type is FileType.TEXT
                        else None
                    )
                    if not layout or layout.is_transposed:
                        opaque_files.append(remote_file)
                    else:
                        context = TableContext(scratch, self.parser_options, 1)
                        tables[MatrixTable(file, file_type, context)] = remote_file
            except NotATableError:
                continue
            except GpumethError as error:
                data_type = (
                    BETAS if _PROCESSED_NAME_PATTERN.search(path.rpartition("/")[2]) else SIGNALS
                )
                failed_candidates.append(DataSourceCandidate(data_type, error_message=str(error)))
        candidates = [
            DataSourceCandidate(IDAT, [file], samples)
            for file in opaque_files
            if "idat" in file.path.lower()
        ]
        reference_matrices = [file for candidate in matrix_candidates for file in candidate.files]
        for group in self._group_columns(tables):
            files = dict.fromkeys(
                tables[table] for sample in group for table, _ in sample.role_columns.values()
            )
            candidates.append(
                self._create_table_candidate(group, list(files), samples, reference_matrices)
            )
        if opaque_files:
            candidates += [
                DataSourceCandidate(
                    SIGNALS, opaque_files, samples, reference_matrices=reference_matrices
                ),
                DataSourceCandidate(BETAS, opaque_files, samples),
            ]
        return candidates + failed_candidates

    @staticmethod
    def _group_columns(tables: Mapping[MatrixTable, RemoteFile]) -> list[list[TableSample]]:
        """Group the columns that are matched to samples together, unprocessed files first."""
        groups: dict[tuple[bool, str, str], list[TableSample]] = {}
        try:
            columns = build_table_samples(list(tables))
        except GpumethError:  # only p-values
            return []
        for column in columns:
            name = column.file.name
            platform = "".join(re.findall(r"GPL\d+", name)[:1])
            beta_filename = name if column.data_type == BETAS else ""
            is_processed = bool(_PROCESSED_NAME_PATTERN.search(name))
            key = (is_processed, column.data_type + beta_filename, platform)
            groups.setdefault(key, []).append(column)
        return [groups[key] for key in sorted(groups)]

    def _create_table_candidate(
        self,
        columns: list[TableSample],
        files: list[RemoteFile],
        samples: list[GeoSample],
        reference_matrices: list[RemoteFile],
    ) -> DataSourceCandidate:
        filename_gpls = re.findall(r"GPL\d+", columns[0].file.name)
        geo_samples = [sample for sample in samples if sample.platform in filename_gpls] or samples
        matches = match_sources(columns, geo_samples, self.user_matches)
        covered_accessions = frozenset(match.accession for match in matches.values())
        data_type = columns[0].data_type
        if data_type == BETAS and covered_accessions:
            # Rank signals without role names as signals, to avoid a silent fallback to betas.
            maxima = (
                column.role_columns[BETA][1].max_value
                for column in matches
                if isinstance(column, TableSample) and BETA in column.role_columns
            )
            data_type = SIGNALS if all(value > INTENSITY_THRESHOLD for value in maxima) else BETAS
        accessions = {sample.accession for sample in geo_samples}
        if len(matches) == len(columns) or covered_accessions >= accessions:
            return DataSourceCandidate(data_type, files, geo_samples, covered_accessions)
        if columns[0].data_type == SIGNALS and reference_matrices:
            return DataSourceCandidate(
                data_type, files, geo_samples, reference_matrices=reference_matrices
            )
        if matches:
            return DataSourceCandidate(data_type, files, geo_samples)
        return DataSourceCandidate(
            data_type, geo_samples=geo_samples, error_message=format_unmatched_error(columns)
        )
