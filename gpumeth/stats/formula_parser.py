"""Parsing of a formula into its terms. Nothing in the text is executed.

formulaic expands the operators, but sees only placeholders for the variables: a column name can
contain spaces or `-` without quotes, and formulaic would evaluate a function call as Python.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from gpumeth.errors import GpumethError
from gpumeth.stats.transforms import Transform

_MAX_EXPANDED_TERMS = 200

_OPENING = re.compile(r"[\s(]*")
_COLUMN = re.compile(
    r"(?:(C|factor)\(\s*)?(?:`([^`]+)`|([^`+*:()~]+?))(?(1)\s*\))(?=\s*(?:[+*:)]|$))"
)
_CALL = re.compile(r"[\w.]+\s*\(")
_CLOSING = re.compile(r"[\s)]*([+*:]|$)")


def list_columns(variables: Iterable[str]) -> list[str]:
    """Return the sample columns that `variables` read: `age` for `log(age)`."""
    columns = (name.columns if isinstance(name, Transform) else [name] for name in variables)
    return list(dict.fromkeys(column for names in columns for column in names))


def _find_call_end(text: str, start: int) -> int:
    depth = 0
    for match in re.finditer(r"`[^`]*`|[()]", text[start:]):
        depth += (match[0] == "(") - (match[0] == ")")
        if depth == 0 and match[0] == ")":
            return start + match.end()
    raise ValueError("a parenthesis is not closed")


def _split_summands(text: str, categorical_names: set[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each top-level summand as a template such as `(v0+v1)*v2`, and its variables.

    The columns inside `C()` are added to `categorical_names`.
    """
    template, position, operator = "", 0, "+"
    variables: list[str] = []
    while operator and (template or text[position:].lower() != "none"):
        opening = _OPENING.match(text, position)
        assert opening  # the pattern matches the empty string
        if column := _COLUMN.match(text, start := opening.end()):
            variable, end = column[2] or column[3], column.end()
            if column[1]:
                categorical_names.add(variable)
        elif _CALL.match(text, start):
            variable = Transform.parse(text[start : (end := _find_call_end(text, start))])
        else:
            raise ValueError("a column name is missing or needs backticks")
        if not (closing := _CLOSING.match(text, end)):
            raise ValueError(f"an operator must follow {variable}")
        template += f"{opening[0]}v{len(variables)}{closing[0]}"
        variables.append(variable)
        position, operator = closing.end(), closing[1]
        depth = template.count("(") - template.count(")")
        if depth < 0 or (depth and not operator):
            raise ValueError("its parentheses are unbalanced")
        if depth == 0 and operator in ("+", ""):
            yield template.removesuffix("+"), variables
            template, variables = "", []


def _count_terms(node: Any) -> int:
    if not hasattr(node, "args"):
        return 1
    left, right = map(_count_terms, node.args)
    counts = {"+": left + right, ":": left * right, "*": left + right + left * right}
    return counts[node.operator.symbol]


def _expand_template(template: str, variable_count: int) -> list[list[int]]:
    """Return the indices of each term's variables, with main effects before interactions."""
    if "*" not in template and "+" not in template:
        return [list(range(variable_count))]  # one term, so the 0.2 s import is not needed
    from formulaic.parser import DefaultFormulaParser

    parser = DefaultFormulaParser(include_intercept=False)
    if (
        variable_count > _MAX_EXPANDED_TERMS
        or _count_terms(parser.get_ast(template)) > _MAX_EXPANDED_TERMS
    ):
        raise ValueError(f"it expands to more than {_MAX_EXPANDED_TERMS} terms")
    expanded: Any = parser.get_terms(template)
    terms = [[int(factor.expr[1:]) for factor in term.factors] for term in expanded.root]
    operand_indices = [
        i for i, part in enumerate(template.split("*")) for _ in range(part.count("v"))
    ]
    return sorted(terms, key=lambda term: (len({operand_indices[i] for i in term}), term))


def parse_formula(text: str, option: str) -> tuple[list[tuple[str, ...]], set[str]]:
    """Return the terms, and the columns that are marked as categories.

    A term's variables are column names and instances of `Transform`.
    """
    terms: dict[frozenset[str], tuple[str, ...]] = {}
    categorical_names: set[str] = set()
    right_side = text.strip().removeprefix("~").strip()
    try:
        for template, variables in _split_summands(right_side, categorical_names):
            if option.lstrip("-") == "batch" and any(isinstance(v, Transform) for v in variables):
                raise ValueError("batches are columns, not function calls")
            for indices in _expand_template(template, len(variables)):
                term = tuple(dict.fromkeys(variables[index] for index in indices))
                terms.setdefault(frozenset(term), term)
    except ValueError as error:
        raise GpumethError(
            f"{option} {text!r} is not a formula: {error}. Join sample columns with +, : or *, as "
            'in "case + age + I(age**2)", and put a name with special characters in `backticks`.'
        ) from None
    return [term for term in terms.values() if term != ("1",)], categorical_names
