"""The M step of a mixture of beta distributions."""

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    NAN,
    block_count,
    block_index,
    device_function,
    exp,
    fabs,
    kernel,
    lgamma,
    log,
    max_num,
    thread_count,
    thread_index,
)
from gpumeth_kernels.grouped import get_tile_length, get_tile_starts

_MAX_PRECISION = 1e7


@device_function
def _compute_polygammas(x: float) -> tuple[float, float]:
    digamma = 0.0
    trigamma = 0.0
    while x < 10.0:
        digamma -= 1.0 / x
        trigamma += 1.0 / (x * x)
        x += 1.0
    r = 1.0 / (x * x)
    series = r * (1.0 / 12.0 - r * (1.0 / 120.0 - r * (1.0 / 252.0 - r / 240.0)))
    digamma += log(x) - 0.5 / x - series
    series = r * (1.0 / 6.0 - r * (1.0 / 30.0 - r * (1.0 / 42.0 - r / 30.0)))
    return digamma, trigamma + (1.0 + 0.5 / x + series) / x


@device_function
def estimate_shapes(
    mean: float, variance: float, mean_log: float, mean_log_y: float
) -> tuple[float, float]:
    """Return (a, b) by Newton's method from the moment estimate, or NaN for zero variance."""
    precision = mean * (1.0 - mean) / variance - 1.0
    is_valid = variance > 0.0 and precision < _MAX_PRECISION
    a = mean * max_num(precision, 1e-3) if is_valid else NAN
    b = a * (1.0 - mean) / mean
    for _iteration in range(100 if is_valid else 0):
        psi_a, trigamma_a = _compute_polygammas(a)
        psi_b, trigamma_b = _compute_polygammas(b)
        psi_sum, trigamma_sum = _compute_polygammas(a + b)
        gradient_a = mean_log - psi_a + psi_sum
        gradient_b = mean_log_y - psi_b + psi_sum
        determinant = trigamma_a * trigamma_b - trigamma_sum * (trigamma_a + trigamma_b)
        step_a = (
            gradient_a * (trigamma_b - trigamma_sum) + gradient_b * trigamma_sum
        ) / determinant
        step_b = (
            gradient_b * (trigamma_a - trigamma_sum) + gradient_a * trigamma_sum
        ) / determinant
        damping = 1.0 / max_num(1.0, max_num(-2.0 * step_a / a, -2.0 * step_b / b))
        a += damping * step_a
        b += damping * step_b
        if fabs(step_a) < 1e-9 * a and fabs(step_b) < 1e-9 * b:
            break
    return a, b


@kernel(block_size=64)
def _estimate_beta_shapes(tile_starts: Array, logs: Array, out: Array) -> None:
    for tile in range(block_index(), tile_starts.shape[0], block_count()):
        tile_start = tile_starts[tile]
        for j in range(thread_index(), get_tile_length(tile_start, logs.shape[1]), thread_count()):
            mean_log = logs[0, tile_start + j]
            mean_log_y = logs[1, tile_start + j]
            # Johnson and Kotz's initial estimate, from the two geometric means.
            deficit = 1.0 - exp(mean_log) - exp(mean_log_y)
            a = 0.5 + 0.5 * exp(mean_log) / deficit
            b = 0.5 + 0.5 * exp(mean_log_y) / deficit
            variance = a * b / ((a + b) * (a + b) * (a + b + 1.0)) if deficit > 0.0 else 0.0
            a, b = estimate_shapes(a / (a + b), variance, mean_log, mean_log_y)
            out[0, tile_start + j] = a if a > 0.0 else 1.0
            out[1, tile_start + j] = b if a > 0.0 else 1.0
            out[2, tile_start + j] = lgamma(a + b) - lgamma(a) - lgamma(b) if a > 0.0 else 0.0


def estimate_beta_shapes(logs: Array) -> Array:
    """Run only the M step, and return three rows: a, b and -log B(a, b).

    The rows of `logs` are the means of log(x) and log(1 - x). Values with zero variance get the
    uniform distribution.
    """
    out = get_namespace(logs).empty((3, logs.shape[1]))
    _estimate_beta_shapes(get_tile_starts(logs), logs, out)
    return out
