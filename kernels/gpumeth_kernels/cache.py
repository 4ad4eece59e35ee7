"""A disk cache of compiled kernels, with one file per kernel, signature and CPU target.

Numba's cache ignores a read-only directory, as in a container image. It also numbers its files in
an index, so two nodes that compile concurrently can store code under each other's keys.
`KernelCache` uses Numba's internals, so an untested Numba version falls back to Numba's cache.
"""

import functools
import hashlib
import logging
import os
import pickle
import shutil
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
import platformdirs

log = logging.getLogger("gpumeth.kernels")

_PACKAGE_DIRECTORY = Path(__file__).parent
_IS_TESTED_NUMBA = (0, 63) <= numba.version_info.short <= (0, 68)
_MAX_UNUSED_SECONDS = 30 * 24 * 3600
_AVX2_FEATURES = {"avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
# Code for one of these levels runs on every processor that has its features. The fastest is first.
_PORTABLE_LEVELS = {
    "x86-64-v4": _AVX2_FEATURES | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    "x86-64-v3": _AVX2_FEATURES,
}


def _compute_digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@functools.cache
def get_cache_directories() -> list[Path]:
    """Return the cache directories. All are read, and the first writable one is written."""
    sources = [path.read_bytes() for path in sorted(_PACKAGE_DIRECTORY.glob("*.py"))]
    name = f"kernels-{_compute_digest(sources, numba.__version__, sys.implementation.cache_tag)}"
    configured = [Path(numba.config.CACHE_DIR)] if numba.config.CACHE_DIR else []
    user_cache = Path(os.environ.get("GPUMETH_CACHE") or platformdirs.user_cache_path("gpumeth"))
    cache_directories = [*configured, _PACKAGE_DIRECTORY / "__pycache__", user_cache]
    return [directory / name for directory in cache_directories]


def get_host_cpu_levels() -> list[str]:
    features = {name for name, is_supported in llvm.get_host_cpu_features().items() if is_supported}
    return [level for level, required in _PORTABLE_LEVELS.items() if required <= features]


@functools.cache
def _get_target_digests() -> list[str]:
    """Return the digests of Numba's target, then of the portable levels that this CPU supports."""
    from numba.core.registry import cpu_target

    system, processor, features = cpu_target.target_context.codegen().magic_tuple()
    # NUMBA_CPU_NAME and NUMBA_ENABLE_AVX=0 request one specific target.
    is_default_target = numba.config.CPU_NAME is None and numba.config.ENABLE_AVX
    levels = get_host_cpu_levels() if is_default_target else []
    return [
        _compute_digest(system, processor, features),
        *(_compute_digest(system, name, "") for name in levels),
    ]


def list_compatible_files() -> list[Path]:
    if not _IS_TESTED_NUMBA:
        numba_cache = Path(numba.config.CACHE_DIR or platformdirs.user_cache_path("numba"))
        return [
            *_PACKAGE_DIRECTORY.glob("__pycache__/*.nbi"),
            *numba_cache.glob(f"{_PACKAGE_DIRECTORY.name}_*/*.nbi"),
        ]
    return [
        file
        for directory in get_cache_directories()
        for target in _get_target_digests()
        for file in directory.glob(f"*.{target}")
    ]


def prune_unused_directories(current: Path) -> None:
    """Delete the sibling directories of `current` that were not used for 30 days."""
    for directory in current.parent.glob("kernels-" + "[0-9a-f]" * 16):
        with suppress(OSError):
            # A reader that cannot update the directory's mtime still updates a file's atime.
            access_times = [file.stat().st_atime for file in directory.iterdir()]
            last_use = max([directory.stat().st_mtime, *access_times])
            if directory != current and time.time() - last_use > _MAX_UNUSED_SECONDS:
                shutil.rmtree(directory)


@functools.cache
def _record_use(directory: Path) -> None:
    with suppress(OSError):
        os.utime(directory)


def enable_caching(dispatcher: Any, source: Callable[..., Any]) -> None:
    if _IS_TESTED_NUMBA:
        dispatcher._cache = KernelCache(f"{source.__module__.rpartition('.')[2]}.{source.__name__}")
    else:
        with suppress(RuntimeError):  # no directory is writable, so each process compiles
            dispatcher.enable_caching()  # what `cache=True` calls


class KernelCache:
    """The part of Numba's cache interface that compilation calls."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _get_file_name(self, signature: Any, target: str) -> str:
        return f"{self._name}.{_compute_digest(str(signature))}.{target}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        from numba.core.compiler import CompileResult
        from numba.core.runtime import rtsys

        for target in _get_target_digests():
            for directory in get_cache_directories():
                path = directory / self._get_file_name(signature, target)
                with suppress(OSError, EOFError, pickle.UnpicklingError):
                    state = pickle.loads(path.read_bytes())
                    _record_use(directory)
                    # Numba would load its whole compiler here, which takes a third of a second.
                    rtsys.initialize(context)
                    return CompileResult._rebuild(context, *state)
        log.info(f"Compiling the kernel {self._name}, for its first use.")
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        from numba.core import serialize

        content = serialize.dumps(compiled._reduce())
        file_name = self._get_file_name(signature, _get_target_digests()[0])
        for directory in get_cache_directories():
            partial_path = directory / f"{uuid.uuid4().hex}.partial"
            with suppress(OSError):
                directory.mkdir(parents=True, exist_ok=True)
                with partial_path.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                partial_path.replace(directory / file_name)
                prune_unused_directories(directory)
                return
