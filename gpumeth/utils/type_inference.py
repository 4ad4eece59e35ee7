"""Inference of whether a text column contains numbers, dates, ids or text."""

import re

import numpy as np
import pandas as pd

from gpumeth.errors import format_list
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

# Leading zeros and very long numbers indicate ids, which conversion to float would corrupt.
_NUMBER_PATTERN = r"[-+]?((0|[1-9][0-9]{0,14})([.,][0-9]*)?|[.,][0-9]+)([eE][-+][0-9]+)?"
# Each thousands separator, and the numbers in which it cannot be a decimal mark.
_THOUSANDS_PATTERNS = {
    ",": r"[-+]?[1-9][0-9]{0,2}((,[0-9]{3})+\.[0-9]+|(,[0-9]{3}){2,})",
    r"\.": r"[-+]?[1-9][0-9]{0,2}((\.[0-9]{3})+,[0-9]+|(\.[0-9]{3}){2,})",
    "[ \xa0\u202f]": "[-+]?[1-9][0-9]{0,2}([ \xa0\u202f][0-9]{3})+([.,][0-9]+)?",
}
AMBIGUOUS_COMMA_PATTERN = r"[-+]?[1-9]\d{0,2},\d{3}"
_DATE_FORMATS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_MEMBER_NUMBER_PATTERN = r"|\d+[.,][1-9]\d?\d?"
_ENTITY_PATTERN = (
    "fam|family|household|pedigree|subj|subject|participant|patient|donor|individual|indiv|person|"
    "proband|sample|specimen|pair|twinpair|mother|father|animal|mouse|litter"
)
# Matches the lower-case words of a name, joined by spaces.
_ID_NAME_PATTERN = re.compile(
    rf"(.* )?(ids?|identifier|barcode|[efimps]id|({_ENTITY_PATTERN}|study|lab|twin) ?id)( ?\d+)?"
    rf"|id (of )?\w+|(.* )?({_ENTITY_PATTERN}) ?(no|nr|num|number|code|name)|twin pair"
    rf"|{_ENTITY_PATTERN}"
)


def is_id_name(name: object) -> bool:
    """Return whether a column is named like `subject`, `FID`, `FamilyID` or `donor number`."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())
    words = [word for word in words if word not in ("characteristics", "ch1")]
    return bool(_ID_NAME_PATTERN.fullmatch(" ".join(words)))


def is_id_column(text: pd.Series) -> bool:
    """Return whether a column has an id-like name, or distinguishes 1.1 from 1.10."""
    if is_id_name(text.name):
        return True
    # Members are numbered 1.1 to 1.9, then 1.10. Measurements also have integers and 1.05.
    if not all(part.str.fullmatch(_MEMBER_NUMBER_PATTERN).all() for part in (text.head(100), text)):
        return False
    padded = text[text.str.fullmatch(r"\d+[.,][1-9]\d?0")]
    return len(padded) > 0 and bool(text.isin(padded.str[:-1].unique()).any())


def parse_numbers(text: pd.Series) -> pd.Series:
    """Parse each value as a number, including `09` and `22,5`. Other text becomes NaN."""
    text = text.str.strip()
    is_number = text.str.fullmatch(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
    is_number &= ~text.str.fullmatch(AMBIGUOUS_COMMA_PATTERN)
    return text.str.replace(",", ".").where(is_number).astype("float64")


def as_text(values: pd.Series) -> pd.Series:
    """Return `values` as strings, formatted as in a sample sheet."""
    if pd.api.types.is_float_dtype(values):
        numbers = values.to_numpy(float, na_value=np.nan).tolist()
        strings = [repr(number).removesuffix(".0") for number in numbers]
        text = pd.Series(strings, values.index, "str", values.name)
    else:
        text = values if values.dtype == "str" else values.map(str)
    return text.astype("str").mask(values.isna(), "")


def normalize_dates(text: pd.Series, column_label: str) -> pd.Series:
    """Convert a column of unambiguous dates to ISO format, and return other text unchanged.

    Pass the complete column: one row may determine the order of day and month for all rows.
    """
    if is_id_name(text.name):
        return text
    is_present = text != ""
    parts = text[is_present].str.replace(r"[-./, ]+", " ", regex=True)
    if parts.empty or not parts.str.fullmatch(r"[0-9]{4} \w+ \w+|\w+ \w+ [0-9]{4}").all():
        return text
    parsed = (
        pd.to_datetime(parts, format=date_format, errors="coerce") for date_format in _DATE_FORMATS
    )
    interpretations = [dates for dates in parsed if dates.notna().all()]
    if any(not dates.equals(interpretations[0]) for dates in interpretations):
        log.warning(
            f"{column_label} holds dates such as {text[is_present].iloc[0]}, with the day or the "
            "month first. They are kept as text; write them like 2024-01-31 to compare them."
        )
        return text
    if not interpretations:
        return text
    return text.mask(is_present, interpretations[0].dt.strftime("%Y-%m-%d"))


def infer_column_dtype(text: pd.Series, column_label: str) -> pd.Series:
    """Return floats if every value is numeric or empty and they are not ids, else `text`."""
    return text if is_id_column(text) else convert_numeric_column(text, column_label)


def convert_numeric_column(text: pd.Series, column_label: str) -> pd.Series:
    """Return floats if every value is numeric or empty, else `text`."""
    ungrouped, is_present = text, text != ""
    for separator, pattern in _THOUSANDS_PATTERNS.items():
        if (is_grouped := text.str.fullmatch(pattern)).any():
            # In a column with 10,863.5, the comma of 10,476 is a thousands separator too.
            is_grouped |= text.str.fullmatch(f"[-+]?[1-9][0-9]{{0,2}}{separator}[0-9]{{3}}")
            ungrouped = ungrouped.mask(is_grouped, text.str.replace(separator, "", regex=True))
    non_numeric = text[is_present & ~ungrouped.str.fullmatch(_NUMBER_PATTERN)]
    if non_numeric.empty and is_present.any():
        return ungrouped.str.replace(",", ".").mask(~is_present).astype("float64")
    if 4 * len(non_numeric) < is_present.sum():
        examples = format_list(non_numeric.unique())
        log.warning(f"{column_label} is kept as text, not numbers, because of: {examples}.")
    return text
