"""A limit of one BLAS thread per task, while any task of this process is running."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_limits = ExitStack()
_holder_count = 0


@lru_cache(maxsize=1)
def _get_threadpool_controller(module_count: int) -> ThreadpoolController:
    """Cache by `module_count`: finding thread pools takes 3 ms, and only imports add one."""
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so the last caller to exit lifts it."""
    global _holder_count
    with _lock:
        pools = _get_threadpool_controller(len(sys.modules))
        # OpenMP's limit belongs to the calling thread, and BLAS's to the process.
        openmp, blas = (pools.select(user_api=name) for name in ("openmp", "blas"))
        if any(pool.num_threads != 1 for pool in blas.lib_controllers):
            _limits.enter_context(blas.limit(limits=1))
        _holder_count += 1
    try:
        with openmp.limit(limits=1):
            yield
    finally:
        with _lock:
            _holder_count -= 1
            if not _holder_count:
                _limits.close()
