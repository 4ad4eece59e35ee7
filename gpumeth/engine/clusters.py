"""Dask clusters for `--scheduler`, started lazily by the first task."""

import importlib
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from gpumeth.engine.residency import WorkerCaches
from gpumeth.engine.resources import PARTITION_MEMORY_FRACTION, get_core_limit, parse_memory
from gpumeth.errors import GpumethError, format_count
from gpumeth.utils.filesystem import get_cache_directory
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

IN_PROCESS_SCHEDULERS = ("threads", "synchronous")
_JOBQUEUE_CLASSES = {
    "slurm": "SLURMCluster",
    "pbs": "PBSCluster",
    "sge": "SGECluster",
    "lsf": "LSFCluster",
}
_JOB_DEFAULTS = {"cores": 4, "memory": "16GiB"}
_JOB_SETTINGS = (
    "cores",
    "memory",
    "walltime",
    "queue",
    "account",
    "interface",
    "directive",
    "wait",
)
_SETTING_ALIASES = {("sge", "account"): "project", ("lsf", "account"): "project"}
_CONNECT_TIMEOUT_SECONDS, _QUEUE_TIMEOUT_SECONDS = 60.0, 6 * 3600.0
_THREADS_PER_GPU = 4  # overlaps I/O with computation
# Other users can reach these ports, and must not run code or inspect tasks through them.
_NO_HTTP_ROUTES: dict[str, Any] = {
    f"distributed.{part}.http.routes": [] for part in ("scheduler", "worker")
}
_NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


def _import_dependency(name: str, extra: str = "cluster") -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise GpumethError(
            f"This --scheduler needs {name}. Install gpumeth's {extra} extra."
        ) from error


class Cluster(ExitStack):
    """A Dask cluster as a context manager. On exit it stops only what it started."""

    name: str
    timeout_seconds = _CONNECT_TIMEOUT_SECONDS  # to wait for a worker when there is none
    task_memory: int | None = None  # set if workers have their own memory budget
    worker_caches: WorkerCaches | None = None  # set during a pass whose partitions stay resident
    is_single_host = False

    def _connect(self) -> Any:
        raise NotImplementedError

    def _start_cluster(self, factory: Callable[[], Any]) -> Any:
        import dask

        self.enter_context(dask.config.set(_NO_HTTP_ROUTES))
        cluster = self.enter_context(factory())
        return self._create_client(cluster)

    def _create_client(self, *target: Any, **options: Any) -> Any:
        client = _import_dependency("distributed").Client(*target, set_as_default=False, **options)
        self.callback(client.close)
        return client

    @cached_property
    def client(self) -> Any:
        try:
            return self._connect()
        except (OSError, RuntimeError, ValueError) as error:
            raise GpumethError(f"Cannot reach or start {self.name}: {error}") from error

    def get_thread_count(self) -> int:
        """Return the number of worker threads, waiting up to `timeout_seconds` for a worker."""
        if not (thread_count := sum(self.client.nthreads().values())):
            log.info(f"Waiting for a worker of {self.name}.")
            try:
                self.client.wait_for_workers(1, timeout=self.timeout_seconds)
            except TimeoutError:
                raise GpumethError(
                    f"Timed out after {self.timeout_seconds:,.0f} s waiting for a worker of "
                    f"{self.name}. Check that the workers start and can connect to the scheduler. "
                    "Committed results are kept."
                ) from None
        return max(thread_count, 1)


class _ProcessCluster(Cluster):
    is_single_host = True

    def __init__(self, worker_count: int) -> None:
        super().__init__()
        self.name = format_count(worker_count, "local worker")
        self._cluster_class = _import_dependency("distributed").LocalCluster
        self._options: dict[str, Any] = {"n_workers": worker_count, "threads_per_worker": 1}

    def _connect(self) -> Any:
        import dask

        # Otherwise Dask permanently removes a worker that is slow to restart.
        self.enter_context(dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}))
        # Partitions already fit the budget, and Dask's limit would also count the libraries.
        options = {"memory_limit": 0, "security": True, "silence_logs": logging.CRITICAL}
        return self._start_cluster(
            lambda: self._cluster_class(
                protocol="tls",
                host="127.0.0.1",
                scheduler_kwargs=_NO_DASHBOARD,
                **options,
                **self._options,
            )
        )


class _GpuCluster(_ProcessCluster):
    def __init__(self, worker_count: int | None, memory: int) -> None:
        dask_cuda = _import_dependency("dask_cuda", "multi-gpu")  # includes the cluster extra
        super().__init__(1)
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        # Kept as strings: a job scheduler may identify GPUs or MIG instances by UUID.
        device_names = (
            None
            if visible_devices is None
            else list(filter(None, map(str.strip, visible_devices.split(","))))
        )
        gpu_count = dask_cuda.utils.get_n_gpus() if device_names is None else len(device_names)
        if not 1 <= (worker_count or gpu_count) <= gpu_count:
            required = format_count(worker_count or 1, "GPU")
            raise GpumethError(f"--scheduler gpus needs {required}, and this job has {gpu_count}.")
        gpu_count = worker_count or gpu_count
        threads_per_worker = min(max(get_core_limit() // gpu_count, 1), _THREADS_PER_GPU)
        self.name = format_count(gpu_count, "GPU worker")
        self._cluster_class = dask_cuda.LocalCUDACluster
        self._options = {
            "CUDA_VISIBLE_DEVICES": device_names,
            "n_workers": gpu_count,
            "threads_per_worker": threads_per_worker,
        }
        self.task_memory = memory // (gpu_count * threads_per_worker)


class _ExternalCluster(Cluster):
    """A user-managed cluster, given as a client, an address or a scheduler file."""

    def __init__(self, target: Any, memory: int | None) -> None:
        super().__init__()
        self._target, self._memory = target, memory
        self.name = f"the cluster at {target}" if isinstance(target, str) else "the Dask cluster"

    def _connect(self) -> Any:
        if not isinstance(self._target, str):
            return self._target
        if "://" in self._target:
            return self._create_client(self._target, timeout=self.timeout_seconds)
        return self._create_client(scheduler_file=self._target, timeout=self.timeout_seconds)

    @cached_property
    def task_memory(self) -> int | None:  # type: ignore[override]
        self.get_thread_count()
        workers = self.client.scheduler_info(n_workers=-1)["workers"].values()
        task_budgets = [
            (self._memory or int(worker["memory_limit"] * PARTITION_MEMORY_FRACTION))
            // worker["nthreads"]
            for worker in workers
        ]
        return min(filter(None, task_budgets), default=None)


async def _check_job_submission(cluster: Any) -> None:
    """Raise the error of a rejected job submission, which Dask would only log."""
    from distributed import Status

    with suppress(OSError, RuntimeError):
        await cluster
    unsubmitted_jobs = [job for job in cluster.workers.values() if job.status is Status.created]
    try:
        for job in unsubmitted_jobs:
            await job
    except (OSError, RuntimeError):
        for job in unsubmitted_jobs:
            job.status = Status.failed
        raise


class _JobQueueCluster(Cluster):
    """A cluster with one worker per job. Dask's `jobqueue.yaml` supplies unspecified settings."""

    def __init__(self, system: str, settings: str, job_count: int, memory: int | None) -> None:
        import dask

        super().__init__()
        jobqueue = _import_dependency("dask_jobqueue")
        self._cluster_class = getattr(jobqueue, _JOBQUEUE_CLASSES[system])
        self._job_count = job_count
        self.name = format_count(job_count, f"{system.upper()} job")
        options: dict[str, Any] = {
            name: dask.config.get(f"jobqueue.{system}.{name}", None) or value
            for name, value in _JOB_DEFAULTS.items()
        }
        directives = []
        for setting in filter(None, settings.split(",")):
            name, _, value = setting.strip().partition("=")
            is_positive_integer = value.isdecimal() and int(value) > 0
            if (
                name not in _JOB_SETTINGS
                or not value
                or (name in ("cores", "wait") and not is_positive_integer)
            ):
                raise GpumethError(
                    f"--scheduler cannot take {name}={value}. Write it like "
                    f"{system}:cores=8,memory=32GB, with any of: {', '.join(_JOB_SETTINGS)}."
                )
            if name == "directive":
                directives.append(value)
            else:
                options[_SETTING_ALIASES.get((system, name), name)] = value
        self.timeout_seconds = float(options.pop("wait", _QUEUE_TIMEOUT_SECONDS))
        # Convert to bytes, so that the job's request and the worker's limit agree.
        cores = int(options["cores"])
        job_memory = parse_memory(options["memory"], "memory= of --scheduler")
        if memory and memory > job_memory:
            raise GpumethError(
                f"--memory is more than each job's {options['memory']}. Raise memory=."
            )
        site_config = dask.config.get(f"jobqueue.{system}")
        site_directives = (
            dask.config.get("job-extra-directives", None, site_config)
            or dask.config.get("job-extra", None, site_config)  # its former name
            or []
        )
        has_resource_spec = dask.config.get("resource-spec", None, site_config)
        if system == "sge" and not directives and not has_resource_spec:
            # dask-jobqueue requests no cores or memory from SGE, whose names vary by site.
            if "-pe" not in " ".join(site_directives).split():
                directives.append(f"-pe smp {cores}")
            directives.append(f"-l mem_free={-(-job_memory // cores // 2**20)}M")
        options["job_extra_directives"] = [*site_directives, *directives]
        options["worker_extra_args"] = [
            *dask.config.get(f"jobqueue.{system}.worker-extra-args", []),
            *("--no-dashboard", "--dashboard-address", _NO_DASHBOARD["dashboard_address"]),
        ]
        self._options = options | {"cores": cores, "memory": job_memory, "processes": 1}
        self.task_memory = (memory or int(job_memory * PARTITION_MEMORY_FRACTION)) // cores

    def _connect(self) -> Any:
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        client = self._start_cluster(
            lambda: self._cluster_class(
                security=True,
                shared_temp_directory=str(get_cache_directory()),
                scheduler_options=_NO_DASHBOARD,
                silence_logs="critical",
                **self._options,
            )
        )
        client.cluster.scale(jobs=self._job_count)
        client.cluster.sync(_check_job_submission, client.cluster)
        client.cluster.adapt(minimum_jobs=self._job_count, maximum_jobs=self._job_count)
        return client


def find_active_client() -> Any:
    """Return the `Client` on which Dask would compute by default, or None.

    Inside a worker's task, return None: waiting for tasks that need its thread would deadlock.
    """
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    import dask

    with suppress(ValueError):
        distributed.get_worker()
        return None
    scheduler = dask.config.get("scheduler", None)
    with suppress(ValueError):
        if scheduler in ("dask.distributed", "distributed"):
            scheduler = distributed.default_client()
    is_usable = isinstance(scheduler, distributed.Client) and scheduler.status == "running"
    return scheduler if is_usable and not scheduler.asynchronous else None


def create_cluster(
    scheduler: Any, worker_count: int | None, memory: int | None, local_memory: int
) -> Cluster:
    """Return the cluster for `scheduler`, without starting it.

    `memory` is the user's `--memory` in bytes, and `local_memory` is this machine's budget.
    """
    if not isinstance(scheduler, str | os.PathLike):
        return _ExternalCluster(scheduler, memory)
    text = os.fspath(scheduler)
    system, _, settings = text.partition(":")
    if text.lower() == "processes":
        return _ProcessCluster(worker_count or get_core_limit())
    if text.lower() == "gpus":
        return _GpuCluster(worker_count, local_memory)
    if system.lower() in _JOBQUEUE_CLASSES:
        return _JobQueueCluster(system.lower(), settings, worker_count or 1, memory)
    if "://" in text or Path(text).is_file():
        return _ExternalCluster(text, memory)
    choices = ", ".join([*IN_PROCESS_SCHEDULERS, "processes", "gpus", *_JOBQUEUE_CLASSES])
    raise GpumethError(
        f"--scheduler cannot be {text!r}. Choose from: {choices}, an address such as "
        "tcp://head:8786, or an existing scheduler file."
    )
