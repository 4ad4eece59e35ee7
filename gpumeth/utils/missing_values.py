"""Detection of missing values in sample columns, for models and for `--where`."""

from functools import lru_cache

import numpy as np
import pandas as pd

from gpumeth.utils.type_inference import as_text, parse_numbers

_MISSING_PATTERN = (
    r"[-\u2013\u2014.?]*|n[./]?a\.?|#n/a|<na>|nan|null|n[./]?d\.|n/d|unk(nown)?|missing"
    r"|undetermined|unspecified|refused|prefer not to (say|answer)|(do not|don['\u2019]?t) know"
    r"|not[ _](available|applicable|known|reported|recorded|collected|determined|specified"
    r"|provided|evaluated|assessed|measured)|no data|#(value!|div/0!|ref!|num!|null!)"
)
# In a text column these may be valid levels, as in "treatment: none".
_MISSING_NUMBER_PATTERN = r"none|nd|nr|not \w+"


def is_mostly_numeric(levels: pd.Series) -> bool:
    return bool(parse_numbers(levels).count() > len(levels) / 2)


def find_missing(column: pd.Series) -> np.ndarray:
    """Return a mask of the empty values and of placeholders such as `unknown` or `.`."""
    if column.dtype.kind in "fiu":
        return ~np.isfinite(column.to_numpy(float, na_value=np.nan))
    codes, unique_values = pd.factorize(as_text(column))
    return _find_missing_levels(tuple(unique_values.tolist()))[codes]


@lru_cache(maxsize=8)  # building a model checks each of its columns several times
def _find_missing_levels(values: tuple[str, ...]) -> np.ndarray:
    levels = pd.Series(values, dtype="str").str.strip(" \t\xa0[]").str.lower()
    is_missing = levels.str.fullmatch(_MISSING_PATTERN)
    if (levels == "+").any():  # as in a receptor's status
        is_missing &= levels != "-"
    if is_mostly_numeric(levels[~is_missing]):
        is_missing |= levels.str.fullmatch(_MISSING_NUMBER_PATTERN)
    return is_missing.to_numpy(bool)
