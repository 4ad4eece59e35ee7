"""Loading of a candidate's downloaded files as validated sources, named by GEO accession."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gpumeth.errors import GpumethError, format_list
from gpumeth.ingest.geo import value_matching
from gpumeth.ingest.geo.inventory import DataSourceCandidate, format_unmatched_error
from gpumeth.ingest.geo.matching import SampleMatch, match_sources
from gpumeth.ingest.geo.store_group import StoreGroup, identify_platform, matches_manifest
from gpumeth.io.geo_metadata import GeoSample
from gpumeth.io.manifest.platforms import Platform, find_platform_by_gpl
from gpumeth.io.matrix.dialect import NotATableError
from gpumeth.io.matrix.reader import TableContext, TableSample
from gpumeth.io.matrix.validation import check_not_swapped, validate_table_samples
from gpumeth.io.sample_source import IDAT, SIGNALS, SampleSource
from gpumeth.io.source_discovery import InputCollection
from gpumeth.io.virtual_files import VirtualFile
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)


@dataclass
class LoadedSources:
    sources_by_platform: dict[str, list[SampleSource]] = field(
        default_factory=lambda: defaultdict(list)
    )
    sample_errors: dict[str, str] = field(default_factory=dict)  # by accession
    ambiguity_reason: str = ""  # why columns that may be requested samples were not loaded


def _discover_sources(files: Sequence[VirtualFile], context: TableContext) -> list[SampleSource]:
    collection = InputCollection(context)
    try:
        collection.add_file_group(format_list(files), files)
    except NotATableError as error:
        log.info(f"Skipping: {error}")
    return collection.build_sources() if collection.idats or collection.has_values else []


def _add_value_matches(
    sources: Sequence[SampleSource],
    matches: dict[SampleSource, SampleMatch],
    reference_matrices: Sequence[VirtualFile],
    context: TableContext,
) -> dict[SampleSource, SampleMatch]:
    columns = [
        source
        for source in sources
        if isinstance(source, TableSample)
        and source.data_type == SIGNALS
        and not source.error_message
    ]
    matched_accessions = {match.accession for match in matches.values()}
    for matrix in reference_matrices if any(column not in matches for column in columns) else ():
        reference_samples = [
            source
            for source in _discover_sources([matrix], context)
            if isinstance(source, TableSample)
        ]
        for column, accession in value_matching.match_by_values(columns, reference_samples).items():
            if column not in matches and accession not in matched_accessions:
                matches[column] = SampleMatch(accession, value_matching.VALUES_RULE)
    return matches


def load_sources(
    candidate: DataSourceCandidate,
    files: Sequence[VirtualFile],
    reference_matrices: Sequence[VirtualFile],
    requested_samples: Mapping[str, GeoSample],
    *,
    user_matches: Mapping[str, set[str]],
    context: TableContext,
    stores: StoreGroup,
) -> LoadedSources:
    """Return the sources of `requested_samples`. Raise `GpumethError` if a file is unreadable."""
    all_sources = _discover_sources(files, context)
    sources = [source for source in all_sources if source.data_type == candidate.data_type]
    # An archive may hold IDAT files despite its name, and a table may hold signals without roles.
    sources = sources or [
        source for source in all_sources if source.data_type == IDAT or candidate.covered_accessions
    ]
    matches = match_sources(sources, candidate.geo_samples, user_matches)
    matches = _add_value_matches(sources, matches, reference_matrices, context)
    unmatched_sources = [source for source in sources if source not in matches]
    result = LoadedSources(
        ambiguity_reason=format_unmatched_error(unmatched_sources) if unmatched_sources else ""
    )
    sources_by_gpl: dict[tuple[str, Platform | None], list[SampleSource]] = defaultdict(list)
    matches_by_accession = {
        accession: (source, rule) for source, (accession, rule) in matches.items()
    }
    for accession in requested_samples:
        if accession in matches_by_accession:
            source, rule = matches_by_accession[accession]
            source.column_values = {"geo_match": rule, "geo_name": source.sample_id}
            source.sample_id = accession
            gpl = requested_samples[accession].platform
            sources_by_gpl[gpl, identify_platform(gpl, source)].append(source)
    for (gpl, platform), group in sources_by_gpl.items():
        if platform and platform != find_platform_by_gpl(gpl):
            sample_ids = format_list((source.sample_id for source in group), 3)
            log.info(f"The IDAT files of {sample_ids}, on {gpl}, are those of {platform.name}.")
        samples_by_table = validate_table_samples(group)
        try:
            valid_sources = [source for source in group if not source.error_message]
            manifest = (
                stores.resolve_manifest(gpl, platform, valid_sources) if valid_sources else None
            )
            for table, columns in samples_by_table.items():
                assert manifest
                if not matches_manifest(manifest, columns[0]):
                    fraction = manifest.compute_match_fraction(table.values.ids)
                    raise GpumethError(
                        f"Only {fraction:.0%} of the probes in {table.file} are on {gpl}, by "
                        f"{manifest.format_label()}."
                    )
                check_not_swapped(columns, manifest)
            if manifest:
                result.sources_by_platform[manifest.platform] += valid_sources
        except GpumethError as error:
            for source in group:
                source.error_message = source.error_message or str(error)
        result.sample_errors |= {
            source.sample_id: source.error_message for source in group if source.error_message
        }
    return result
