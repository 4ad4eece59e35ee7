"""The import order of series, whose inventories are built ahead in a thread pool."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

from gpumeth.ingest.geo.download_plan import SeriesRequest, create_subseries_requests
from gpumeth.ingest.geo.inventory import InventoryBuilder, SeriesInventory
from gpumeth.store.series_log import SeriesLogEntry

_LOOKAHEAD_COUNT, _INVENTORY_THREAD_COUNT = 6, 2


class SeriesQueue:
    """A queue in which a SuperSeries follows its subseries, and imports only the rest."""

    def __init__(
        self,
        requests: Sequence[SeriesRequest],
        skipped_series: Collection[str],
        inventory_builder: InventoryBuilder,
        find_final_entry: Callable[[SeriesRequest], SeriesLogEntry | None],
    ) -> None:
        self._queue, self._inventory_builder = deque(requests), inventory_builder
        self._find_final_entry = find_final_entry
        self._skipped_series = skipped_series
        self._pool = ThreadPoolExecutor(_INVENTORY_THREAD_COUNT)
        self._inventories: dict[str, Future[SeriesInventory]] = {}
        self._expanded_requests: set[SeriesRequest] = set()
        self._completed_requests: set[SeriesRequest] = set()

    def __len__(self) -> int:
        return len(self._queue)

    def _is_pending(self, request: SeriesRequest) -> bool:
        return (
            request.series not in self._skipped_series
            and replace(request, parent="") not in self._completed_requests
        )

    def _submit_inventory(self, series: str) -> Future[SeriesInventory]:
        if series not in self._inventories:
            self._inventories[series] = self._pool.submit(
                self._inventory_builder.build_inventory, series
            )
        return self._inventories[series]

    def _peek_requests(self) -> list[SeriesRequest]:
        window = islice(self._queue, 20 * _LOOKAHEAD_COUNT)
        pending = filter(self._is_pending, window)
        requests = (request for request in pending if not self._find_final_entry(request))
        return list(islice(requests, _LOOKAHEAD_COUNT))

    def get_parent_inventory(self, request: SeriesRequest) -> SeriesInventory | None:
        future = self._inventories.get(request.parent)
        return future.result() if future else None

    def iter_ready_inventories(self) -> Iterator[tuple[SeriesRequest, SeriesInventory]]:
        """Yield the next requests with their inventories, up to the first that is not ready."""
        for request in self._peek_requests():
            future = self._submit_inventory(request.series)
            if not future.done():
                return
            if not future.exception() and not future.result().series.subseries:
                yield request, future.result()

    def __iter__(self) -> Iterator[tuple[SeriesRequest, SeriesLogEntry | Future[SeriesInventory]]]:
        """Yield each request with its inventory, or with its series log entry if that is final."""
        while self._queue:
            request = self._queue.popleft()
            if not self._is_pending(request):
                continue
            request_key, entry = replace(request, parent=""), self._find_final_entry(request)
            members = entry.subseries.split() if entry else []
            future_or_entry = entry or self._submit_inventory(request.series)
            if isinstance(future_or_entry, Future):
                for next_request in self._peek_requests():
                    self._submit_inventory(next_request.series)
                members = (
                    [] if future_or_entry.exception() else future_or_entry.result().series.subseries
                )
            if members and request_key not in self._expanded_requests:
                self._expanded_requests.add(request_key)
                self._queue.extendleft(
                    reversed([*create_subseries_requests(request, members), request])
                )
                continue
            self._completed_requests.add(request_key)
            yield request, future_or_entry
            self._inventories.pop(request.series, None)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
