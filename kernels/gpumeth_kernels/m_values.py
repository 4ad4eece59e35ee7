"""Betas to M-values, log2(beta / (1 - beta)), and back.

The float32 conversions vectorize on the CPU, and give the same bits on both devices.
"""

import math

import numpy as np

from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.dsl import (
    block_count,
    block_index,
    device_function,
    exp,
    f32,
    float32_from_bits,
    float32_to_bits,
    fma32,
    i32,
    kernel,
    thread_count,
    thread_index,
)

# A beta of exactly 0 or 1 has no M-value, and is moved this far into the interval.
BETA_EPSILON = 1e-4

_LN2 = 0.6931471805599453
_MIN_BETA, _MAX_M_VALUE = 1e-30, 100.0
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
# Adding this to a float32 leaves its nearest integer in the low bits of the mantissa.
_ROUNDING_OFFSET = 1.5 * 2.0**23
# The Taylor coefficients of 2^x, and of log2((1 + x) / (1 - x)) for the odd powers.
_E1, _E2, _E3, _E4, _E5, _E6, _E7 = (_LN2**k / math.factorial(k) for k in range(1, 8))
_L1, _L3, _L5, _L7, _L9 = (2 / (_LN2 * k) for k in range(1, 10, 2))


@device_function
def to_beta(m: float) -> float:
    return 1.0 / (1.0 + exp(-m * _LN2))


@device_function
def to_m_value(original: float) -> float:
    """Convert a float32 beta, in float32. NaN stays NaN."""
    beta = f32(1.0 - BETA_EPSILON) if original >= f32(1.0) else original
    beta = f32(BETA_EPSILON) if beta <= f32(_MIN_BETA) else beta
    complement = f32(1.0) - beta
    # The difference of the bit patterns estimates the odds' exponent, so one division suffices.
    bits = float32_to_bits(beta)
    difference = i32(bits - float32_to_bits(complement) + (1 << (_MANTISSA_BITS - 1)))
    exponent = i32(difference >> _MANTISSA_BITS)
    scaled = float32_from_bits(i32(bits - exponent * (1 << _MANTISSA_BITS)))
    x = (scaled - complement) / (scaled + complement)
    square = x * x
    series = fma32(fma32(f32(_L9), square, f32(_L7)), square, f32(_L5))
    series = fma32(fma32(series, square, f32(_L3)), square, f32(_L1))
    return fma32(x, series, f32(exponent))


@device_function
def to_float32_beta(m: float) -> float:
    """Convert a float32 M-value, in float32. NaN stays NaN."""
    clipped = f32(_MAX_M_VALUE) if m > f32(_MAX_M_VALUE) else m
    clipped = f32(-_MAX_M_VALUE) if clipped < f32(-_MAX_M_VALUE) else clipped
    shifted = clipped + f32(_ROUNDING_OFFSET)
    x = clipped - (shifted - f32(_ROUNDING_OFFSET))
    series = fma32(fma32(fma32(f32(_E7), x, f32(_E6)), x, f32(_E5)), x, f32(_E4))
    series = fma32(fma32(fma32(series, x, f32(_E3)), x, f32(_E2)), x, f32(_E1))
    series = fma32(series, x, f32(1.0))
    exponent = (float32_to_bits(shifted) + _EXPONENT_BIAS) & 0xFF
    power = float32_from_bits(i32(exponent << _MANTISSA_BITS))
    return series * power / fma32(series, power, f32(1.0))


@kernel(splits_rows=True)
def _compute_m_values(betas: Array, out: Array) -> None:
    for row in range(block_index(), betas.shape[0], block_count()):
        source = betas[row]
        target = out[row]
        for j in range(thread_index(), betas.shape[1], thread_count()):
            target[j] = to_m_value(f32(source[j]))


def to_m_values(betas: Array) -> Array:
    """Convert betas to float32 M-values."""
    out = get_namespace(betas).empty(betas.shape, np.float32)
    _compute_m_values(betas, out)
    return out


@kernel(splits_rows=True)
def _write_betas(m: Array, row_mask: Array, column_mask: Array, betas: Array) -> None:
    for row in range(block_index(), m.shape[0], block_count()):
        source = m[row]
        target = betas[row]
        if row_mask[row]:
            for j in range(thread_index(), m.shape[1], thread_count()):
                original = target[j]
                beta = to_float32_beta(f32(source[j]))
                target[j] = beta if column_mask[j] & (original == original) else original


def write_betas(m: Array, row_mask: Array, column_mask: Array, betas: Array) -> None:
    """Convert `m` into `betas` where `row_mask` and `column_mask` are set."""
    _write_betas(m, row_mask, column_mask, betas)
