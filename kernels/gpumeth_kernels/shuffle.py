"""Shuffling of each probe's values among the samples, with one random stream per probe."""

from gpumeth_kernels.arrays import Array
from gpumeth_kernels.dsl import (
    block_count,
    block_index,
    i64,
    kernel,
    thread_count,
    thread_index,
    u64,
)
from gpumeth_kernels.grouped import get_tile_length, get_tile_starts

# Park and Miller's generator.
MODULUS, MULTIPLIER = 2**31 - 1, 48271


@kernel()
def _shuffle_columns(tile_starts: Array, order: Array, states: Array, values: Array) -> None:
    for tile in range(block_index(), tile_starts.shape[0], block_count()):
        tile_start = tile_starts[tile]
        length = get_tile_length(tile_start, values.shape[1])
        for index in range(1, order.shape[0]):
            row = u64(order[index])
            for j in range(thread_index(), length, thread_count()):
                column = u64(tile_start + j)
                product = states[column] * MULTIPLIER
                state = (product & MODULUS) + (product >> 31)
                state = state - MODULUS if state >= MODULUS else state
                states[column] = state
                swap_row = u64(order[u64(i64(state * (index + 1)) >> 31)])
                swapped_value = values[row, column]
                values[row, column] = values[swap_row, column]
                values[swap_row, column] = swapped_value


def shuffle_columns(values: Array, order: Array, states: Array) -> None:
    """Shuffle the rows in `order` in place. `states`, from 1 to `MODULUS` - 1, are advanced."""
    _shuffle_columns(get_tile_starts(values), order, states, values)
