"""The series log entry of a series, derived from its stored samples."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from gpumeth.errors import format_count, format_list
from gpumeth.ingest.geo.download_plan import SeriesRequest
from gpumeth.ingest.geo.inventory import DATA_TYPES
from gpumeth.ingest.geo.store_group import StoreGroup
from gpumeth.io.geo_metadata import GeoSample
from gpumeth.store.schema import FAILED, OK, SKIPPED
from gpumeth.store.series_log import PARTIAL, SeriesLogEntry

_MAX_REASON_COUNT = 3


@dataclass
class SeriesAttempt:
    request: SeriesRequest
    samples: Mapping[str, GeoSample] = field(default_factory=dict)
    subseries: Collection[str] = ()
    platforms: Collection[str] = ()
    sample_errors: dict[str, str] = field(default_factory=dict)  # by accession
    series_error: str = ""  # raised before the samples were known


def _join_unique(texts: Iterable[str], separator: str = ", ") -> str:
    return separator.join(text for text in dict.fromkeys(texts) if text)


def _summarize_errors(errors: Mapping[str, str]) -> str:
    counts = Counter(errors.values())
    summaries = [
        f"{format_count(sample_count, 'sample')}: {message}"
        for message, sample_count in counts.most_common(_MAX_REASON_COUNT)
    ]
    if len(counts) > _MAX_REASON_COUNT:
        summaries.append("See import_reason for the other errors.")
    return " ".join(summaries)


def build_log_entry(attempt: SeriesAttempt, stores: StoreGroup) -> SeriesLogEntry:
    request, samples = attempt.request, attempt.samples
    stored_samples = {
        accession: stores.stored_samples[accession]
        for accession in samples
        if accession in stores.stored_samples
    }
    errors = {
        accession: stored.error_message
        for accession, stored in stored_samples.items()
        if stored.error_message and not stored.is_excluded
    }
    errors |= {
        accession: message
        for accession, message in attempt.sample_errors.items()
        if not stores.is_imported(accession)
    }
    ok_samples = [
        stored
        for accession, stored in stored_samples.items()
        if stored.is_imported and accession not in errors
    ]
    series_samples = [stored for stored in ok_samples if stored.series == request.series]
    status = (PARTIAL if ok_samples else FAILED) if errors else OK
    reason = _summarize_errors(errors)
    if attempt.series_error:
        status, reason = FAILED, attempt.series_error
    elif not samples:
        status = SKIPPED
        reason = (
            f"It has no sample on {request.scope or 'an Infinium methylation array'}. "
            f"Its platforms: {format_list(attempt.platforms) or 'none'}."
        )
    return SeriesLogEntry(
        series=request.series,
        scope=request.scope,
        status=status,
        platforms=_join_unique(sample.platform for sample in samples.values()),
        source=_join_unique(
            data_type
            for data_type in DATA_TYPES
            if any(stored.data_type == data_type for stored in series_samples)
        ),
        sample_count=len(samples),
        imported_count=len(series_samples),
        other_series_count=len(ok_samples) - len(series_samples),
        failed_count=len(errors),
        matched_by=_join_unique(stored.match_rule for stored in series_samples),
        subseries=_join_unique(attempt.subseries, " "),
        arrays=_join_unique((stored.platform_name for stored in ok_samples), " "),
        reason=reason,
    )
