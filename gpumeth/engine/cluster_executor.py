"""Cluster execution: the task function is sent once per pass, and tasks carry only partitions."""

import pickle
import resource
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from gpumeth.engine.clusters import Cluster
from gpumeth.engine.serialization import serialize_task
from gpumeth.engine.thread_limits import limit_blas_threads
from gpumeth.errors import GpumethError
from gpumeth.version import __version__

_TASKS_PER_THREAD = 2  # so that the next task is queued when one finishes
_POLL_INTERVAL_SECONDS = 2.0

# State of a worker process.
_deserialization_lock = threading.Lock()
_task_function_cache: dict[str, Callable[[Any], Any]] = {}


def _check_worker_version(version: str, payload: bytes) -> bytes:
    if version != __version__:
        raise GpumethError(f"A worker has gpumeth {__version__}, but the client has {version}.")
    return payload


def run_partition(payload_id: str, payload: bytes, partition: Any) -> tuple[Any, int]:
    """Run one task on a worker, and return its result and the process's peak memory in bytes."""
    with _deserialization_lock:
        if payload_id not in _task_function_cache:
            _task_function_cache.clear()
            _task_function_cache[payload_id] = pickle.loads(payload)
        task_function = _task_function_cache[payload_id]
    with limit_blas_threads():
        return task_function(partition), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def iter_cluster_results(
    cluster: Cluster,
    task_function: Callable[[Any], Any],
    partitions: Sequence[Any],
    *,
    in_order: bool,
) -> Generator[tuple[int, Any, int], None, None]:
    """Yield each partition's index, its result, and its worker's peak memory.

    At most `_TASKS_PER_THREAD` tasks per worker thread are submitted at a time.
    """
    from distributed import KilledWorker
    from distributed.comm.core import CommClosedError

    client, payload_id = cluster.client, uuid.uuid4().hex
    with warnings.catch_warnings(action="ignore"):
        # Unlike scattered data, a task is recomputed if all workers that held it die.
        payload = client.submit(
            _check_worker_version,
            __version__,
            serialize_task(task_function),
            key=f"payload-{payload_id}",
        )
    futures: dict[int, Any] = {}
    addresses: dict[int, str | None] = {}  # the worker to which each task is pinned
    caches = cluster.worker_caches
    submitted_count, next_check, completion_event = 0, 0.0, threading.Event()
    # A pinned task is not rescheduled if its worker dies, so a long wait would delay its recovery.
    timeout_seconds = _POLL_INTERVAL_SECONDS if caches else cluster.timeout_seconds

    def submit_partition(index: int, address: str | None) -> None:
        call = run_partition, payload_id, payload, partitions[index]
        if caches and address:
            future = caches.submit_task(client, address, *call, key=(f"pinned-{payload_id}", index))
        else:
            future = client.submit(*call, key=(f"partition-{payload_id}", index))
        future.add_done_callback(lambda _: completion_event.set())
        futures[index], addresses[index] = future, address

    try:
        while futures or submitted_count < len(partitions):
            if time.monotonic() >= next_check:  # the worker count can change
                max_in_flight = _TASKS_PER_THREAD * cluster.get_thread_count()
                next_check = time.monotonic() + _POLL_INTERVAL_SECONDS
                if caches:
                    caches.update_workers(client, workers := client.nthreads())
                    for index in [i for i in futures if addresses[i] not in (None, *workers)]:
                        futures[index].cancel()
                        submit_partition(index, None)
            while submitted_count < len(partitions) and len(futures) < max_in_flight:
                address = caches.get_address(partitions[submitted_count]) if caches else None
                submit_partition(submitted_count, address)
                submitted_count += 1
            awaited_indices = [min(futures)] if in_order else list(futures)
            completion_event.clear()
            done_indices = [index for index in awaited_indices if futures[index].done()]
            for index in done_indices:
                try:
                    result, peak_memory = futures[index].result(timeout=timeout_seconds)
                except TimeoutError:  # its worker died, or the transfer is slow
                    timeout_seconds = min(2 * timeout_seconds, cluster.timeout_seconds)
                    continue
                del futures[index]
                yield index, result, peak_memory
            if not done_indices:
                completion_event.wait(_POLL_INTERVAL_SECONDS)
    except KilledWorker as error:
        raise GpumethError(
            f"Workers of {cluster.name} died repeatedly on one partition, possibly out of memory. "
            "Give them more memory or lower --memory, and rerun the command."
        ) from error
    except (CancelledError, CommClosedError) as error:
        raise GpumethError(
            f"Lost the connection to {cluster.name}. Committed results are kept; rerun the "
            "command to resume."
        ) from error
    finally:
        with suppress(OSError, RuntimeError):
            client.cancel([payload, *futures.values()])
