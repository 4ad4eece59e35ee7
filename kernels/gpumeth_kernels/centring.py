"""Conversion to M-values and centring in one kernel. Rows are samples, and columns are probes."""

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import block_count, block_index, f64, kernel, thread_count, thread_index
from gpumeth_kernels.grouped import get_tile_starts
from gpumeth_kernels.m_values import to_m_value


@kernel()
def _centre_probes(tile_starts: Array, values: Array, is_beta: bool, moments: Array) -> None:
    # `tile_starts` only sets the number of blocks. The CPU traverses whole rows.
    first = block_index() * thread_count() + thread_index()
    stride = block_count() * thread_count()
    width = values.shape[1]
    means = moments[0]
    sums = moments[1]  # first of the counts, then of the squares
    for row in range(values.shape[0]):
        x = values[row]
        for j in range(first, width if is_beta else 0, stride):
            x[j] = to_m_value(x[j])
        for j in range(first, width, stride):
            value = f64(x[j])
            means[j] += value if value == value else 0.0
            sums[j] += 1.0 if value == value else 0.0
    for j in range(first, width, stride):
        means[j] = means[j] / sums[j] if sums[j] > 0.0 else 0.0
        sums[j] = 0.0
    for row in range(values.shape[0]):
        x = values[row]
        for j in range(first, width, stride):
            deviation = x[j] - means[j]
            deviation = deviation if deviation == deviation else 0.0
            x[j] = deviation
            sums[j] += deviation * deviation


def centre_probes(values: Array, *, is_beta: bool) -> Array:
    """Centre float32 `values` in place, with 0 for NaN. Return the means and sums of squares.

    With `is_beta`, the values are first converted to M-values.
    """
    moments = get_namespace(values).zeros((2, values.shape[1]))
    _centre_probes(get_tile_starts(values), values, is_beta, moments)
    return moments
