"""Comparing a sample column with the values in a `--where` condition."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
from pandas.api.types import is_numeric_dtype

from gpumeth.errors import format_count, format_list
from gpumeth.store.schema import (
    CATEGORY_COLUMNS,
    FAILED,
    OK,
    PENDING,
    REMOVED,
    RESERVED_COLUMNS,
    SKIPPED,
)
from gpumeth.utils.messages import get_logger
from gpumeth.utils.missing_values import find_missing
from gpumeth.utils.type_inference import as_text, is_id_column, parse_numbers

log = get_logger(__name__)

_OPERATORS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_STATUSES = {OK, FAILED, PENDING, REMOVED, SKIPPED}
_BOOLEAN_WORDS = dict.fromkeys(("1", "true", "t", "yes", "y"), True) | dict.fromkeys(
    ("0", "false", "f", "no", "n"), False
)


class ComparisonError(Exception):
    """An invalid comparison. The message is appended to the text of the condition."""


class QueryLiteral(NamedTuple):
    value: str | float | None
    text: str  # the source text, which distinguishes the ids 1.1 and 1.10


def _build_type_error(column: pd.Series, operand: object) -> ComparisonError:
    contents = "numbers" if is_numeric_dtype(column) else "text"
    examples = format_list(column.dropna().unique(), 4)
    return ComparisonError(
        f"compares {operand} with {column.name}, which holds {contents}: {examples}."
    )


def _has_numbers(column: pd.Series) -> bool:
    """Return whether a text column contains measurements, as well as words like `unknown`."""
    text = as_text(column)
    is_id = column.name in CATEGORY_COLUMNS or is_id_column(text)
    return not is_id and bool(parse_numbers(text).notna().any())


def parse_booleans(column: pd.Series) -> pd.Series | None:
    """Parse a column of 0/1, TRUE/FALSE or yes/no. Return None for any other column."""
    booleans = as_text(column).str.lower().map(_BOOLEAN_WORDS).astype("boolean")
    return booleans if (booleans.notna() | find_missing(column)).all() else None


def _parse_number(column: pd.Series, literal: QueryLiteral) -> float:
    if literal.text in ("True", "False"):
        return float(literal.text == "True")
    try:
        return float(literal.value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise _build_type_error(column, repr(literal.value)) from None


def _convert_to_numbers(column: pd.Series, operand: object) -> pd.Series:
    """Return `column` as numbers, with NaN for text. `operand` is for the error message."""
    if is_numeric_dtype(column):
        return column
    numbers = parse_numbers(as_text(column))
    words = column[numbers.isna() & (as_text(column) != "")]
    if column.name in CATEGORY_COLUMNS or (len(words) and numbers.isna().all()):
        raise _build_type_error(column, operand)
    if len(words):
        log.warning(
            f"--where cannot match {format_count(len(words), 'sample')} whose {column.name} is not "
            f"a number: {format_list(words.unique(), 4)}."
        )
    return numbers


def _convert_to_dates(column: pd.Series) -> pd.Series | None:
    """Return `column` if it has only ISO dates, which sort correctly as text; otherwise None."""
    text = as_text(column).mask(find_missing(column))
    return text if text.dropna().str.match(_ISO_DATE.pattern).all() else None


def _apply_operator(left: pd.Series, comparison: ast.cmpop, right: Any) -> pd.Series:
    result = _OPERATORS[type(comparison)](left, right)
    return result.astype("boolean").mask(left.isna() | pd.isna(right))


def compare_with_literal(
    column: pd.Series, comparison: ast.cmpop, literal: QueryLiteral
) -> pd.Series:
    """Apply one of `<`, `<=`, `>` and `>=`."""
    is_date = isinstance(literal.value, str) and _ISO_DATE.match(literal.text)
    if is_date and (dates := _convert_to_dates(column)) is not None:
        return _apply_operator(dates, comparison, literal.text)
    number = _parse_number(column, literal)
    return _apply_operator(_convert_to_numbers(column, literal.text), comparison, number)


def compare_columns(left: pd.Series, comparison: ast.cmpop, right: pd.Series) -> pd.Series:
    if not (is_numeric_dtype(left) or is_numeric_dtype(right)):
        dates = [_convert_to_dates(column) for column in (left, right)]
        if dates[0] is not None and dates[1] is not None:
            return _apply_operator(dates[0], comparison, dates[1])
        if isinstance(comparison, ast.Eq | ast.NotEq):
            left, right = (as_text(column).mask(find_missing(column)) for column in (left, right))
            return _apply_operator(left, comparison, right)
    left, right = _convert_to_numbers(left, right.name), _convert_to_numbers(right, left.name)
    return _apply_operator(left, comparison, right)


def _check_values_exist(column: pd.Series, requested_values: list[str], has_removals: bool) -> None:
    """Raise for text that no sample has, since a misspelt value would select all or none."""
    text, name = as_text(column), str(column.name)
    values = set(text.unique()) - {""}
    if isinstance(column.dtype, pd.CategoricalDtype):
        values |= set(map(str, column.cat.categories))
    is_status = name.endswith("_status") and values <= _STATUSES
    values |= _STATUSES if is_status else {"F", "M"} if name == "qc_sex" else set()
    missing_values = [value for value in requested_values if value and value not in values]
    if not missing_values:
        return
    by_casefold = {value.casefold(): value for value in values}
    similar_values = [
        by_casefold[key]
        for value in missing_values
        if (key := value.strip().casefold()) in by_casefold
    ]
    message = f"No sample has the {name} {format_list(map(repr, missing_values), 4)}."
    if not similar_values and not is_status and name != "qc_sex":
        if name in RESERVED_COLUMNS or name.endswith("_map"):
            return  # whether these have a value depends on the arrays
        # A list of ids often covers several stores, and a removed sample's id is erased.
        is_id = name in CATEGORY_COLUMNS or is_id_column(text)
        if is_id and (has_removals or len(missing_values) < len(requested_values)):
            log.warning(f"--where: {message}")
            return
    examples = format_list(map(repr, dict.fromkeys([*similar_values, *sorted(values)]))) or "none"
    raise ComparisonError(f"names a value that does not exist. {message} Its values: {examples}.")


def find_members(
    column: pd.Series, literals: list[QueryLiteral], *, has_removals: bool
) -> pd.Series:
    """Return a mask of where `column` equals one of `literals`, with NA where it is missing.

    `has_removals` is True if samples were removed from the table.
    """
    if is_numeric_dtype(column):
        is_member = column.astype(float).isin([_parse_number(column, item) for item in literals])
        return is_member.astype("boolean").mask(column.isna())
    text, has_numbers = as_text(column), _has_numbers(column)
    words, numbers, booleans = [], [], []
    for literal in literals:
        if literal.value is None:
            raise _build_type_error(column, None)
        if isinstance(literal.value, bool):
            booleans.append(literal.value)
        elif has_numbers and not isinstance(literal.value, str):
            numbers.append(_parse_number(column, literal))
        else:
            words.append(literal.text)
    _check_values_exist(column, words, has_removals)
    is_member, is_missing = text.isin(words), (text == "").to_numpy()
    if numbers:
        is_member |= parse_numbers(text).isin(numbers)
        is_missing = find_missing(column)
    if booleans:
        if (column_booleans := parse_booleans(column)) is None:
            raise _build_type_error(column, booleans[0])
        is_member |= column_booleans.isin(booleans)
        is_missing = column_booleans.isna().to_numpy()
    return is_member.astype("boolean").mask(is_missing & ~is_member)
