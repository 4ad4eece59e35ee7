"""Tiles for kernels that read a whole partition once, from main memory rather than a cache."""

from gpumeth_kernels.arrays import Array, get_namespace, is_on_host
from gpumeth_kernels.dsl import device_function, f32, isnan, thread_count, thread_index, u64

# Small blocks spread a partition's few thousand probes over a GPU's multiprocessors.
BLOCK_SIZE = 64
# A CPU prefetches better along a wider tile, but its sums must stay in the cache.
_MAX_CPU_SUMS, _MIN_CPU_WIDTH = 8192, 256


def split_columns(values: Array, sums_per_probe: int) -> tuple[Array, int]:
    """Return the first column of each tile of `values`, and the tiles' width."""
    width = max(_MAX_CPU_SUMS // sums_per_probe // _MIN_CPU_WIDTH, 1) * _MIN_CPU_WIDTH
    width = min(width, max(values.shape[1], 1)) if is_on_host(values) else BLOCK_SIZE
    return get_namespace(values).arange(0, values.shape[1], width), width


def pad_width(tile_width: int) -> int:
    """Return the row length of scratch space. A power of two would cause CPU cache conflicts."""
    return tile_width + 16


@device_function
def limit_length(start: int, max_length: int, stop: int) -> int:
    return max_length if start + max_length < stop else stop - start


@device_function
def fill_rows(rows: Array, length: int, value: float) -> None:
    for row in range(rows.shape[0]):
        for j in range(thread_index(), length, thread_count()):
            rows[row, j] = value


@device_function
def find_first_value(values: Array, column: int) -> float:
    """Return the first value of a float32 column that is not NaN, or NaN."""
    value = f32(values[0, u64(column)])
    row = 1
    while isnan(value) and row < values.shape[0]:
        value = values[u64(row), u64(column)]
        row += 1
    return value
