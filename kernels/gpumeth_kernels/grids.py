"""The grid that histograms and look-up tables share."""

from typing import Any, NamedTuple

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import device_function, sqrt

# AVX2 converts vectors of doubles only to 32-bit integers.
i32: Any = np.int32


class Grid(NamedTuple):
    """`bin_count` intervals from `low[i]` to `high[i]` in row i.

    With `is_sqrt_scale` they are uniform in the square root of the distance from `low`, which
    resolves both a narrow background peak and a wide signal peak.
    """

    low: Array
    high: Array
    bin_count: int
    is_sqrt_scale: bool = False

    def get_edges(self) -> Array:
        """Return the bin edges, with shape (rows, bin_count + 1)."""
        xp = get_namespace(self.low)
        fraction = xp.arange(self.bin_count + 1, dtype=np.float64) / self.bin_count
        fraction = fraction * fraction if self.is_sqrt_scale else fraction
        return self.low[:, None] + (self.high - self.low)[:, None] * fraction


def create_uniform_grid(like: Array, low: float, high: float, bin_count: int) -> Grid:
    """Return a grid with the same equal intervals for every row of `like`."""
    xp = get_namespace(like)
    return Grid(
        xp.full(len(like), low, np.float64), xp.full(len(like), high, np.float64), bin_count
    )


@device_function
def locate_on_grid(x: float, low: float, inverse_width: float, is_sqrt_scale: bool) -> float:
    """Return the position of `x` on the grid, clamped to [0, 1]. NaN maps to 0."""
    fraction = (x - low) * inverse_width
    fraction = fraction if fraction > 0.0 else 0.0
    fraction = fraction if fraction < 1.0 else 1.0
    return sqrt(fraction) if is_sqrt_scale else fraction


@device_function
def find_bin(position: float, bin_count: int) -> int:
    """Return the bin of a `position` from `locate_on_grid`."""
    scaled = position * bin_count
    return i32(scaled if scaled < bin_count - 1.0 else bin_count - 1.0)
