"""Selection and batching of the files to download for the requested samples of a series."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpumeth.ingest.geo.downloads import RemoteFile
from gpumeth.ingest.geo.inventory import DATA_TYPES, DataSourceCandidate, SeriesInventory
from gpumeth.io.geo_metadata import GeoSample
from gpumeth.io.sample_source import BETAS, IDAT

# Small enough that one batch is computed while the next downloads.
_ARRAYS_PER_BATCH = 96
_MAX_PREFERRED_TAR_BYTES = 10**9
SAMPLE_SUBSET_SCOPE = "some samples"


@dataclass(frozen=True)
class SeriesRequest:
    """A series, optionally restricted to `platforms` or `samples`."""

    series: str
    platforms: tuple[str, ...] = ()
    samples: frozenset[str] = frozenset()
    parent: str = ""  # the SuperSeries that listed it

    @property
    def scope(self) -> str:
        return SAMPLE_SUBSET_SCOPE if self.samples else ", ".join(self.platforms)

    def select_samples(self, inventory: SeriesInventory) -> dict[str, GeoSample]:
        return {
            sample.accession: sample
            for sample in inventory.samples
            if (not self.platforms or sample.platform in self.platforms)
            and (not self.samples or sample.accession in self.samples)
        }


class DownloadBatch(NamedTuple):
    samples: list[str]
    files: list[RemoteFile]


def rank_candidates(
    inventory: SeriesInventory,
    parent_inventory: SeriesInventory | None,
    accessions: Collection[str],
    data_types: Sequence[str],
    budget_bytes: int,
) -> list[DataSourceCandidate]:
    """Return the candidates of `data_types`, best first.

    Those of `parent_inventory` are included, since a SuperSeries may hold the signals of a
    subseries that has only betas.
    """
    inherited_candidates = [
        candidate
        for candidate in (parent_inventory.candidates if parent_inventory else ())
        if candidate.data_type != BETAS and not candidate.files_by_sample
    ]
    candidates = [
        *inventory.candidates,
        *(candidate for candidate in inherited_candidates if not candidate.error_message),
    ]

    def get_sort_key(candidate: DataSourceCandidate) -> tuple[int, bool]:
        # One small archive replaces many requests, if most of its samples are requested.
        covered = candidate.covered_accessions or ()
        is_preferred = (
            candidate.data_type == IDAT
            and candidate in inventory.candidates
            and candidate.files
            and candidate.files[0].size <= min(budget_bytes // 2, _MAX_PREFERRED_TAR_BYTES)
            and 2 * sum(accession in covered for accession in accessions) > len(covered)
        )
        return DATA_TYPES.index(candidate.data_type), not is_preferred

    return sorted(
        (candidate for candidate in candidates if candidate.data_type in data_types),
        key=get_sort_key,
    )


def plan_batches(
    candidate: DataSourceCandidate, accessions: Sequence[str], budget_bytes: int
) -> list[DownloadBatch]:
    covered = candidate.covered_accessions or {sample.accession for sample in candidate.geo_samples}
    selected_accessions = [gsm for gsm in accessions if gsm in covered or not covered]
    if not candidate.files_by_sample:
        files = [*candidate.files, *candidate.reference_matrices]
        return [DownloadBatch(selected_accessions, files)] if selected_accessions else []
    batches: list[DownloadBatch] = []
    available_bytes = 0
    for accession in selected_accessions:
        sample_bytes = sum(file.size for file in candidate.files_by_sample[accession])
        if sample_bytes > available_bytes or len(batches[-1].samples) == _ARRAYS_PER_BATCH:
            batches.append(DownloadBatch([], []))
            available_bytes = budget_bytes // 3
        batches[-1].samples.append(accession)
        batches[-1].files.extend(candidate.files_by_sample[accession])
        available_bytes -= sample_bytes
    return batches


def iter_expected_batches(
    candidates: Sequence[DataSourceCandidate], accessions: Sequence[str], budget_bytes: int
) -> Iterator[tuple[DataSourceCandidate, DownloadBatch]]:
    """Yield the batches that will be downloaded if no candidate fails."""
    for candidate in candidates:
        for batch in plan_batches(candidate, accessions, budget_bytes):
            yield candidate, batch
            planned_accessions = set(batch.samples)
            accessions = [gsm for gsm in accessions if gsm not in planned_accessions]


def create_subseries_requests(
    request: SeriesRequest, members: Sequence[str]
) -> list[SeriesRequest]:
    return [replace(request, series=member, parent=request.series) for member in members]
