"""A lower bound on a job's CPU time, from its I/O and its matrix products."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.timing import measure_cpu_seconds

_BLOCK_BYTES, _BLOCK_COUNT, _MATRIX_SIZE = 2**22, 64, 1500


def count_bytes(*paths: Path) -> int:
    files = (file for path in paths for file in ([path] if path.is_file() else path.rglob("*")))
    return sum(file.stat().st_size for file in files if file.is_file())


@dataclass(frozen=True)
class LowerBound:
    """CPU seconds for each byte through the file cache, and for each float32 multiply-add."""

    read_seconds: float
    write_seconds: float
    multiply_seconds: float

    @classmethod
    def from_measurement(cls, directory: Path) -> "LowerBound":
        path, block = directory / "lower_bound.bin", bytearray(os.urandom(_BLOCK_BYTES))

        def write_blocks() -> None:
            with path.open("wb", buffering=0) as file:
                file.writelines([block] * _BLOCK_COUNT)
                os.fsync(file.fileno())

        def read_blocks() -> None:
            with path.open("rb", buffering=0) as file:
                while file.readinto(block):
                    pass

        write_seconds, read_seconds = (
            measure_cpu_seconds(function) / (_BLOCK_BYTES * _BLOCK_COUNT)
            for function in (write_blocks, read_blocks)
        )
        path.unlink()
        first, second = np.ones((2, _MATRIX_SIZE, _MATRIX_SIZE), np.float32)
        return cls(
            read_seconds,
            write_seconds,
            measure_cpu_seconds(lambda: first @ second) / _MATRIX_SIZE**3,
        )

    def estimate_seconds(
        self, bytes_read: float, bytes_written: float, multiply_adds: float
    ) -> float:
        return (
            bytes_read * self.read_seconds
            + bytes_written * self.write_seconds
            + multiply_adds * self.multiply_seconds
        )
