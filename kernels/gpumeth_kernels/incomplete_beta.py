"""The regularized incomplete beta function and its inverse, with one pair of shapes per row.

Both use the continued fraction of DLMF 8.17.22, which converges fast below (a + 1) / (a + b + 2).
Above that point the shapes swap and x becomes 1 - x.
"""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    INF,
    NAN,
    accumulate,
    block_count,
    block_index,
    block_sum,
    device_function,
    exp,
    f64,
    fabs,
    get_block_count,
    isnan,
    kernel,
    log,
    log1p,
    max_num,
    min_num,
    sqrt,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.grouped import SCRATCH_WIDTH, get_tile_length, get_tile_starts

_TOLERANCE, _ROUNDING_ERROR = 1e-13, 1e-17
_TINY = 1e-300
_MAX_TERMS = 1e5
_SUBNORMAL_SCALE, _LOG_SUBNORMAL_SCALE = 2.0**100, 69.31471805599453
_HALF_LOG_2PI = 0.9189385332046728
_MAX_LOGIT = 690.0
_TILE_SIZE = 128
_SCRATCH_ROWS = 5
_TAIL_PROBABILITY, _MAX_ITERATIONS = 0.01, 5


@device_function
def _compute_stirling_error(a: float) -> float:
    """Return log Gamma(a) minus Stirling's formula, branch-free. The series needs z >= 8."""
    z = a + 8.0 if a < 8.0 else a
    r = 1.0 / (z * z)
    higher_terms = 1.0 / 1680.0 - r * (1.0 / 1188.0 - r * (691.0 / 360360.0 - r / 156.0))
    series = (1.0 / 12.0 - r * (1.0 / 360.0 - r * (1.0 / 1260.0 - r * higher_terms))) / z
    outer_factors = a * (a + 7.0)
    rising_factorial = (
        outer_factors * (outer_factors + 6.0) * (outer_factors + 10.0) * (outer_factors + 12.0)
    )  # a (a + 1) ... (a + 7)
    shift = (a - 0.5) * log(z / a) + log(1.0 / (r * r * r * r * rising_factorial)) - 8.0
    return series + (shift if a < 8.0 else 0.0)


@device_function
def _compute_mean_prefactor(a: float, b: float) -> tuple[float, float]:
    """Return the mean m, and log(m^a (1 - m)^b / B(a, b)).

    Expanding around the mean avoids the cancellation that costs lgamma nine digits at shapes of
    1e6.
    """
    mean = 1.0 - (1.0 - a / (a + b))  # so that mean and 1 - mean are both exact
    errors = (
        _compute_stirling_error(a + b) - _compute_stirling_error(a) - _compute_stirling_error(b)
    )
    return mean, 0.5 * log(a * b / (a + b)) - _HALF_LOG_2PI + errors


@device_function
def _compute_log_ratio(x: float, excess: float, inverse: float) -> float:
    """Return log(x / m) from x, x - m and 1 / m, preserving the precision of x - m."""
    # `log` cannot take a subnormal number.
    ratio = (x if x > _TINY else x * _SUBNORMAL_SCALE) * inverse
    rounding_error = (excess * inverse - (ratio - 1.0)) * (2.0 - ratio)
    return log(ratio) + (
        rounding_error if fabs(ratio - 1.0) < 0.5 else 0.0 if x > _TINY else -_LOG_SUBNORMAL_SCALE
    )


@device_function
def _compute_log_prefactor(
    x: float, y: float, a: float, b: float, mean: float, log_at_mean: float
) -> float:
    """Return log(x^a y^b / B(a, b)) for y = 1 - x."""
    excess = x - mean if mean < 0.5 else (1.0 - mean) - y
    x_term = a * _compute_log_ratio(x, excess, 1.0 / mean)
    return x_term + b * _compute_log_ratio(y, -excess, 1.0 / (1.0 - mean)) + log_at_mean


@device_function
def _compute_terms(a: float, b: float, m: float) -> tuple[float, float]:
    """Return the continued fraction's numerators 2m and 2m + 1, without their factor x."""
    even = m * (b - m) / ((a + 2.0 * m - 1.0) * (a + 2.0 * m))
    odd = -(a + m) * (a + b + m) / ((a + 2.0 * m) * (a + 2.0 * m + 1.0))
    return even, odd


@device_function
def _advance_recurrence(
    previous: float, current: float, even: float, odd: float
) -> tuple[float, float]:
    next_value = current + even * previous
    return next_value, next_value + odd * current


@device_function
def _get_max_terms(a: float, b: float) -> float:
    return min_num(100.0 + 10.0 * sqrt(a + b), _MAX_TERMS)


@device_function
def _is_unconverged(previous_numerator: float, previous_denominator: float, value: float) -> bool:
    return fabs(value * previous_denominator - previous_numerator) > _TOLERANCE * fabs(
        previous_numerator
    )


@device_function
def _compute_tile_cdf(
    source: Array,
    start: int,
    size: int,
    a: float,
    b: float,
    mean: float,
    log_at_mean: float,
    workspace: Array,
) -> None:
    """Write the CDF of a tile to `workspace[0]`. `a` is NaN if a shape is not positive."""
    # All values of a tile advance through the continued fraction together, so that the CPU can
    # vectorize. `folded` holds x, or -(1 - x) where the shapes swap.
    numerators = workspace[0]
    denominators = workspace[1]
    previous_numerators = workspace[2]
    previous_denominators = workspace[3]
    folded = workspace[4]
    swap_point = (a + 1.0) / (a + b + 2.0)
    first_term = (a + b) / (a + 1.0)
    first_term_swapped = -(a + b) / (b + 1.0)
    for j in range(thread_index(), size, thread_count()):
        x = f64(source[u64(start + j)])
        z = 0.0 if x <= 0.0 or x >= 1.0 else (x if x < swap_point else x - 1.0)
        folded[j] = z
        previous_numerators[j] = 1.0
        previous_denominators[j] = 1.0
        numerators[j] = 1.0
        denominators[j] = 1.0 - z * (first_term_swapped if z < 0.0 else first_term)
    m = 1.0
    unconverged = 0 if isnan(a) else 1
    while unconverged > 0 and m < _get_max_terms(a, b):
        e1, o1 = _compute_terms(a, b, m)
        e2, o2 = _compute_terms(a, b, m + 1.0)
        e3, o3 = _compute_terms(a, b, m + 2.0)
        e4, o4 = _compute_terms(a, b, m + 3.0)
        f1, p1 = _compute_terms(b, a, m)
        f2, p2 = _compute_terms(b, a, m + 1.0)
        f3, p3 = _compute_terms(b, a, m + 2.0)
        f4, p4 = _compute_terms(b, a, m + 3.0)
        m += 4.0
        unconverged = 0  # per thread: no thread reads another's values
        for j in range(thread_index(), size, thread_count()):
            is_swapped = folded[j] < 0.0
            z = fabs(folded[j])
            even = z * (f1 if is_swapped else e1)
            odd = z * (p1 if is_swapped else o1)
            t0, t1 = _advance_recurrence(previous_numerators[j], numerators[j], even, odd)
            b0, b1 = _advance_recurrence(previous_denominators[j], denominators[j], even, odd)
            even = z * (f2 if is_swapped else e2)
            odd = z * (p2 if is_swapped else o2)
            t0, t1 = _advance_recurrence(t0, t1, even, odd)
            b0, b1 = _advance_recurrence(b0, b1, even, odd)
            even = z * (f3 if is_swapped else e3)
            odd = z * (p3 if is_swapped else o3)
            t0, t1 = _advance_recurrence(t0, t1, even, odd)
            b0, b1 = _advance_recurrence(b0, b1, even, odd)
            even = z * (f4 if is_swapped else e4)
            odd = z * (p4 if is_swapped else o4)
            t0, t1 = _advance_recurrence(t0, t1, even, odd)
            b0, b1 = _advance_recurrence(b0, b1, even, odd)
            scale = 1.0 / b1
            previous_numerators[j] = t0 * scale
            previous_denominators[j] = b0 * scale
            numerators[j] = t1 * scale
            denominators[j] = 1.0
            unconverged += 1 if _is_unconverged(t0, b0, t1 * scale) else 0
    for j in range(thread_index(), size, thread_count()):
        x = f64(source[u64(start + j)])
        tail = exp(_compute_log_prefactor(x, 1.0 - x, a, b, mean, log_at_mean)) * numerators[j]
        tail = 0.0 * a if x <= 0.0 or x >= 1.0 else tail  # NaN if `a` is
        numerators[j] = tail * (1.0 / a) if x < swap_point else 1.0 - tail * (1.0 / b)


@kernel(block_size=64)
def _compute_beta_cdf(
    values: Array, shape_a: Array, shape_b: Array, scratch: Array, out: Array
) -> None:
    workspace = scratch[block_index()]
    count = values.shape[1]
    for row in range(block_index(), values.shape[0], block_count()):
        a = shape_a[row] if shape_a[row] > 0.0 and shape_b[row] > 0.0 else NAN
        mean, log_at_mean = _compute_mean_prefactor(a, shape_b[row])
        for start in range(0, count, _TILE_SIZE):
            size = _TILE_SIZE if count - start > _TILE_SIZE else count - start
            _compute_tile_cdf(
                values[row], start, size, a, shape_b[row], mean, log_at_mean, workspace
            )
            for j in range(thread_index(), size, thread_count()):
                out[row, u64(start + j)] = workspace[0, j]


@kernel(block_size=128)
def _compute_cdf_sums(
    values: Array, shape_a: Array, shape_b: Array, scratch: Array, out: Array
) -> None:
    workspace = scratch[block_index()]
    count = values.shape[1]
    for row in range(block_index(), values.shape[0], block_count()):
        a = shape_a[row] if shape_a[row] > 0.0 and shape_b[row] > 0.0 else NAN
        mean, log_at_mean = _compute_mean_prefactor(a, shape_b[row])
        total = 0.0
        sum_of_squares = 0.0
        for start in range(0, count, _TILE_SIZE):
            size = _TILE_SIZE if count - start > _TILE_SIZE else count - start
            _compute_tile_cdf(
                values[row], start, size, a, shape_b[row], mean, log_at_mean, workspace
            )
            for j in range(thread_index(), size, thread_count()):
                y = 0.0 if isnan(workspace[0, j]) else workspace[0, j]
                total = accumulate(total, y)
                sum_of_squares = accumulate(sum_of_squares, y * y)
        total = block_sum(total)
        sum_of_squares = block_sum(sum_of_squares)
        if thread_index() == 0:
            out[0, row] = total
            out[1, row] = sum_of_squares


@device_function
def _evaluate_continued_fraction(x: float, a: float, b: float) -> float:
    previous_denominator = 1.0 / (1.0 - x * (a + b) / (a + 1.0))
    previous_numerator = previous_denominator
    value = previous_denominator
    m = 1.0
    while m < _get_max_terms(a, b):
        even, odd = _compute_terms(a, b, m)
        t0, t1 = _advance_recurrence(previous_numerator, value, x * even, x * odd)
        b0, b1 = _advance_recurrence(previous_denominator, 1.0, x * even, x * odd)
        scale = 1.0 / b1
        previous_numerator = t0 * scale
        previous_denominator = b0 * scale
        value = t1 * scale
        if not _is_unconverged(t0, b0, value):
            break
        m += 1.0
    return value


@device_function
def _compute_log_cdf(
    x: float, y: float, a: float, b: float, mean: float, log_at_mean: float
) -> tuple[float, float]:
    """Return log I_x(a, b) and its derivative by logit(x), for y = 1 - x.

    `mean` and `log_at_mean` come from `_compute_mean_prefactor(a, b)`.
    """
    log_prefactor = _compute_log_prefactor(x, y, a, b, mean, log_at_mean)
    is_lower = x < (a + 1.0) / (a + b + 2.0)
    fraction = _evaluate_continued_fraction(
        x if is_lower else y, a if is_lower else b, b if is_lower else a
    )
    result = (
        log_prefactor + log(fraction / a) if is_lower else log1p(-exp(log_prefactor) * fraction / b)
    )
    return result, exp(log_prefactor - result)


@device_function
def _estimate_initial_logit(log_p: float, a: float, b: float) -> float:
    t = sqrt(-2.0 * log_p)
    # The normal quantile, by Abramowitz and Stegun 26.2.22.
    z = (2.30753 + 0.27061 * t) / (1.0 + t * (0.99229 + 0.04481 * t)) - t
    skew = (z * z + 2.0) * (1.0 / b - 1.0 / a) / 6.0 if a > 0.5 and b > 0.5 else 0.0
    return log(a / b) + z * sqrt(1.0 / a + 1.0 / b) + skew


@device_function
def _compute_halley_step(residual: float, slope: float, curvature: float) -> tuple[float, bool]:
    """Return a step in logit(x) that cancels `residual` in the log CDF, and whether it is the last.

    The log CDF is concave in logit(x), so Newton's method converges from any start. Halley's
    correction is added where it is small, which makes convergence cubic.
    """
    step = residual / slope
    correction = 0.5 * step * (curvature - slope)
    is_last = max_num(fabs(residual), fabs(correction)) < 1e-5 and correction == correction
    return step / (1.0 + correction) if fabs(correction) < 0.5 else step, is_last


@device_function
def _compute_logit_quantile(
    log_p: float, a: float, b: float, mean: float, log_at_mean: float
) -> float:
    """Return logit(x) such that log I_x(a, b) = `log_p`."""
    logit = _estimate_initial_logit(log_p, a, b)
    for _iteration in range(200):
        logit = min_num(max_num(logit, -_MAX_LOGIT), _MAX_LOGIT)
        odds = exp(logit)
        y = 1.0 / (1.0 + odds)
        log_cdf, slope = _compute_log_cdf(odds * y, y, a, b, mean, log_at_mean)
        if fabs(logit) >= _MAX_LOGIT and (log_p - log_cdf) * logit > 0.0:
            break
        step, is_last = _compute_halley_step(log_p - log_cdf, slope, (a - b * odds) * y)
        logit += step
        if is_last:
            break
    return logit


@device_function
def _compute_quantile(p: float, a: float, b: float, mean: float, log_at_mean: float) -> float:
    x = NAN
    if a > 0.0 and p >= 0.0 and p <= 1.0:
        x = 0.0 if p < 0.5 else 1.0
        if p > _TINY and p < 1.0:
            is_lower = p <= 0.5
            logit = _compute_logit_quantile(
                log(p if is_lower else 1.0 - p),
                a if is_lower else b,
                b if is_lower else a,
                mean if is_lower else 1.0 - mean,
                log_at_mean,
            )
            x = 1.0 / (1.0 + exp(-logit if is_lower else logit))
    return x


@kernel(block_size=64)
def _compute_beta_quantile(
    probabilities: Array, shape_a: Array, shape_b: Array, scratch: Array, out: Array
) -> None:
    # A tile iterates in lockstep. Tails and unconverged values are then solved individually.
    workspace = scratch[block_index()]
    points = workspace[_SCRATCH_ROWS]
    signs = workspace[_SCRATCH_ROWS + 1]
    logs = workspace[_SCRATCH_ROWS + 2]
    logits = workspace[_SCRATCH_ROWS + 3]
    converged = workspace[_SCRATCH_ROWS + 4]
    count = probabilities.shape[1]
    for row in range(block_index(), probabilities.shape[0], block_count()):
        a = shape_a[row] if shape_a[row] > 0.0 and shape_b[row] > 0.0 else NAN
        b = shape_b[row]
        source = probabilities[row]
        mean, log_at_mean = _compute_mean_prefactor(a, b)
        for start in range(0, count, _TILE_SIZE):
            size = _TILE_SIZE if count - start > _TILE_SIZE else count - start
            for j in range(thread_index(), size, thread_count()):
                p = f64(source[u64(start + j)])
                is_lower = p <= 0.5
                signs[j] = 1.0 if is_lower else -1.0
                logs[j] = log(max_num(p if is_lower else 1.0 - p, _TAIL_PROBABILITY))
                logits[j] = _estimate_initial_logit(
                    logs[j], a if is_lower else b, b if is_lower else a
                )
            unconverged = 0 if isnan(a) else 1
            iteration = 0
            while unconverged > 0 and iteration < _MAX_ITERATIONS:
                for j in range(thread_index(), size, thread_count()):
                    points[j] = 1.0 / (1.0 + exp(-signs[j] * logits[j]))
                _compute_tile_cdf(points, 0, size, a, b, mean, log_at_mean, workspace)
                unconverged = 0
                iteration += 1
                for j in range(thread_index(), size, thread_count()):
                    x = points[j]
                    tail = max_num(
                        workspace[0, j] if signs[j] > 0.0 else 1.0 - workspace[0, j], _TINY
                    )
                    slope = exp(_compute_log_prefactor(x, 1.0 - x, a, b, mean, log_at_mean)) / tail
                    curvature = signs[j] * (a - (a + b) * x)
                    step, is_last = _compute_halley_step(logs[j] - log(tail), slope, curvature)
                    logits[j] += step
                    converged[j] = 1.0 if is_last else 0.0
                    unconverged += 0 if is_last else 1
            for j in range(thread_index(), size, thread_count()):
                p = f64(source[u64(start + j)])
                if (
                    iteration > 0
                    and converged[j] > 0.0
                    and p >= _TAIL_PROBABILITY
                    and p <= 1.0 - _TAIL_PROBABILITY
                ):
                    out[row, u64(start + j)] = 1.0 / (1.0 + exp(-signs[j] * logits[j]))
                else:
                    out[row, u64(start + j)] = _compute_quantile(p, a, b, mean, log_at_mean)


def compute_beta_cdf(values: Array, a: Array, b: Array) -> Array:
    """Return I_x(a[i], b[i]) for each x in row i, as float64. NaN if a shape is not positive."""
    xp = get_namespace(values)
    out = xp.empty(values.shape, np.float64)
    scratch = xp.empty((get_block_count(values), _SCRATCH_ROWS, _TILE_SIZE), np.float64)
    _compute_beta_cdf(values, a.astype(np.float64), b.astype(np.float64), scratch, out)
    return out


def compute_cdf_sums(values: Array, a: Array, b: Array) -> Array:
    """Return two rows: the sum and sum of squares of each row's CDF values, ignoring NaN."""
    xp = get_namespace(values)
    out = xp.empty((2, len(values)))
    scratch = xp.empty((get_block_count(values), _SCRATCH_ROWS, _TILE_SIZE))
    _compute_cdf_sums(values, a, b, scratch, out)
    return out


def compute_beta_quantile(probabilities: Array, a: Array, b: Array) -> Array:
    """Return the inverse of `compute_beta_cdf`."""
    xp = get_namespace(probabilities)
    out = xp.empty(probabilities.shape, np.float64)
    scratch = xp.empty((get_block_count(probabilities), 2 * _SCRATCH_ROWS, _TILE_SIZE), np.float64)
    _compute_beta_quantile(probabilities, a.astype(np.float64), b.astype(np.float64), scratch, out)
    return out


@kernel()
def _compute_log_f_tail(
    tile_starts: Array,
    statistics: Array,
    numerator_df: Array,
    denominator_df: Array,
    scratch: Array,
    out: Array,
) -> None:
    # `_compute_log_cdf` for a tile of values in lockstep, each with its own shapes.
    workspace = scratch[block_index()]
    points = workspace[0]  # x, or 1 - x where the shapes swap; 0 after convergence
    shapes_a = workspace[1]
    shapes_b = workspace[2]
    log_prefactors = workspace[3]
    signs = workspace[4]
    values = workspace[5]
    previous_numerators = workspace[6]
    previous_denominators = workspace[7]
    for tile in range(block_index(), tile_starts.shape[0], block_count()):
        tile_start = tile_starts[tile]
        length = get_tile_length(tile_start, out.shape[0])
        for j in range(thread_index(), length, thread_count()):
            a = 0.5 * denominator_df[u64(tile_start + j)]
            b = 0.5 * numerator_df[u64(tile_start + j)]
            raw_odds = statistics[u64(tile_start + j)] * b / a
            odds = min_num(max_num(raw_odds, _TINY), 1.0 / _TINY)
            x = 1.0 / (1.0 + odds)
            mean, log_at_mean = _compute_mean_prefactor(a, b)
            log_prefactor = _compute_log_prefactor(x, odds * x, a, b, mean, log_at_mean)
            is_valid = (raw_odds >= 0.0) & (a > 0.0) & (b > 0.0)
            log_prefactors[j] = log_prefactor + (
                (0.0 if raw_odds > _TINY else -INF) if is_valid else NAN
            )
        for j in range(thread_index(), length, thread_count()):
            a = 0.5 * denominator_df[u64(tile_start + j)]
            b = 0.5 * numerator_df[u64(tile_start + j)]
            odds = min_num(statistics[u64(tile_start + j)] * b / a, 1.0 / _TINY)
            x = 1.0 / (1.0 + odds)
            is_lower = x < (a + 1.0) / (a + b + 2.0)
            points[j] = x if is_lower else odds * x
            signs[j] = 1.0 if is_lower else -1.0
            shapes_a[j] = a if is_lower else b
            shapes_b[j] = b if is_lower else a
        for j in range(thread_index(), length, thread_count()):
            values[j] = 1.0 / (1.0 - points[j] * (shapes_a[j] + shapes_b[j]) / (shapes_a[j] + 1.0))
            previous_numerators[j] = values[j]
            previous_denominators[j] = values[j]
        m = 1.0
        unconverged = 1
        while unconverged > 0 and m < _MAX_TERMS:
            unconverged = 0
            for j in range(thread_index(), length, thread_count()):
                even, odd = _compute_terms(shapes_a[j], shapes_b[j], m)
                x = points[j]
                t0, t1 = _advance_recurrence(previous_numerators[j], values[j], x * even, x * odd)
                b0, b1 = _advance_recurrence(previous_denominators[j], 1.0, x * even, x * odd)
                scale = 1.0 / b1
                previous_numerators[j] = t0 * scale
                previous_denominators[j] = b0 * scale
                values[j] = t1 * scale
                # With very large degrees of freedom, rounding error exceeds `_TOLERANCE`.
                tolerance = fabs(t0) * max_num(_TOLERANCE, _ROUNDING_ERROR * shapes_a[j])
                is_active = (fabs(t1 * scale * b0 - t0) > tolerance) & (log_prefactors[j] > -INF)
                points[j] = x if is_active else 0.0
                unconverged += 1 if is_active else 0
            m += 1.0
        for j in range(thread_index(), length, thread_count()):
            fraction = values[j] / shapes_a[j]
            opposite_tail = exp(log_prefactors[j]) * fraction if log_prefactors[j] > -INF else 0.0
            complement = 1.0 - opposite_tail
            log_value = log(fraction if signs[j] > 0.0 else complement)
            # The second term corrects the rounding error of `complement`.
            result = log_value + (
                log_prefactors[j]
                if signs[j] > 0.0
                else (1.0 - complement - opposite_tail) / complement
            )
            out[u64(tile_start + j)] = NAN if isnan(log_prefactors[j]) else result


def compute_log_f_tail(statistics: Array, numerator_df: Array, denominator_df: Array) -> Array:
    """Return the natural log of each F statistic's p-value."""
    xp = get_namespace(statistics)
    tile_starts = get_tile_starts((out := xp.empty(len(statistics), np.float64))[None])
    scratch = xp.empty((get_block_count(tile_starts), 8, SCRATCH_WIDTH))
    _compute_log_f_tail(tile_starts, statistics, numerator_df, denominator_df, scratch, out)
    return out


@kernel(splits_rows=True)
def _match_beta_quantiles(points: Array, source: Array, target: Array, out: Array) -> None:
    for row in range(block_index(), points.shape[0], block_count()):
        source_mean, source_scale = _compute_mean_prefactor(source[row, 0], source[row, 1])
        target_mean, target_scale = _compute_mean_prefactor(target[row, 0], target[row, 1])
        for j in range(thread_index(), points.shape[1], thread_count()):
            x = points[row, j]
            if x > 0.0 and x < 1.0:
                # Use the nearer tail, where the probability keeps its precision.
                is_lower = x <= source_mean
                shape_index = 0 if is_lower else 1
                log_p, _slope = _compute_log_cdf(
                    x if is_lower else 1.0 - x,
                    1.0 - x if is_lower else x,
                    source[row, shape_index],
                    source[row, 1 - shape_index],
                    source_mean if is_lower else 1.0 - source_mean,
                    source_scale,
                )
                logit = NAN
                if log_p < 0.0 and not isnan(target_mean):
                    logit = _compute_logit_quantile(
                        log_p,
                        target[row, shape_index],
                        target[row, 1 - shape_index],
                        target_mean if is_lower else 1.0 - target_mean,
                        target_scale,
                    )
                x = 1.0 / (1.0 + exp(-logit if is_lower else logit))
            out[row, j] = x


def match_beta_quantiles(points: Array, source: Array, target: Array) -> Array:
    """Map `points` from one beta distribution to the same quantiles of another.

    `source` and `target` hold each row's (a, b).
    """
    xp = get_namespace(points)
    out = xp.empty(points.shape, np.float64)
    _match_beta_quantiles(points, xp.ascontiguousarray(source), xp.ascontiguousarray(target), out)
    return out
