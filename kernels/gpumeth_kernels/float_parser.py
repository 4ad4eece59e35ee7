"""Parsing of numbers in delimited text. Text is in host memory, so these are CPU kernels.

Digits are read eight at a time, which avoids a mispredicted branch at the end of every number.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gpumeth_kernels.dsl import INF, NAN, cpu_kernel, device_function, i64, u64

# Bytes that must be readable after the line break that ends the text.
PADDING = 24
SKIPPED, ID = -1, -2

_LF, _CR, _SPACE, _QUOTE, _PLUS, _MINUS, _PERCENT, _E, _ZERO = b'\n\r "+-%e0'
_LOWER_CASE_BIT = 0x20
_MAX_POWER = 300
_MAX_EXACT_INTEGER = 2.0**53
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(_MAX_POWER + 1)])
_POWER_ERRORS = np.array([float(10**n - int(power)) for n, power in enumerate(_POWERS_OF_TEN)])


def pack_words(words: Iterable[str]) -> np.ndarray:
    """Pack each word of up to eight bytes into one integer, ignoring case."""
    lowered = (bytes(byte | _LOWER_CASE_BIT for byte in word.encode()) for word in words)
    return np.array([int.from_bytes(word, "little") for word in lowered], np.uint64)


_INFINITY = pack_words(["inf"])[0]


class LineSyntax(NamedTuple):
    separator: int
    decimal: int
    alternate_decimal: int
    thousands: int  # -1 for none
    min_field_count: int


@intrinsic  # type: ignore[untyped-decorator]
def _load_word(context: Any, text: Any, position: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), ir.IntType(64).as_pointer())
        return builder.load(address, align=1)

    return types.uint64(text, types.int64), lower


@intrinsic  # type: ignore[untyped-decorator]
def _count_trailing_zeros(context: Any, word: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.Constant(ir.IntType(1), 0))

    return types.int64(types.uint64), lower


@intrinsic  # type: ignore[untyped-decorator]
def _fused_multiply_add(context: Any, x: Any, y: Any, z: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return types.float64(types.float64, types.float64, types.float64), lower


@device_function
def _parse_digits(text: np.ndarray, position: int) -> tuple[int, int]:
    """Return the value and count of up to eight digits."""
    word = _load_word(text, position) ^ u64(0x3030303030303030)
    non_digits = ((word + u64(0x7676767676767676)) | word) & u64(0x8080808080808080)
    count = _count_trailing_zeros(non_digits) >> 3
    word <<= u64((64 - 8 * count) & 63)
    word = (word * u64(10) + (word >> u64(8))) & u64(0x00FF00FF00FF00FF)
    word = (word * u64(100) + (word >> u64(16))) & u64(0x0000FFFF0000FFFF)
    word = (word * u64(10000) + (word >> u64(32))) & u64(0xFFFFFFFF)
    return (i64(word) if count else 0), count


@device_function
def _append_digits(
    text: np.ndarray, position: int, mantissa: float, rounding_error: float
) -> tuple[float, float, int]:
    """Append the digits at `position` to `mantissa`, tracking its `rounding_error`."""
    count = 8
    while count == 8:
        value, count = _parse_digits(text, position)
        previous, scale = mantissa, _POWERS_OF_TEN[u64(count)]
        mantissa = _fused_multiply_add(previous, scale, value)
        rounding_error = rounding_error * scale + (
            _fused_multiply_add(previous, scale, -mantissa) + value
        )
        position += count
    return mantissa, rounding_error, position


@device_function
def _scale_mantissa(mantissa: float, rounding_error: float, power: int) -> float:
    magnitude = u64(abs(power) if abs(power) < _MAX_POWER else _MAX_POWER)
    scale = _POWERS_OF_TEN[magnitude]
    if power >= 0:
        return (mantissa + rounding_error) * scale
    value = mantissa / scale
    # Printed doubles are often exactly between two float32 values, so their last bit matters.
    if rounding_error != 0.0 or _POWER_ERRORS[magnitude] != 0.0:
        residual = (
            _fused_multiply_add(-value, scale, mantissa)
            + rounding_error
            - value * _POWER_ERRORS[magnitude]
        )
        value += residual / scale
    return value


@device_function
def _is_line_end(byte: int) -> bool:
    return (byte == _LF) | (byte == _CR)


@device_function
def _skip_thousands_separator(text: np.ndarray, position: int, thousands: int) -> int:
    """Return the position after the separator. A space also matches UTF-8's no-break spaces."""
    word = _load_word(text, position)
    if thousands == _SPACE and word & u64(0xFFFF) == u64(0xA0C2):
        return position + 2
    if thousands == _SPACE and word & u64(0xFFFFFF) == u64(0xAF80E2):
        return position + 3
    return position + (text[u64(position)] == thousands)


@device_function
def _parse_number(text: np.ndarray, start: int, syntax: LineSyntax) -> tuple[float, int]:
    """Return an unsigned number and its end position, which is `start` if there is none."""
    value, rounding_error, position = _append_digits(text, start, 0.0, 0.0)
    while syntax.thousands >= 0:
        next_position = _skip_thousands_separator(text, position, syntax.thousands)
        if next_position == position or _parse_digits(text, next_position)[1] != 3:
            break
        value, rounding_error, position = _append_digits(text, next_position, value, rounding_error)
    power = 0
    if text[u64(position)] == syntax.decimal or text[u64(position)] == syntax.alternate_decimal:
        decimal_position = position
        value, rounding_error, position = _append_digits(
            text, decimal_position + 1, value, rounding_error
        )
        power = decimal_position + 1 - position
        if position == start + 1:
            position = start
    if position > start and text[u64(position)] | _LOWER_CASE_BIT == _E:
        sign = text[u64(position + 1)]
        exponent_start = position + 1 + (sign == _MINUS) + (sign == _PLUS)
        exponent, count = _parse_digits(text, exponent_start)
        if count:
            power += -exponent if sign == _MINUS else exponent
            position = exponent_start + count
    if position > start and text[u64(position)] == _PERCENT:
        power, position = power - 2, position + 1
    return _scale_mantissa(value, rounding_error, power), position


@device_function
def _parse_short_decimal(text: np.ndarray, position: int) -> tuple[float, int, bool]:
    """Parse the usual form of a beta. Return its value, its end, and whether it is exact."""
    integer_part = i64(text[u64(position)]) - _ZERO
    leading, count = _parse_digits(text, position + 2)
    trailing, trailing_count = _parse_digits(text, position + 10)
    has_trailing = count >> 3
    mantissa = integer_part * _POWERS_OF_TEN[u64(count)] + leading
    mantissa = (
        mantissa * _POWERS_OF_TEN[u64(trailing_count * has_trailing)] + trailing * has_trailing
    )
    count += trailing_count * has_trailing
    is_exact = (u64(integer_part) < u64(10)) & (mantissa < _MAX_EXACT_INTEGER)
    return mantissa / _POWERS_OF_TEN[u64(count)], position + 2 + count, is_exact


@device_function
def _find_field_bounds(text: np.ndarray, position: int, separator: int) -> tuple[int, int, int]:
    """Return the start and stop of a field's content without quotes and padding, and its end."""
    while text[u64(position)] == _SPACE:
        position += 1
    start = position
    if text[u64(position)] == _QUOTE:
        is_quoted = False
        while not _is_line_end(text[u64(position)]) and (
            is_quoted or text[u64(position)] != separator
        ):
            is_quoted ^= text[u64(position)] == _QUOTE
            position += 1
    else:
        while not _is_line_end(text[u64(position)]) and text[u64(position)] != separator:
            position += 1
    stop = position
    while stop > start and (text[u64(stop - 1)] == _SPACE or text[u64(stop - 1)] == _QUOTE):
        stop -= 1
    while start < stop and (text[u64(start)] == _SPACE or text[u64(start)] == _QUOTE):
        start += 1
    return start, stop, position


@device_function
def _parse_special_value(
    text: np.ndarray, start: int, stop: int, syntax: LineSyntax, missing_words: np.ndarray
) -> tuple[float, bool]:
    """Parse a signed, quoted, padded or non-numeric field. Return its value and validity."""
    if start == stop:
        return NAN, True
    sign = -1.0 if text[u64(start)] == _MINUS else 1.0
    unsigned_start = start + (text[u64(start)] == _MINUS) + (text[u64(start)] == _PLUS)
    value, end = _parse_number(text, unsigned_start, syntax)
    if unsigned_start < end == stop:
        return sign * value, True
    word = u64(0)
    for position in range(
        unsigned_start, stop if stop < unsigned_start + 8 else unsigned_start + 8
    ):
        word |= u64(text[u64(position)] | _LOWER_CASE_BIT) << u64(8 * (position - unsigned_start))
    is_missing = False
    for missing_word in missing_words:
        is_missing |= word == missing_word
    if word == _INFINITY:
        return sign * INF, True
    return NAN, is_missing and stop - unsigned_start <= 8


@cpu_kernel
def count_lines(text: np.ndarray) -> int:
    """Return the number of non-empty lines."""
    count = 0
    for position in range(1, len(text)):
        count += _is_line_end(text[u64(position)]) & (not _is_line_end(text[u64(position - 1)]))
    return count


@cpu_kernel
def parse_lines(
    text: np.ndarray,
    position: int,
    row: int,
    syntax: LineSyntax,
    missing_words: np.ndarray,
    slots: np.ndarray,
    values: np.ndarray,
    ids: np.ndarray,
    id_ends: np.ndarray,
) -> tuple[int, int, int]:
    """Parse lines into rows starting at `row`, until the text ends or a line cannot be stored.

    Field i of a line is written to `values[slots[i], row]`, or for `ID` to `ids` at offset
    `id_ends[row]`. Return the position and row reached, and the index of a non-numeric field, or
    -1.
    """
    separator = syntax.separator
    decimal = -1 if syntax.decimal == separator else syntax.decimal
    while position < len(text):
        if _is_line_end(text[u64(position)]):
            position += 1
            continue
        line_start, field_count = position, 0
        if row == values.shape[1]:
            return line_start, row, -1
        for slot in slots:
            field_count += 1
            if slot >= 0:
                if text[u64(position + 1)] == decimal:
                    value, end, is_exact = _parse_short_decimal(text, position)
                    if is_exact & (text[u64(end)] == separator):
                        values[u64(slot), u64(row)] = value
                        position = end + 1
                        continue
                integer_part, count = _parse_digits(text, position)
                if (count > 0) & (text[u64(position + count)] == separator):
                    values[u64(slot), u64(row)] = integer_part
                    position += count + 1
                    continue
                value, end = _parse_number(text, position, syntax)
                if end == position or not (
                    text[u64(end)] == separator or _is_line_end(text[u64(end)])
                ):
                    start, stop, end = _find_field_bounds(text, position, separator)
                    value, is_valid = _parse_special_value(text, start, stop, syntax, missing_words)
                    if not is_valid:
                        return line_start, row, field_count - 1
                values[u64(slot), u64(row)] = value
            else:
                start, stop, end = _find_field_bounds(text, position, separator)
                if slot == ID:
                    for offset in range(stop - start):
                        ids[id_ends[row] + offset] = text[start + offset]
                    id_ends[row + 1] = id_ends[row] + stop - start
            position = end
            if text[u64(position)] != separator:
                break
            position += 1
        while text[u64(position)] == separator or text[u64(position)] == _SPACE:
            position += 1
        if field_count < syntax.min_field_count or not _is_line_end(text[u64(position)]):
            return line_start, row, -1
        row += 1
    return position, row, -1
