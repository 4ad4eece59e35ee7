"""Interpretation of a sample column in a model: its sentinels, type and baseline level."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.utils.missing_values import is_mostly_numeric
from gpumeth.utils.type_inference import as_text, is_id_column, is_id_name, parse_numbers

_SYNONYMS = ({"m", "male", "man"}, {"f", "female", "woman"}, {"y", "yes"}, {"n", "no"})
_MAX_CHECKED_LEVELS = 8

_NEGATIVE_SENTINELS = (-1, -7, -8, -9, -66, -77, -88, -98, -99, -777, -888, -999, -9999, -99999)
_POSITIVE_SENTINELS = (9, 77, 88, 98, 99, 777, 888, 998, 999, 9999, 99999)

_BATCH_WORDS = ("batch", "plate", "slide", "chip", "beadchip", "sentrix", "array", "run", "series")
_LABEL_WORDS = (
    *_BATCH_WORDS,
    *("position", "scanner", "site", "centre", "center", "lab", "laboratory", "cohort", "study"),
)
_IDENTIFIER_WORDS = ("id", "no", "nr", "num", "number", "code", "barcode", "ch")

# Patterns for a reference level, in descending order of confidence.
_CONTROL_PATTERNS = (
    r".*\b(controls?|ctrls?|ctl|ctr)\b.*|con|hc|nc",
    r"(?!non|not ).*\b(normal|healthy|unaffected|reference|baseline|placebo|vehicle|sham|mock)\b.*",
    r"no|n|false|none|never\b.*|neg(ative)?|absent|un(treated|exposed|infected)|wt|wild ?type|dmso",
    r"(non?|not|without)\b.+|non(smok|tumo|canc|diab|case|respon).*|.*\b(negative|benign|adjacent)\b.*",
    r"(pre|before)\b.*|pretreatment",
)


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def _get_head_word(name: str) -> str:
    """Return `batch` for `scan_batch2`, `sentrix` for `Sentrix_ID`, and "" for `years_in_study`."""
    words = [word for word in _split_words(name) if word not in _IDENTIFIER_WORDS]
    return words[-1] if 0 < len(words) <= 2 else ""


def is_batch_name(name: str) -> bool:
    return _get_head_word(name) in _BATCH_WORDS


def is_label_name(name: str) -> bool:
    """Return whether numbers in column `name` are labels of a batch, site or subject."""
    return _get_head_word(name) in _LABEL_WORDS or is_id_name(name)


def _is_numeric(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column)


def parse_numeric_variable(column: pd.Series) -> pd.Series | None:
    """Return a complete column as floats, or None if it is a category."""
    name = str(column.name)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return None
    if _is_numeric(column):
        numbers = column.astype(float)
    else:
        text = as_text(column).str.strip()
        numbers = parse_numbers(text)
        if numbers.isna().any():
            if not is_label_name(name) and is_mostly_numeric(text.drop_duplicates()):
                raise GpumethError(
                    f"Column {name} holds numbers, but also "
                    f"{format_list(text[numbers.isna()].unique())}. Correct those values, declare "
                    f"them with --missing-values, or write C({name}) to treat it as a category."
                )
            return None
        is_padded = text.drop_duplicates().str.match(r"0\d").mean() > 0.5
        if is_padded or is_id_column(text):  # codes such as 01 and 02, or 1.1 and 1.10
            return None
    return None if is_label_name(name) and (numbers % 1 == 0).all() else numbers


def check_spellings(name: str, levels: Sequence[str]) -> None:
    """Raise if `levels` has synonyms like `M` and `male`, which would silently split a group."""
    for synonyms in _SYNONYMS if len(levels) <= _MAX_CHECKED_LEVELS else ():
        variants = [level for level in levels if level.casefold() in synonyms]
        if len(variants) > 1 and max(map(len, variants)) > 1:
            raise GpumethError(
                f"Column {name} seems to spell one value in several ways: "
                f"{format_list(variants)}. Use one spelling."
            )


def order_levels(column: pd.Series, levels: Sequence[str]) -> list[str]:
    """Return `levels` in declared or numeric order, or else alphabetically, baseline first."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered:
        declared_levels = as_text(pd.Series(column.dtype.categories)).str.strip()
        return [level for level in declared_levels if level in levels]
    numbers = parse_numbers(pd.Series(levels, dtype="str"))
    if numbers.notna().all():
        return [levels[index] for index in np.argsort(numbers, kind="stable")]
    ordered = sorted(levels, key=lambda level: (level != "-", level.casefold()))
    for pattern in _CONTROL_PATTERNS:
        for level in ordered:
            if re.fullmatch(pattern, " ".join(_split_words(level))):
                return [level, *(other_level for other_level in ordered if other_level != level)]
    return ordered


def _is_sentinel(code: float, regular_values: np.ndarray) -> bool:
    """Return whether `code` is far from `regular_values`, the column's non-candidate numbers."""
    if not len(regular_values):  # the other values are text
        return code < -1
    low, high = regular_values.min(), regular_values.max()
    if code > 0:
        return bool(code - high > 2 * (high - low) > 0)
    if code == -1:  # also a common code for one of two or three groups
        return bool(
            low > 0 and len(np.unique(regular_values)) > 1 and low + 1 > regular_values.std()
        )
    return bool(low >= 0 or low - code > 3 * regular_values.std())


def _find_sentinels(column: pd.Series) -> pd.Series:
    """Return the entries that are conventional missing-value codes far from the other values."""
    numbers = column.astype(float) if _is_numeric(column) else parse_numbers(as_text(column))
    numbers = numbers[np.isfinite(numbers)]
    values, sentinels = numbers.to_numpy(), []
    for candidates in (_NEGATIVE_SENTINELS, _POSITIVE_SENTINELS):
        codes = [code for code in candidates if code in values]
        # Larger codes are omitted from the comparison, since -99 would hide -9 as an outlier.
        while codes and not _is_sentinel(codes[0], values[~np.isin(values, codes)]):
            del codes[0]
        sentinels += codes
    return numbers[numbers.isin(sentinels)]


@dataclass(frozen=True)
class MissingValues:
    """The values of `--missing-values`: each `value` or `column=value`, or the word `none`."""

    entries: tuple[str, ...] = ()

    @classmethod
    def parse(cls, options: Iterable[object]) -> "MissingValues":
        parts = (part.strip() for option in options for part in str(option).split(","))
        return cls(tuple(filter(None, parts)))

    def _find_declared(self, column: pd.Series) -> np.ndarray:
        pairs = (entry.rpartition("=") for entry in self.entries if entry != "none")
        values = [value.strip() for name, _, value in pairs if name.strip() in ("", column.name)]
        if not values:
            return np.zeros(len(column), bool)
        text, declared_values = as_text(column).str.strip(), pd.Series(values, dtype="str")
        is_declared = text.str.casefold().isin(declared_values.str.casefold())
        is_declared |= parse_numbers(text).isin(parse_numbers(declared_values).dropna())
        return is_declared.to_numpy()

    def mask_table(
        self, table: pd.DataFrame, variables: Iterable[str], labels: Iterable[str] = ()
    ) -> pd.DataFrame:
        """Return `table` with the declared values of these columns as NaN.

        An undeclared sentinel among `variables` is an error. `labels` name batches or subjects.
        """
        columns, variables = {}, list(variables)
        for name in table.columns.intersection([*variables, *labels]):
            is_missing = self._find_declared(table[name])
            columns[name] = table[name].mask(is_missing) if is_missing.any() else table[name]
            if name not in variables or "none" in self.entries or is_label_name(name):
                continue
            if len(sentinels := _find_sentinels(columns[name])):
                codes = ",".join(f"{code:g}" for code in sentinels.unique())
                raise GpumethError(
                    f"Column {name} has {codes} in {format_count(len(sentinels), 'sample')}, far "
                    f"from its other values: {format_list(sentinels.index)}. If that means "
                    f"missing, give --missing-values={codes}. If it is a real value, give "
                    "--missing-values=none."
                )
        return table.assign(**columns)
