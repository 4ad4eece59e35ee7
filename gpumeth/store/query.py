"""`--where`: a condition on the sample table. It is parsed, never executed."""

import ast
import re
from typing import TypeAlias

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_list
from gpumeth.store.comparisons import (
    ComparisonError,
    QueryLiteral,
    compare_columns,
    compare_with_literal,
    find_members,
    parse_booleans,
)
from gpumeth.store.schema import DUPLICATE_OF, REMOVED, sort_user_columns_first
from gpumeth.utils.missing_values import find_missing

_Operand: TypeAlias = pd.Series | QueryLiteral | list[QueryLiteral]

_OPERATOR_ALIASES = {
    "&": " and ",
    "&&": " and ",
    "|": " or ",
    "||": " or ",
    "~": " not ",
    "=": "==",
}
_TOKEN = re.compile(
    r"""'[^']*'|"[^"]*"|`[^`]*`|[=!<>]=|&&?|\|\|?|[~=\r\n]|(?<![\w.+-])0\d+(?![\w.])"""
)
_REVERSED_OPERATORS: dict[type[ast.cmpop], ast.cmpop] = {
    ast.Lt: ast.Gt(),
    ast.LtE: ast.GtE(),
    ast.Gt: ast.Lt(),
    ast.GtE: ast.LtE(),
}
_BOOLEAN_NAMES = {"TRUE": True, "true": True, "FALSE": False, "false": False}
_MAX_DEPTH, _MAX_OPERAND_COUNT, _MAX_DISPLAY_LENGTH = 100, 1000, 200
_EXAMPLE = "Write it like: age >= 50 and sex == 'F' and slide not in [123, 456]"


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_DISPLAY_LENGTH else f"{text[:_MAX_DISPLAY_LENGTH]}..."


def _is_within_limits(tree: ast.expr) -> bool:
    """Check the depth and operand count of `tree`. List members do not count as operands."""
    level, operand_count = [tree], 0
    for _ in range(_MAX_DEPTH):
        for node in level:
            if isinstance(node, ast.BoolOp):
                operand_count += len(node.values)
            elif isinstance(node, ast.Compare):
                operand_count += len(node.ops) - 1
        children = (child for node in level for child in ast.iter_child_nodes(node))
        level = [child for child in children if isinstance(child, ast.expr)]
    return not level and operand_count <= _MAX_OPERAND_COUNT


class _Condition:
    """A condition that is evaluated with nullable booleans, so a missing value never matches."""

    def __init__(self, table: pd.DataFrame, text: str) -> None:
        self._table = table.reset_index()
        self._has_removals = "import_status" in table and REMOVED in set(table["import_status"])
        self._text = text
        self._quoted_names: dict[str, str] = {}
        self._source = _TOKEN.sub(self._translate_token, text).strip().encode(errors="replace")

    def parse(self) -> ast.expr:
        complexity_error = self._build_error(
            f"has over {_MAX_DEPTH} levels of nesting or {_MAX_OPERAND_COUNT:,} operands. "
            "Give many values as a list, as in sample_id in ['a', 'b']."
        )
        try:
            tree = ast.parse(self._source.decode(), mode="eval").body
        except (RecursionError, MemoryError):  # how Python's parser reports its own depth limits
            raise complexity_error from None
        except (SyntaxError, ValueError) as error:
            if "too many nested" in str(error):
                raise complexity_error from None
            raise self._build_error(f"is not a condition. {_EXAMPLE}") from None
        if not _is_within_limits(tree):
            raise complexity_error
        return tree

    def evaluate(self) -> np.ndarray:
        try:
            return self._evaluate_boolean(self.parse()).fillna(False).to_numpy(bool)
        except ComparisonError as error:
            raise self._build_error(str(error)) from None

    def _translate_token(self, token: re.Match[str]) -> str:
        if token[0].isspace():
            return " "
        if token[0].isdigit():
            return f"'{token[0]}'"  # an id such as 007, which Python's grammar forbids
        if not token[0].startswith("`"):
            return _OPERATOR_ALIASES.get(token[0], token[0])
        placeholder = f"_quoted_{len(self._quoted_names)}"
        self._quoted_names[placeholder] = token[0][1:-1]
        return placeholder

    def _build_error(self, message: str) -> GpumethError:
        return GpumethError(f"--where {_truncate_text(self._text)!r} {message}")

    def _get_source(self, node: ast.expr) -> str:
        return self._source[node.col_offset : node.end_col_offset].decode()

    def _evaluate_boolean(self, node: ast.expr) -> pd.Series:
        match node:
            case ast.BoolOp(op=boolean_operator, values=[first, *remaining]):
                result = self._evaluate_boolean(first)
                is_conjunction = isinstance(boolean_operator, ast.And)
                for other in map(self._evaluate_boolean, remaining):
                    result = result & other if is_conjunction else result | other
                return result
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return ~self._evaluate_boolean(operand)
            case ast.Compare(left=left, ops=operators, comparators=comparators):
                result = pd.Series(True, self._table.index, dtype="boolean")
                operands = map(self._evaluate_operand, comparators)
                previous = self._evaluate_operand(left)
                for comparison, current in zip(operators, operands, strict=True):
                    result &= self._compare_operands(previous, comparison, current)
                    previous = current
                return result
            case ast.Name() if isinstance(column := self._evaluate_operand(node), pd.Series):
                if (booleans := parse_booleans(column)) is not None:
                    return booleans
        fragment = _truncate_text(self._get_source(node))
        raise self._build_error(f"has a part that is not a comparison: {fragment}. {_EXAMPLE}")

    def _parse_literal(self, node: ast.expr) -> QueryLiteral:
        source = self._get_source(node)
        if source in _BOOLEAN_NAMES:
            return QueryLiteral(_BOOLEAN_NAMES[source], source)
        try:
            value = ast.literal_eval(node)
            if value is None or isinstance(value, str | int | float):
                return QueryLiteral(value, value if isinstance(value, str) else source)
        except (ValueError, TypeError):
            pass
        raise self._build_error(
            f"cannot use {_truncate_text(source)}. Text needs quotes. {_EXAMPLE}"
        )

    def _evaluate_operand(self, node: ast.expr) -> _Operand:
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            return list(map(self._parse_literal, node.elts))
        if not isinstance(node, ast.Name):
            return self._parse_literal(node)
        name = self._quoted_names.get(node.id, node.id)
        if name in self._table:
            return self._table[name]
        if name == DUPLICATE_OF:  # the column is absent until a duplicate is imported
            return pd.Series(None, self._table.index, dtype="str", name=name)
        if node.id in _BOOLEAN_NAMES:
            return self._parse_literal(node)
        raise self._build_error(
            f"names no sample column: {name}. Text needs quotes. "
            f"The columns are: {format_list(sort_user_columns_first(self._table.columns), 60)}."
        )

    def _compare_operands(
        self, left: _Operand, comparison: ast.cmpop, right: _Operand
    ) -> pd.Series:
        if isinstance(left, QueryLiteral) and isinstance(right, pd.Series):
            left, right = right, left
            comparison = _REVERSED_OPERATORS.get(type(comparison), comparison)
        is_membership = isinstance(comparison, ast.In | ast.NotIn)
        if not isinstance(left, pd.Series) or is_membership != isinstance(right, list):
            raise self._build_error(f"must compare a column with a value or a list. {_EXAMPLE}")
        is_equality = isinstance(comparison, ast.Eq | ast.NotEq)
        is_identity = isinstance(comparison, ast.Is | ast.IsNot)
        if isinstance(right, QueryLiteral) and right.value is None and (is_equality or is_identity):
            result = pd.Series(find_missing(left), left.index, "boolean")
        elif is_identity:
            raise self._build_error(f"uses `is` with something other than None. {_EXAMPLE}")
        elif isinstance(right, pd.Series):
            return compare_columns(left, comparison, right)
        elif isinstance(right, QueryLiteral) and not is_equality:
            return compare_with_literal(left, comparison, right)
        else:
            literals = right if isinstance(right, list) else [right]
            result = find_members(left, literals, has_removals=self._has_removals)
        return ~result if isinstance(comparison, ast.NotEq | ast.NotIn | ast.IsNot) else result


def check_condition_syntax(condition: str) -> None:
    _Condition(pd.DataFrame(), condition).parse()


def evaluate_condition(table: pd.DataFrame, condition: str) -> np.ndarray:
    """Return a mask of the rows of `table` that satisfy `condition`."""
    return _Condition(table, condition).evaluate()
