"""Execution of partitions in threads or on a Dask cluster, within the memory budget."""

import sys
from collections.abc import Callable, Iterator, Sequence, Sized
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from functools import cached_property, partial
from typing import Any, TypeVar

from gpumeth.engine import devices
from gpumeth.engine.clusters import IN_PROCESS_SCHEDULERS, Cluster, create_cluster
from gpumeth.engine.context import get_current_step, measure_pass
from gpumeth.engine.device_choice import is_gpu_faster
from gpumeth.engine.devices import Device, Gpu, select_device
from gpumeth.engine.progress import track_progress
from gpumeth.engine.resources import get_core_limit, get_memory_budget, parse_memory
from gpumeth.engine.thread_limits import limit_blas_threads
from gpumeth.errors import GpumethError, format_count
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

Partition = TypeVar("Partition", bound=Sized)
Result = TypeVar("Result")

# Larger partitions are no faster.
_MAX_PARTITION_BYTES = 128 * 2**20


class Engine:
    """The device, threads or cluster, and memory budget of one command.

    Tasks are the only source of parallelism: kernels are serial, and BLAS is limited to one thread
    per task. `worker_count` and `memory_budget` apply to this process, even with a cluster.
    """

    is_stopping = False  # set when a pass fails or is interrupted, so long tasks can exit early

    def __init__(
        self,
        device: str = "auto",
        memory: str | int | None = None,
        workers: int | None = None,
        scheduler: Any = "threads",
    ) -> None:
        if workers is not None and workers < 1:
            raise GpumethError(f"--workers cannot be {workers}. Give 1 or more.")
        scheduler_name = scheduler.lower() if isinstance(scheduler, str) else None
        requested_bytes = None if memory is None else parse_memory(memory)
        self.memory_budget = get_memory_budget(memory)
        self.cluster: Cluster | None = None
        if scheduler_name not in IN_PROCESS_SCHEDULERS:
            factory = partial(
                create_cluster, scheduler, workers, requested_bytes, self.memory_budget
            )
            self.cluster = get_current_step().root.enter_context_once(
                (scheduler, workers, requested_bytes), factory
            )
        local_workers = workers if scheduler_name in (*IN_PROCESS_SCHEDULERS, "processes") else None
        self.worker_count = (
            1 if scheduler_name == "synchronous" else local_workers or get_core_limit()
        )
        device = "gpu" if (scheduler_name, device) == ("gpus", "auto") else device
        self.device = Device()
        self._has_device = False
        if device != "auto" or self.cluster or not devices.is_driver_installed():
            self._set_device(select_device(device))

    def _set_device(self, device: Device) -> None:
        self.device, self._has_device = device, True
        resources = self.cluster.name if self.cluster else format_count(self.worker_count, "thread")
        log.info(f"Using {device.name}, with {resources}.")

    def choose_device(
        self, sample_count: int, probe_count: int, *, is_on_gpu: bool = False
    ) -> None:
        """Resolve `--device auto` for data of this size. Until then, `device` is the CPU.

        The first call decides for all engines of the current step.
        """
        if self._has_device:
            return
        step, shape = get_current_step(), (sample_count, probe_count)
        if step.uses_gpu is None:
            is_warm = "gpumeth_kernels.cuda" in sys.modules
            step.uses_gpu = is_on_gpu or is_gpu_faster(
                step.name, step.arguments, shape, self.worker_count, is_warm=is_warm
            )
        cpu = Device("the CPU (a GPU would not be faster for this job)")
        self._set_device(select_device("auto") if step.uses_gpu else cpu)

    @cached_property
    def task_memory(self) -> int:
        cluster_task_memory = self.cluster and self.cluster.task_memory
        return cluster_task_memory or self.memory_budget // self.worker_count

    @cached_property
    def task_device_memory(self) -> int:
        """A task's share of the free device memory, as a power of 2 so that runs agree on it."""
        share = self.device.get_available_memory(2**62) // self.worker_count
        return 1 << max(share.bit_length() - 1, 0)

    @property
    def local(self) -> "Engine":
        """This engine without its cluster, for tasks that need state local to this process."""
        if not self.cluster:
            return self
        local = Engine.__new__(Engine)
        vars(local).update(
            vars(self), cluster=None, task_memory=self.memory_budget // self.worker_count
        )
        return local

    def get_worker_state(self) -> dict[str, Any]:
        return vars(self) | {"cluster": None, "task_memory": self.task_memory}

    def split_partitions(
        self, items: Any, item_bytes: int, multiple_of: int = 1, available_bytes: int = 0
    ) -> list[Any]:
        """Return slices of `items` that fit `available_bytes`, by default `task_memory`.

        Their length is a multiple of `multiple_of` where memory allows.
        """
        max_length = max((available_bytes or self.task_memory) // item_bytes, 1)
        chunk_count = max(_MAX_PARTITION_BYTES // item_bytes // multiple_of, 1)
        length = min(max_length - max_length % multiple_of or max_length, chunk_count * multiple_of)
        return [items[start : start + length] for start in range(0, len(items), length)]

    def run_tasks(
        self,
        label: str,
        task_function: Callable[[Partition], Result],
        partitions: Sequence[Partition],
        *,
        partition_bytes: int,
        on_result: Callable[[Result], None],
        in_order: bool = False,
    ) -> None:
        """Call `task_function` on each partition, and `on_result` on each result in this thread.

        Results are not retained. With `in_order`, they arrive in the order of `partitions`. On a
        cluster, `task_function` is a copy, so its only effects are its result and the files that it
        writes. When this method returns or raises, no task is still running in this process.
        """
        if not partitions:
            return
        item_count = sum(map(len, partitions))
        task_function = partial(self.device.run_task, task_function)
        self.device.synchronize()
        with (
            track_progress(label, item_count) as advance,
            measure_pass(label, item_count) as metrics,
        ):

            def handle_result(index: int, result: Result) -> None:
                on_result(result)
                # Otherwise a task could reuse the result's memory while it is being read.
                self.device.synchronize()
                advance(len(partitions[index]))

            if not self.cluster:
                self._run_locally(
                    task_function, partitions, partition_bytes, handle_result, in_order=in_order
                )
                return
            from gpumeth.engine.cluster_executor import iter_cluster_results

            results = iter_cluster_results(
                self.cluster, task_function, partitions, in_order=in_order
            )
            with closing(results):
                for index, result, peak_memory in results:
                    metrics["worker_peak_memory"] = max(
                        metrics.get("worker_peak_memory", 0), peak_memory
                    )
                    handle_result(index, result)

    @contextmanager
    def _open_thread_pool(self, thread_count: int) -> Iterator[ThreadPoolExecutor]:
        pool = ThreadPoolExecutor(thread_count)
        try:
            yield pool
        finally:
            self.is_stopping = True
            pool.shutdown(cancel_futures=True)
            self.is_stopping = False

    def _run_locally(
        self,
        task_function: Callable[[Partition], Result],
        partitions: Sequence[Partition],
        partition_bytes: int,
        on_result: Callable[[int, Result], None],
        *,
        in_order: bool,
    ) -> None:
        # Queued tasks keep the threads busy while this thread waits for a result, or handles one.
        window_size = min(2 * self.worker_count, self.memory_budget // max(partition_bytes, 1))
        if window_size == 0:
            log.warning(
                f"The smallest partition needs {partition_bytes / 1e6:,.0f} MB, which is more than "
                "--memory. Running one task at a time."
            )
            window_size = 1
        # On a GPU the first partition runs alone, or every thread would compile the same kernels.
        serial_count = (
            len(partitions) if self.worker_count == 1 else int(isinstance(self.device, Gpu))
        )
        running: dict[Future[Result], int] = {}  # a sliding window, in the order of submission

        def deliver_next() -> None:
            awaited = [next(iter(running))] if in_order else running
            future = wait(awaited, return_when=FIRST_COMPLETED).done.pop()
            on_result(running.pop(future), future.result())

        with limit_blas_threads(), self._open_thread_pool(self.worker_count) as pool:
            for index in range(serial_count):
                on_result(index, task_function(partitions[index]))
            for index in range(serial_count, len(partitions)):
                if len(running) == window_size:
                    deliver_next()
                running[pool.submit(task_function, partitions[index])] = index
            while running:
                deliver_next()
