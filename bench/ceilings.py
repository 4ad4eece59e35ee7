"""The machine's transfer rates in bytes per second, which bound the speed of any command."""

import os
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from bench.timing import measure_seconds
from gpumeth.engine.devices import Gpu
from gpumeth.engine.resources import get_core_limit

_BLOCK_BYTES, _MAX_TRANSFER_BYTES = 2**22, 2**28


def _measure_file_rate(directory: Path, byte_count: int, *, is_read: bool) -> float:
    """Write and sync one file per core. Return that rate, or that of reading the files again."""
    thread_count, block = get_core_limit(), os.urandom(_BLOCK_BYTES)
    block_count = max(byte_count // (thread_count * _BLOCK_BYTES), 1)
    buffers = [bytearray(_BLOCK_BYTES) for _ in range(thread_count)]

    def write_file(index: int) -> None:
        with (directory / str(index)).open("wb") as file:
            file.writelines([block] * block_count)
            file.flush()
            os.fsync(file.fileno())

    def read_file(index: int) -> None:
        with (directory / str(index)).open("rb", buffering=0) as file:
            while file.readinto(buffers[index]):
                pass

    directory.mkdir()
    try:
        with ThreadPoolExecutor(thread_count) as pool:
            start = time.perf_counter()
            list(pool.map(write_file, range(thread_count)))
            seconds = time.perf_counter() - start
            if is_read:
                seconds = measure_seconds(lambda: list(pool.map(read_file, range(thread_count))))
    finally:
        shutil.rmtree(directory)
    return thread_count * block_count * _BLOCK_BYTES / seconds


def _measure_transfer_rate(gpu: Gpu, byte_count: int, *, is_upload: bool) -> float:
    pinned = gpu.allocate_host_buffer((min(byte_count, _MAX_TRANSFER_BYTES),), np.uint8)
    upload = partial(gpu.upload_constant, pinned)  # both directions wait for the copy
    return pinned.nbytes / measure_seconds(
        upload if is_upload else partial(upload().get, out=pinned)
    )


def build_ceiling_cases(
    gpu: Gpu, directory: Path, byte_count: int
) -> dict[str, Callable[[], float]]:
    measure_file_rate = partial(_measure_file_rate, directory / "ceiling", byte_count)
    measure_transfer_rate = partial(_measure_transfer_rate, gpu, byte_count)
    return {
        "page-cache read, all cores": partial(measure_file_rate, is_read=True),
        "pinned upload": partial(measure_transfer_rate, is_upload=True),
        "pinned download": partial(measure_transfer_rate, is_upload=False),
        "disk write, with fsync": partial(measure_file_rate, is_read=False),
    }
