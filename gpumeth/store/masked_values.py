"""A masked beta is a NaN that keeps its measured value in the payload of its 22 low bits.

Every reader sees an ordinary NaN. Clocks and cell fractions recover the value, which requires
neither a second layer nor a second normalization. See docs/reference/store-format.md.
"""

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace

_QUIET_NAN = 0x7FC00000
# The payloads 0 and 2**22 - 1 occur in hardware-generated NaNs, and encode no value.
_STEP_COUNT = 2**22 - 3


def mask_betas(betas: Array, is_masked: Array, is_failed: Array | None = None) -> None:
    """Replace the contiguous float32 matrix `betas` by NaN, in place, where `is_masked`.

    The rows in `is_failed` become NaN without a payload.
    """
    from gpumeth_kernels.masking import encode_masked_values

    xp = get_namespace(betas)
    is_cleared = xp.zeros(len(betas), np.bool_) if is_failed is None else is_failed
    encode_masked_values(
        betas, xp.ascontiguousarray(is_masked), is_cleared, _QUIET_NAN, _STEP_COUNT
    )


def unmask_betas(betas: Array) -> Array:
    """Return `betas` with the measured value in place of each masked one. Other NaNs remain."""
    xp = get_namespace(betas)
    if betas.dtype.kind != "f" or not betas.size:
        return betas
    # As an integer, only a NaN with a payload exceeds the default NaN, so one pass detects any.
    integer_type = np.dtype(f"i{betas.dtype.itemsize}")
    if betas.view(integer_type).max() <= int(np.array(np.nan, betas.dtype).view(integer_type)):
        return betas
    is_missing = xp.isnan(betas)
    steps = betas[is_missing].astype(np.float32).view(np.int32).astype(np.int64) - (_QUIET_NAN + 1)
    unmasked = betas.copy()
    has_value = (steps >= 0) & (steps <= _STEP_COUNT)
    unmasked[is_missing] = xp.where(has_value, steps / _STEP_COUNT, np.nan)
    return unmasked
