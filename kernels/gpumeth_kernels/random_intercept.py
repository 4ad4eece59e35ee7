"""Generalized least squares for samples correlated within subjects, by REML for each probe.

The covariance of one subject's k samples is proportional to I + ratio * J. A system is then the
unweighted cross-products, minus ratio / (1 + k * ratio) times those of the subjects' sums. These
are accumulated once for each k, so the search for the ratio does not read the samples again.
"""

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    block_count,
    block_index,
    device_function,
    exp,
    get_total_thread_count,
    isnan,
    kernel,
    log,
    max_num,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.grouped import SampleGroups, get_tile_length, get_tile_starts
from gpumeth_kernels.regression import add_outer_product, factorize_system

# The search is over log(1 + k * ratio) for the largest k. Excluding negative ratios would make
# tests conservative where subjects do not differ.
_LOWER_BOUND, _UPPER_BOUND, _ITERATION_COUNT = -2.0, 12.0, 26
_INVERSE_GOLDEN_RATIO = 0.6180339887498949
_TINY = 1e-300


@device_function
def _compute_deviance(products: Array, max_group_size: int, ratio: float, system: Array) -> float:
    """Return the REML deviance, and leave the factorization in `system`.

    `products[k, 0, 1]` is the number of subjects with k values.
    """
    size = system.shape[0]
    count = 0.0
    deviance = 0.0
    for a in range(size):
        for b in range(a + 1):
            system[a, u64(b)] = products[0, a, u64(b)]
    for k in range(1, max_group_size + 1):
        if products[k, 0, 1] > 0.0:
            count += k * products[k, 0, 1]
            deviance += products[k, 0, 1] * log(1.0 + k * ratio)
            weight = ratio / (1.0 + k * ratio)
            for a in range(size):
                for b in range(a + 1):
                    system[a, u64(b)] -= weight * products[k, a, u64(b)]
    factorize_system(system, size - 2)
    for a in range(size - 2):
        if system[a, a] > 0.0:
            count -= 1.0
            deviance += log(system[a, a])
    return deviance + count * log(max_num(system[size - 2, size - 2], _TINY))


@kernel(block_size=64)
def _fit_random_intercept(
    tile_starts: Array,
    responses: Array,
    order: Array,
    starts: Array,
    design: Array,
    scratch: Array,
    systems: Array,
    out: Array,
) -> None:
    products = scratch[block_index() * thread_count() + thread_index()]
    slot_count = products.shape[0] - 1
    sample_terms = products[slot_count][0]
    subject_sums = products[slot_count][1]
    size = systems.shape[1]
    for tile in range(block_index(), tile_starts.shape[0], block_count()):
        tile_start = tile_starts[tile]
        for j in range(
            thread_index(), get_tile_length(tile_start, systems.shape[0]), thread_count()
        ):
            probe = tile_start + j
            for k in range(slot_count):
                for a in range(size):
                    for b in range(size):
                        products[k, a, u64(b)] = 0.0
            max_group_size = 1
            count = 0
            subject_count = 0
            for group in range(starts.shape[0] - 1):
                present_count = 0
                for a in range(size):
                    subject_sums[a] = 0.0
                for member in range(starts[group], starts[group + 1]):
                    i = u64(order[member])
                    if not isnan(responses[0, probe, i]):
                        present_count += 1
                        for a in range(size - 2):
                            sample_terms[a] = design[i, a]
                        sample_terms[size - 2] = responses[0, probe, i]
                        sample_terms[size - 1] = responses[1, probe, i]
                        add_outer_product(products[0], sample_terms, size, 1.0)
                        for a in range(size):
                            subject_sums[a] += sample_terms[a]
                if present_count > 0:
                    add_outer_product(products[present_count], subject_sums, size, 1.0)
                    products[present_count, 0, 1] += 1.0
                    max_group_size = (
                        present_count if present_count > max_group_size else max_group_size
                    )
                    count += present_count
                    subject_count += 1
            # Golden-section search, with `best` between `bracket_a` and `bracket_b`.
            bracket_a = _LOWER_BOUND
            bracket_b = _UPPER_BOUND
            best = bracket_b - _INVERSE_GOLDEN_RATIO * (bracket_b - bracket_a)
            min_deviance = _compute_deviance(
                products, max_group_size, (exp(best) - 1.0) / max_group_size, systems[probe]
            )
            for _iteration in range(_ITERATION_COUNT):
                candidate = bracket_a + _INVERSE_GOLDEN_RATIO * (bracket_b - bracket_a)
                deviance = _compute_deviance(
                    products,
                    max_group_size,
                    (exp(candidate) - 1.0) / max_group_size,
                    systems[probe],
                )
                if deviance < min_deviance:
                    bracket_a = best
                    best = candidate
                    min_deviance = deviance
                else:
                    bracket_b = bracket_a
                    bracket_a = candidate
            ratio = (exp(best) - 1.0) / max_group_size
            min_deviance = _compute_deviance(products, max_group_size, ratio, systems[probe])
            out[0, probe] = count
            out[1, probe] = subject_count
            out[2, probe] = ratio


def fit_random_intercept(
    values: Array,
    secondary_values: Array,
    subjects: SampleGroups,
    max_group_size: int,
    design: Array,
) -> tuple[Array, Array]:
    """Return the factorized systems, and each probe's value count, subject count and ratio.

    The systems contain both responses, and the ratio is fitted to `values`. No subject may have
    more than `max_group_size` samples.
    """
    xp, tile_starts, size = get_namespace(values), get_tile_starts(values), design.shape[1] + 2
    responses = xp.ascontiguousarray(xp.stack([values.T, secondary_values.T]))
    systems, out = xp.zeros((values.shape[1], size, size)), xp.empty((3, values.shape[1]))
    total_threads = get_total_thread_count(_fit_random_intercept, tile_starts)
    scratch = xp.empty((total_threads, max_group_size + 2, size, size))
    _fit_random_intercept(tile_starts, responses, *subjects, design, scratch, systems, out)
    return systems, out
