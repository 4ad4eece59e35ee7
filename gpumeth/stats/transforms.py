"""Function calls in formulas, such as `log(age)` or `ns(age, df=3)`.

Their syntax tree is checked against an allowlist and interpreted with NumPy, without `eval`.
formulaic supplies the polynomial and spline bases.
"""

import ast
import re
from typing import Any, Self

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list

_ELEMENTWISE_FUNCTIONS: dict[str, Any] = {
    "I": np.positive,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "sqrt": np.sqrt,
    "exp": np.exp,
}
# The parameters after the first, in the order of R's functions.
_BASIS_PARAMETERS = {
    "poly": ("degree", "raw"),
    "bs": ("df", "knots", "degree"),
    "ns": ("df", "knots"),
    "cr": ("df", "knots"),
}
_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.UAdd: np.positive,
    ast.USub: np.negative,
}
_MAX_CALL_LENGTH = 300
_MAX_BASIS_SIZE = 20
_MAX_MAGNITUDE = 1e100  # so that sums of squares are finite

# Column names are hex-encoded for Python's parser, since they can be keywords or contain dots.
_COLUMN_NAME = re.compile(r"`([^`]+)`|(?<![\w.])([^\W\d][\w.]*+)(?!\s*[(=])")
_ENCODED_NAME = re.compile(r"\b_((?:[0-9a-f]{2})+)\b")
_BOOLEANS = {"True": "True", "TRUE": "True", "False": "False", "FALSE": "False"}


def _encode_name(match: re.Match[str]) -> str:
    return _BOOLEANS.get(match[0]) or f" _{(match[1] or match[2]).encode().hex()} "


def _decode_name(identifier: str) -> str:
    return bytes.fromhex(identifier[1:]).decode()


def _format_node(node: ast.expr) -> str:
    def quote_name(match: re.Match[str]) -> str:
        name = _decode_name(match[0])
        is_plain = re.fullmatch(r"[^\W\d][\w.]*", name) and name not in _BOOLEANS
        return name if is_plain else f"`{name}`"

    return _ENCODED_NAME.sub(quote_name, ast.unparse(node).replace(" ** ", "**"))


def _check_expression(node: ast.expr) -> list[str]:
    """Return the columns that `node` reads. Raise `ValueError` if it is not in the allowlist."""
    match node:
        case ast.Name(id=identifier):
            return [_decode_name(identifier)]
        case ast.Constant(value=int() | float()):
            operands = []
        case ast.UnaryOp(op=operator, operand=operand) if type(operator) in _OPERATORS:
            operands = [operand]
        case ast.BinOp(op=operator, left=left, right=right) if type(operator) in _OPERATORS:
            operands = [left, right]
        case ast.Call(func=ast.Name(id=name)) if name in _BASIS_PARAMETERS:
            raise ValueError(f"{name}() cannot be inside another function")
        case ast.Call(func=ast.Name(id=name)) if name in (*_ELEMENTWISE_FUNCTIONS, "scale"):
            if len(operands := node.args) != 1 or node.keywords:
                raise ValueError(f"{name}() takes one argument")
        case _:
            names = ", ".join([*_ELEMENTWISE_FUNCTIONS, "scale", *_BASIS_PARAMETERS])
            raise ValueError(
                f"a term can contain only columns, numbers, arithmetic, C(column) and the "
                f"functions {names}"
            )
    columns = [column for operand in operands for column in _check_expression(operand)]
    if not columns:
        _evaluate_expression(node, pd.DataFrame(), {})
    return columns


def _parse_basis_options(function: str, call: ast.Call) -> dict[str, Any]:
    parameters = _BASIS_PARAMETERS[function]
    nodes = dict(zip(parameters, call.args[1:], strict=False))
    nodes |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    if len(nodes) != len(call.args) + len(call.keywords) - 1 or not nodes.keys() <= {*parameters}:
        raise ValueError(f"{function}() takes a column, then {', '.join(parameters)}")
    options: dict[str, Any] = {}
    for name, node in nodes.items():
        match name, node:
            case "raw", ast.Constant(value=bool() as value):
                options[name] = value
            case "df" | "degree", ast.Constant(value=int() as n) if 1 <= n <= _MAX_BASIS_SIZE:
                options[name] = int(n)
            case "knots", ast.List(elts=knots) | ast.Call(func=ast.Name(id="c"), args=knots) if (
                0 < len(knots) <= _MAX_BASIS_SIZE and not any(map(_check_expression, knots))
            ):
                options[name] = sorted(
                    float(_evaluate_expression(knot, pd.DataFrame(), {})) for knot in knots
                )
            case _:
                expected = {
                    "raw": "True or False",
                    "knots": f"a list of 1 to {_MAX_BASIS_SIZE} numbers, as in [40, 60]",
                }.get(name, f"an integer from 1 to {_MAX_BASIS_SIZE}")
                raise ValueError(f"{name} of {function}() must be {expected}")
    size_option_count = len(options.keys() & {"df", "knots"})
    if size_option_count == 2 or (size_option_count == 0 and function in ("ns", "cr")):
        raise ValueError(f"{function}() needs either df or knots")
    if function == "bs" and options.get("df", np.inf) < (degree := options.get("degree", 3)):
        raise ValueError(f"df of bs() must be at least its degree, {degree}")
    return options


@np.errstate(all="ignore")
def _evaluate_expression(node: Any, numbers: pd.DataFrame, state: dict[str, Any]) -> Any:
    """Return the float64 value of a checked `node`. Raise `ValueError` where it is undefined."""
    result: Any
    match node:
        case ast.Name():
            result = numbers[_decode_name(node.id)].to_numpy()
        case ast.Constant(value=int() | float() as number):
            result = np.float64(min(number, _MAX_MAGNITUDE))
        case ast.UnaryOp():
            result = _OPERATORS[type(node.op)](_evaluate_expression(node.operand, numbers, state))
        case ast.BinOp():
            operands = (_evaluate_expression(n, numbers, state) for n in (node.left, node.right))
            result = _OPERATORS[type(node.op)](*operands)
        case _:
            result = _evaluate_expression(node.args[0], numbers, state)
            if node.func.id == "scale":
                moments = [float(result.mean()), float(pd.Series(result).std())]
                mean, deviation = state.setdefault(_format_node(node), moments)
                result = (result - mean) / deviation
            else:
                result = _ELEMENTWISE_FUNCTIONS[node.func.id](result)
    if (is_invalid := ~(np.abs(result) < _MAX_MAGNITUDE)).any():
        message = f"{_format_node(node)} is undefined or too large"
        if result.ndim:
            rows = numbers[is_invalid]
            values = (
                f"{name} is {format_list(f'{x:g}' for x in rows[name].unique())}" for name in rows
            )
            message += (
                f" for {format_count(len(rows), 'sample')}, where {' and '.join(values)}: "
                f"{format_list(rows.index)}. Change the term, or exclude those samples with --where"
            )
        raise ValueError(message)
    return result


def _compute_basis(
    function: str, values: np.ndarray, options: dict[str, Any], state: dict[str, Any]
) -> np.ndarray:
    """Return the basis without an intercept. An empty `state` receives the fitted parameters."""
    from formulaic import transforms

    if function == "poly":
        basis = np.asarray(transforms.poly(values, **options, _state=state))
    elif function != "bs" and options.get("df") == 1:
        basis = values[:, None]  # formulaic fails on a natural spline with no interior knot
    else:
        if function == "ns" and "df" in options:
            # R's knots are quantiles of all values; those of `cr` are of the distinct values.
            quantiles = np.linspace(0, 1, options["df"] + 1)[1:-1]
            options = {"knots": np.quantile(values, quantiles).tolist()}
        knots = [] if state else options.get("knots", [])
        if knots and (np.diff([values.min(), *knots, values.max()]) <= 0).any():
            raise ValueError(
                f"the knots {format_list(f'{knot:g}' for knot in knots)} must be distinct and "
                f"between {values.min():g} and {values.max():g}. Use fewer or other knots"
            )
        if function == "bs":
            spline = transforms.basis_spline(
                values, **options, extrapolation="extend", _state=state
            )
        else:
            if "constraints" in state:
                state["constraints"] = np.asarray(state["constraints"])
            spline = transforms.natural_cubic_spline(
                values, **options, constraints="center", _state=state
            )
        basis = np.column_stack(list(spline.values()))
    for key, value in state.items():  # JSON has neither integer keys nor arrays
        items = [value[i] for i in range(len(value))] if isinstance(value, dict) else value
        state[key] = np.asarray(items).tolist()
    return basis


class Transform(str):
    """A checked function call. As a string it is the call's normalized text, which names it."""

    columns: list[str]
    _argument: ast.expr
    _basis: tuple[str, dict[str, Any]] | None  # the function's name and its options

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raise `ValueError` with the reason if `text` is not an allowed call."""
        if len(text) > _MAX_CALL_LENGTH:
            raise ValueError(f"a function call can have up to {_MAX_CALL_LENGTH} characters")
        source = _COLUMN_NAME.sub(_encode_name, text).replace("^", "**")
        try:
            argument = call = ast.parse(source, mode="eval").body
        except SyntaxError:
            raise ValueError(f"{text} has invalid syntax") from None
        basis = None
        match call:
            case ast.Call(func=ast.Name(id=name), args=[first, *_]) if name in _BASIS_PARAMETERS:
                argument, basis = first, (name, _parse_basis_options(name, call))
        if not (columns := _check_expression(argument)):
            raise ValueError(f"{text} names no column")
        transform = cls(_format_node(call))
        transform.columns = list(dict.fromkeys(columns))
        transform._argument, transform._basis = argument, basis
        return transform

    def evaluate(self, numbers: pd.DataFrame, state: dict[str, Any], option: str) -> np.ndarray:
        """Return samples by output columns. Parameters absent from `state` are fitted into it."""
        try:
            values = _evaluate_expression(self._argument, numbers, state)
            if self._basis is None:
                return values[:, None]
            is_fitting, (function, options) = self not in state, self._basis
            with np.errstate(all="ignore"):
                basis = _compute_basis(function, values, options, state.setdefault(self, {}))
            if is_fitting and (value_count := len(np.unique(values))) <= basis.shape[1]:
                raise ValueError(
                    f"{_format_node(self._argument)} has "
                    f"{format_count(value_count, 'distinct value')}, "
                    f"too few for {format_count(basis.shape[1], 'column')}"
                )
            if not (np.abs(basis) < _MAX_MAGNITUDE).all():
                raise ValueError("the basis overflows. Use a lower degree, or scale()")
        except ValueError as error:
            raise GpumethError(
                f"{option} cannot compute {self}: {str(error).rstrip('.')}."
            ) from error
        return basis
