"""Look-ups: values by column index, and piecewise-linear functions by table."""

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    block_count,
    block_index,
    f64,
    i64,
    isnan,
    kernel,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.grids import Grid, locate_on_grid


@kernel(splits_rows=True)
def _take_columns(values: Array, columns: Array, offset: int, out: Array) -> None:
    for row in range(block_index(), values.shape[0], block_count()):
        source = values[row]
        target = out[row]
        for j in range(thread_index(), columns.shape[0], thread_count()):
            target[u64(offset + j)] = source[u64(columns[j])]


def take_columns(
    columns: Array, *matrices: Array, out: Array | None = None, offset: int = 0
) -> Array:
    """Return `matrix[:, columns]` of each matrix, concatenated. Bounds are not checked.

    They start at column `offset` of `out`.
    """
    first_matrix = matrices[0]
    if out is None:
        shape = (len(first_matrix), len(matrices) * len(columns))
        out = get_namespace(first_matrix).empty(shape, first_matrix.dtype)
    for index, matrix in enumerate(matrices):
        _take_columns(matrix, columns, offset + index * len(columns), out)
    return out


@kernel(splits_rows=True)
def _apply_lookup_table(
    values: Array, columns: Array, low: Array, high: Array, is_sqrt_scale: bool, table: Array
) -> None:
    bin_count = table.shape[1] - 1
    for row in range(block_index(), values.shape[0], block_count()):
        target = values[row]
        knots = table[row]
        start = low[row]
        inverse_width = 1.0 / (high[row] - start)
        for j in range(thread_index(), columns.shape[0], thread_count()):
            column = u64(columns[j])
            x = f64(target[column])
            position = locate_on_grid(x, start, inverse_width, is_sqrt_scale) * bin_count
            unclamped = i64(position)
            k = unclamped if unclamped < bin_count else bin_count - 1
            left_value = knots[u64(k)]
            mapped = left_value + (position - k) * (knots[u64(k + 1)] - left_value)
            target[column] = x if isnan(x) else mapped


def apply_lookup_table(values: Array, columns: Array, grid: Grid, table: Array) -> None:
    """Map `values[:, columns]` in place. `table` holds each row's function at `grid.get_edges()`.

    `columns` must be unique.
    """
    _apply_lookup_table(values, columns, grid.low, grid.high, grid.is_sqrt_scale, table)
