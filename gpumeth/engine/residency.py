"""Partitions that stay in memory between passes, in this process or on a cluster's workers."""

import threading
import uuid
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from gpumeth.engine.devices import Device
from gpumeth_kernels.arrays import Array, is_on_host, to_host


class PartitionCache:
    """Arrays in up to half of the GPU's free memory, and then in `host_bytes` of host memory.

    Nothing is evicted: passes visit partitions in a cycle, so eviction would cause more misses.
    """

    def __init__(self, host_bytes: int) -> None:
        self._host_bytes, self._device_bytes = host_bytes, 0
        self._used_host_bytes = self._used_device_bytes = 0
        self._arrays: dict[int, Array] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        # A worker that is short of memory spills an empty cache, which frees the arrays.
        return PartitionCache, (self._host_bytes,)

    def get_array(self, device: Device, key: int) -> Array | None:
        """Return the array of `key` on `device`, or None."""
        array = self._arrays.get(key)
        return None if array is None else device.xp.asarray(array)

    def _reserve_device_memory(self, device: Device, size: int) -> bool:
        available_bytes = device.get_available_memory(0)
        self._device_bytes = self._device_bytes or available_bytes // 2
        # The second limit applies when other processes fill the same GPU.
        fits = self._used_device_bytes + size <= self._device_bytes <= 2 * available_bytes
        self._used_device_bytes += size if fits else 0
        return fits

    def add_array(self, device: Device, key: int, array: Array) -> None:
        """Keep `array` if it fits. It must not be modified afterwards."""
        with self._lock:
            if not is_on_host(array) and self._reserve_device_memory(device, array.nbytes):
                self._arrays[key] = array
                return
            if self._used_host_bytes + array.nbytes > self._host_bytes:
                return
            self._used_host_bytes += array.nbytes
        self._arrays[key] = to_host(array)

    def release_arrays(self) -> None:
        self._arrays.clear()


_worker_cache: ContextVar[PartitionCache | None] = ContextVar("worker_cache", default=None)


def get_worker_cache() -> PartitionCache | None:
    """Return the cache of the worker that runs the current task, if the task is pinned to it."""
    return _worker_cache.get()


def _call_with_cache(cache: PartitionCache, function: Callable[..., Any], *arguments: Any) -> Any:
    token = _worker_cache.set(cache)
    try:
        return function(*arguments)
    finally:
        _worker_cache.reset(token)


class WorkerCaches:
    """A `PartitionCache` on each worker, and the assignment of partitions to those workers.

    Each cache is the result of a Dask task, so Dask frees it even if this process is killed.
    """

    def __init__(self, partitions: Sequence[range], bytes_per_thread: int) -> None:
        self._indices = {partition: index for index, partition in enumerate(partitions)}
        self._bytes_per_thread = bytes_per_thread
        self._thread_counts: dict[str, int] = {}
        self._futures: dict[str, Any] = {}
        self._addresses: list[str] = []
        self._dependencies: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def update_workers(self, client: Any, thread_counts: dict[str, int]) -> None:
        """Start again with empty caches if a worker has joined or left, to balance the load."""
        if thread_counts == self._thread_counts:
            return
        # Each old cache is freed when the tasks that use it have finished.
        self._thread_counts, self._futures = thread_counts, {}
        for address, count in thread_counts.items():
            self._futures[address] = client.submit(
                PartitionCache,
                count * self._bytes_per_thread,
                key=f"cache-{uuid.uuid4().hex}",
                workers=[address],
            )
        slots = [(i, address) for address, count in thread_counts.items() for i in range(count)]
        self._addresses = [address for _, address in sorted(slots)]

    def get_address(self, partition: range) -> str | None:
        """Return the worker that keeps `partition`, or None if there is no worker."""
        index = self._indices[partition]  # a resumed pass omits the first partitions
        return self._addresses[index % len(self._addresses)] if self._addresses else None

    def submit_task(self, client: Any, address: str, *call: Any, key: Any) -> Any:
        """Run `call`, a function and its arguments, with the cache of the worker at `address`."""
        # Dask would let idle workers steal a task whose restriction is only a preference.
        cache = self._futures[address]
        future = client.submit(_call_with_cache, cache, *call, key=key, workers=[address])
        # Otherwise the scheduler could receive the cache's release before it registers the task.
        self._dependencies[future] = cache
        return future

    def release_arrays(self) -> None:
        for future in (*self._futures.values(), *self._dependencies.values()):
            future.release()
        self._thread_counts, self._futures, self._addresses = {}, {}, []
