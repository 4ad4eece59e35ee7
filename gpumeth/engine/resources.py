"""The cores and memory that this process may use."""

import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from gpumeth.errors import GpumethError

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROCESS_CGROUPS = Path("/proc/self/cgroup")
_CORE_VARIABLES = (
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPUS_ON_NODE",
    "NSLOTS",
    "NCPUS",
    "PBS_NUM_PPN",
    "LSB_DJOB_NUMPROC",
)
_MEBIBYTE = 2**20
# Less than the interpreter and its libraries need, so a smaller rlimit is not the job's memory.
_MIN_RLIMIT_BYTES = 128 * _MEBIBYTE
# The remainder is for the interpreter, the libraries and the page cache.
PARTITION_MEMORY_FRACTION = 0.5


def parse_memory(size: str | int, option: str = "--memory") -> int:
    """Return the bytes in `4GB`, `500 MiB` or `8G`. A one-letter unit is binary, as in SLURM."""
    if isinstance(size, int) and size > 0:
        return size
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt])(b|ib|)\s*", str(size).lower())
    if not match or float(match[1]) == 0:
        raise GpumethError(f"{option} cannot be {size!r}. Give a size with its unit, such as 4GB.")
    base = 1000 if match[3] == "b" else 1024
    return int(float(match[1]) * base ** ("kmgt".index(match[2]) + 1))


def _read_integer_variable(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else 0


def _iter_cgroup_memory_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroups and all their ancestors."""
    for line in _PROCESS_CGROUPS.read_text().splitlines() if _PROCESS_CGROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for directory in (group, *group.parents):
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"
            path = _CGROUP_ROOT / controllers / directory / file_name
            if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
                yield int(limit)


def _iter_memory_rlimits() -> Iterator[int]:
    """Yield the soft limits in bytes, which PBS, SGE and LSF set instead of a variable."""
    for kind in (resource.RLIMIT_RSS, resource.RLIMIT_AS, resource.RLIMIT_DATA):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY and limit >= _MIN_RLIMIT_BYTES:
            yield limit


def get_core_limit() -> int:
    from dask.system import cpu_count

    return min([cpu_count(), *filter(None, map(_read_integer_variable, _CORE_VARIABLES))])


def get_memory_limit() -> int:
    requested = (
        _read_integer_variable("SLURM_MEM_PER_NODE") * _MEBIBYTE,
        _read_integer_variable("SLURM_MEM_PER_CPU") * _MEBIBYTE * get_core_limit(),
    )
    limits = (*_iter_cgroup_memory_limits(), *_iter_memory_rlimits(), *filter(None, requested))
    return min([psutil.virtual_memory().total, *limits])


def get_memory_budget(memory: str | int | None) -> int:
    """Return the bytes of the `memory` option, or its default."""
    if memory is None:
        return int(get_memory_limit() * PARTITION_MEMORY_FRACTION)
    return parse_memory(memory)
