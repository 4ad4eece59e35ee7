"""CPU implementations of the kernel DSL's arithmetic, written so that LLVM vectorizes loops."""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels never allocate, so they need no reference counts, which are slow to compile and to run.
COMPILER_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"contract"},
    "no_cfunc_wrapper": True,
    "_nrt": False,
}

_LOG2_E = 1.4426950408889634
_LN2 = 0.6931471805599453
_LN2_HIGH = 0.6931471803691238
_LN2_LOW = 1.9082149292705877e-10
# Adding this to a double leaves its nearest integer in the low bits of the mantissa.
_ROUNDING_OFFSET = 1.5 * 2.0**52
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_EXP_SERIES = tuple(1.0 / math.factorial(k) for k in range(13, -1, -1))
_ATANH_SERIES = tuple(1.0 / k for k in range(21, 0, -2))


def _create_intrinsic(signature: Any, emit: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that compiles to the LLVM instructions of `emit(builder, *arguments)`."""

    def lower(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return emit(builder, *arguments)

    def unary(context: Any, x: Any) -> Any:
        return signature, lower

    def binary(context: Any, x: Any, y: Any) -> Any:
        return signature, lower

    def ternary(context: Any, x: Any, y: Any, z: Any) -> Any:
        return signature, lower

    return intrinsic((unary, binary, ternary)[len(signature.args) - 1])


def _create_extremum_intrinsic(name: str) -> Callable[..., Any]:
    """Return a min or max intrinsic that ignores a NaN argument, like CUDA's fmin and fmax."""

    def emit(builder: Any, x: Any, y: Any) -> Any:
        signature = ir.FunctionType(x.type, [x.type, x.type])
        function = builder.module.declare_intrinsic(name, [x.type], signature)
        return builder.call(function, [x, y], fastmath=("nsz",))

    return _create_intrinsic(_BINARY_SIGNATURE, emit)


def compile_inline(function: Function) -> Function:
    """Compile `function` for inlining. Only compiled code can call the result."""
    compiler = numba.njit(forceinline=True, no_cpython_wrapper=True, **COMPILER_OPTIONS)
    return cast(Function, compiler(function))


_BINARY_SIGNATURE = types.float64(types.float64, types.float64)
_from_bits = _create_intrinsic(
    types.float64(types.int64), lambda builder, x: builder.bitcast(x, ir.DoubleType())
)
_to_bits = _create_intrinsic(
    types.int64(types.float64), lambda builder, x: builder.bitcast(x, ir.IntType(64))
)
float32_from_bits = _create_intrinsic(
    types.float32(types.int32), lambda builder, x: builder.bitcast(x, ir.FloatType())
)
float32_to_bits = _create_intrinsic(
    types.int32(types.float32), lambda builder, x: builder.bitcast(x, ir.IntType(32))
)
# x * y + z in float32, rounded once, so that both devices give the same bits.
fma32 = _create_intrinsic(
    types.float32(*[types.float32] * 3), lambda builder, x, y, z: builder.fma(x, y, z)
)

# Only this sum may be reordered, so the rest of a kernel keeps IEEE arithmetic.
accumulate = _create_intrinsic(
    _BINARY_SIGNATURE,
    lambda builder, x, y: builder.fadd(x, y, flags=("reassoc", "nsz", "contract")),
)
min_num = _create_extremum_intrinsic("llvm.minnum")
max_num = _create_extremum_intrinsic("llvm.maxnum")


@compile_inline
def exp(x: float) -> float:
    """Return e^x, saturating at 3e-308 and 8e307."""
    x = -708.0 if x < -708.0 else x
    x = 709.0 if x > 709.0 else x
    shifted = x * _LOG2_E + _ROUNDING_OFFSET
    exponent = shifted - _ROUNDING_OFFSET
    reduced = (x - exponent * _LN2_HIGH) - exponent * _LN2_LOW
    series = 0.0
    for coefficient in _EXP_SERIES:
        series = series * reduced + coefficient
    return series * _from_bits((_to_bits(shifted) + 1023) << 52)


@compile_inline
def log(x: float) -> float:
    """Return the natural logarithm of `x`, which must be positive, normal and finite."""
    exponent = (_to_bits(x) - _SQRT_HALF_BITS) >> 52
    mantissa = _from_bits(_to_bits(x) - (exponent << 52))
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = 0.0
    for coefficient in _ATANH_SERIES:
        series = series * (ratio * ratio) + coefficient
    return 2.0 * ratio * series + numba.int32(exponent) * _LN2
