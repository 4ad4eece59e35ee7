"""Formatting of float32 rows as delimited text, with the fewest digits that round-trip."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpumeth_kernels.dsl import cpu_kernel, device_function, f64, i64, u64

_LF, _QUOTE, _PLUS, _MINUS, _POINT, _ZERO, _E = b'\n"+-.0e'
_INFINITY = tuple(b"inf")
_MAX_FIELD_WIDTH = len(",-0.00000123456789")
# As in Arrow, numbers with exponents in this range are written in fixed notation.
_MIN_FIXED_EXPONENT, _MAX_FIXED_EXPONENT = -6, 9
_MIN_FRACTION, _ASCII_ZEROS = 1e-5, np.uint64(int.from_bytes(b"0" * 8))
_MIN_POWER = -46
_SCALES = np.array([float(f"1e{-power}") for power in range(_MIN_POWER, 39)])
_ULPS = np.ldexp(1.0, np.maximum(np.arange(256), 1) - 150)  # by biased exponent
_POWERS_OF_TEN = 10 ** np.arange(19)
# A decimal this close to the midpoint of two floats could be parsed as either.
_MARGIN = 1e-6


@device_function
def _find_shortest_digits(magnitude: float, bits: int) -> tuple[int, int]:
    """Return the digits of a positive float32 as an integer, and the last digit's power of ten."""
    exponent = (bits >> 23) & 0xFF
    # In units of this power of ten, floats are 1 to 10 apart. The fraction is log10(2).
    power = ((exponent - 150 + (exponent == 0)) * 78913) >> 18
    is_asymmetric = (bits & 0x7FFFFF) == 0 and exponent > 1
    power -= is_asymmetric
    scale = _SCALES[u64(power - _MIN_POWER)]
    scaled, half_ulp = magnitude * scale, 0.5 * _ULPS[u64(exponent)] * scale - _MARGIN
    low, high = (
        i64(scaled - (0.5 * half_ulp if is_asymmetric else half_ulp)),
        i64(scaled + half_ulp),
    )
    unit = 1.0
    while u64(high) // u64(10) > u64(low) // u64(10):
        low, high = i64(u64(low) // u64(10)), i64(u64(high) // u64(10))
        unit, power = unit * 10.0, power + 1
    digits = i64(np.rint(scaled / unit))
    return (low + 1 if digits <= low else high if digits > high else digits), power


@device_function
def _write_digits(text: np.ndarray, position: int, digits: int, digit_count: int) -> int:
    """Write the last `digit_count` digits at `position`, and return the preceding digits."""
    remaining = u64(digits)
    for offset in range(digit_count - 1, -1, -1):
        text[u64(position + offset)] = u64(_ZERO) + remaining % u64(10)
        remaining //= u64(10)
    return i64(remaining)


@device_function
def _write_number(text: np.ndarray, position: int, digits: int, power: int) -> int:
    digit_count = 1
    for k in range(1, 10):
        digit_count += digits >= _POWERS_OF_TEN[k]
    exponent = power + digit_count - 1
    is_fixed = _MIN_FIXED_EXPONENT <= exponent <= _MAX_FIXED_EXPONENT
    if is_fixed and power >= 0:
        _write_digits(text, position, digits * _POWERS_OF_TEN[u64(power)], exponent + 1)
        return position + exponent + 1
    integer_width, decimal_width = (
        (exponent + 1 if exponent > 0 else 1, -power) if is_fixed else (1, digit_count - 1)
    )
    _write_digits(
        text,
        position,
        _write_digits(text, position + integer_width + 1, digits, decimal_width),
        integer_width,
    )
    text[u64(position + integer_width)] = _POINT
    position += integer_width + decimal_width + (decimal_width > 0)
    if is_fixed:
        return position
    text[u64(position)], text[u64(position + 1)] = _E, _MINUS if exponent < 0 else _PLUS
    exponent_width = 1 + (abs(exponent) > 9)
    _write_digits(text, position + 2, abs(exponent), exponent_width)
    return position + 2 + exponent_width


@intrinsic  # type: ignore[untyped-decorator]
def _count_leading_zeros(context: Any, word: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctlz(arguments[0], ir.Constant(ir.IntType(1), 0))

    return types.uint64(types.uint64), lower


@intrinsic  # type: ignore[untyped-decorator]
def _write_word(context: Any, text: Any, position: Any, word: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(64).as_pointer())
        builder.store(arguments[2], address, align=1)

    return types.void(text, types.int64, types.uint64), lower


@device_function
def _write_fraction(text: np.ndarray, position: int, magnitude: float, exponent: int) -> int:
    """Write a typical beta as `_find_shortest_digits` and `_write_number` would, branch-free."""
    power = ((exponent - 150) * 78913) >> 18
    scale = _SCALES[u64(power - _MIN_POWER)]
    scaled, half_ulp = magnitude * scale, 0.5 * _ULPS[u64(exponent)] * scale - _MARGIN
    # Floats are under 10 apart, so at most one multiple of 10 round-trips to this one.
    multiple_of_ten, nearest = (
        u64(i64(scaled + half_ulp)) // u64(10) * u64(10),
        u64(i64(np.rint(scaled))),
    )
    digits = nearest + (multiple_of_ten - nearest) * u64(i64(multiple_of_ten) > scaled - half_ulp)
    ninth_digit, low_digits = digits // u64(10**8), digits % u64(10**8)
    # Split the digits in half three times, until each occupies one byte.
    word = low_digits // u64(10_000) | (low_digits % u64(10_000)) << u64(32)
    upper = (word * u64(10_486) >> u64(20)) & u64(0x7F0000007F)
    word = upper | (word - upper * u64(100)) << u64(16)
    upper = (word * u64(103) >> u64(10)) & u64(0x000F000F000F000F)
    word = upper | (word - upper * u64(10)) << u64(8)
    end = position + 2 - power
    _write_word(text, position, _ASCII_ZEROS)
    text[u64(end - 9)] = u64(_ZERO) + ninth_digit
    text[u64(position + 1)] = _POINT
    _write_word(text, end - 8, word | _ASCII_ZEROS)
    return end - i64(_count_leading_zeros(word) >> u64(3))


@cpu_kernel
def _write_rows(
    values: np.ndarray, bits: np.ndarray, prefixes: np.ndarray, separator: int, text: np.ndarray
) -> int:
    position, prefix_position = 0, 0
    for row in range(values.shape[0]):
        is_quoted = False
        while is_quoted or prefixes[prefix_position] != _LF:
            is_quoted ^= prefixes[prefix_position] == _QUOTE
            text[u64(position)] = prefixes[prefix_position]
            position, prefix_position = position + 1, prefix_position + 1
        prefix_position += 1
        for column in range(values.shape[1]):
            magnitude, word = abs(f64(values[row, column])), i64(bits[row, column])
            text[u64(position)], text[u64(position + 1)] = separator, _MINUS
            position += 1 + (word < 0 and magnitude == magnitude)
            if _MIN_FRACTION < magnitude < 1.0 and word & 0x7FFFFF:
                position = _write_fraction(text, position, magnitude, (word >> 23) & 0xFF)
            elif 0.0 < magnitude < np.inf:
                digits, power = _find_shortest_digits(magnitude, word)
                position = _write_number(text, position, digits, power)
            elif magnitude == 0.0:
                text[u64(position)] = _ZERO
                position += 1
            elif magnitude == magnitude:
                for character in _INFINITY:
                    text[u64(position)] = character
                    position += 1
        text[u64(position)] = _LF
        position += 1
    return position


def format_float_rows(prefixes: bytes, values: np.ndarray, separator: str) -> np.ndarray:
    """Return each line of `prefixes` followed by its row of `values`. NaN is an empty field."""
    rows = np.array(values, order="C")
    text = np.empty(len(prefixes) + _MAX_FIELD_WIDTH * rows.size, np.uint8)
    prefix_bytes = np.frombuffer(prefixes, np.uint8)
    return text[: _write_rows(rows, rows.view(np.int32), prefix_bytes, ord(separator), text)]
