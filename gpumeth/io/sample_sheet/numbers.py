"""Inference of the decimal mark and thousands separator of a sample sheet."""

import pandas as pd
import pyarrow as pa

from gpumeth.errors import GpumethError
from gpumeth.utils.identifiers import may_contain
from gpumeth.utils.type_inference import is_id_column

_OTHER_MARK = {".": ",", ",": "."}
_SPACES = "[ \xa0\u202f]"
_FIRST_GROUP = r"[-+]?[1-9]\d{0,2}"
# Patterns by mark. In `_AMBIGUOUS` it may separate thousands; in the others it marks decimals.
_AMBIGUOUS = {mark: rf"{_FIRST_GROUP}\{mark}\d{{3}}" for mark in _OTHER_MARK}
_GROUPED = {
    mark: rf"{_FIRST_GROUP}((\{other}\d{{3}})+\{mark}\d+|(\{other}\d{{3}}){{2,}})"
    for mark, other in _OTHER_MARK.items()
}
_DECIMAL = {
    mark: rf"([-+]?\d*|{_FIRST_GROUP}({_SPACES}\d{{3}})+)\{mark}\d+([eE][-+]?\d+)?"
    for mark in _OTHER_MARK
}
_INTEGER = rf"[-+]?\d+([eE][-+]\d+)?|{_FIRST_GROUP}({_SPACES}\d{{3}})+"
_NUMBER = "|".join(f"({regex})" for regex in (_INTEGER, *_GROUPED.values(), *_DECIMAL.values()))


def _is_numeric(text: pd.Series) -> bool:
    """Return whether the column holds numbers with marks, and otherwise only words."""
    if not text.str.contains(r"\d[.,]\d").any() or is_id_column(text):
        return False
    return bool(text[text.str.contains(r"\d")].str.fullmatch(_NUMBER).all())


def _find_decimal_marks(text: pd.Series) -> set[str]:
    """Return the marks that a cell of the column shows to be decimal marks."""
    return {
        mark
        for mark in _OTHER_MARK
        if text.str.fullmatch(_GROUPED[mark]).any()
        or (text.str.fullmatch(_DECIMAL[mark]) & ~text.str.fullmatch(_AMBIGUOUS[mark])).any()
    }


def _infer_decimal_mark(
    text: pd.Series, mark: str, sheet_marks: set[str], separator: str
) -> str | None:
    """Return the decimal mark for cells like 3.450 that have `mark`, or None if it is unknown."""
    column_marks = _find_decimal_marks(text)
    is_grouped = any(text.str.fullmatch(pattern).any() for pattern in _GROUPED.values())
    if column_marks == {mark} or (is_grouped and len(column_marks) == 1):
        return column_marks.pop()
    if not separator:
        # A workbook's or DataFrame's numbers get a point whatever the locale of its text cells.
        return "." if mark == "." else None
    if len(sheet_marks) == 1:
        (decimal_mark,) = sheet_marks
        has_ungrouped = text.str.fullmatch(r"[-+]?\d{5,}").any()
        return None if decimal_mark != mark and has_ungrouped else decimal_mark
    if mark == ",":
        return "," if separator == ";" and not sheet_marks else None
    return None if separator == ";" or column_marks == {","} else "."


def normalize_numbers(table: pd.DataFrame, separator: str, sheet_label: str) -> pd.DataFrame:
    """Return `table` with each number written with a decimal point and no thousands separator.

    `separator` is that of the file, or empty for a workbook or DataFrame.
    """
    if separator != ";" and not any(
        may_contain(pa.array(text), b",") and _is_numeric(text) for _, text in table.items()
    ):
        return table  # the usual case, in which a point marks decimals
    columns = {name: text for name, text in table.items() if _is_numeric(text)}
    sheet_marks = {mark for text in columns.values() for mark in _find_decimal_marks(text)}
    table = table.copy(deep=False)
    for name, text in columns.items():
        result = text
        for mark, other_mark in _OTHER_MARK.items():
            has_groups = text.str.fullmatch(_GROUPED[other_mark])
            if (is_ambiguous := text.str.fullmatch(_AMBIGUOUS[mark])).any():
                if not (decimal_mark := _infer_decimal_mark(text, mark, sheet_marks, separator)):
                    raise GpumethError(
                        f"Column {name} of {sheet_label} holds {text[is_ambiguous].iloc[0]} on "
                        f"line {is_ambiguous.idxmax()}, where '{mark}' may mark decimals or "
                        "thousands. Save it as comma-separated text with decimal points and no "
                        "thousands separators."
                    )
                has_groups |= is_ambiguous & (decimal_mark == other_mark)
            result = result.mask(has_groups, text.str.replace(mark, ""))
        result = result.str.replace(_SPACES, "", regex=True).str.replace(",", ".")
        table[name] = result.where(text.str.contains(r"\d"), text)
    return table
