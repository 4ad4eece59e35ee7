"""Detection and parsing of the sample columns that record sex."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from gpumeth.utils.type_inference import as_text

_SEX_WORDS = {"sex", "gender", "sexe", "sexo", "sesso", "geschlecht"}
_INDICATOR_WORDS = {"female": 0.0, "male": 1.0}
# A name may have only these other words, which rejects predicted_sex, sex_mismatch and twin_sex.
_NEUTRAL_WORDS = (
    "assigned|at|binary|bio|biological|birth|cat|category|ch|characteristics?|clinical|coded?|"
    "comment|demographics?|donor|f|factor|geo|id|individual|is|known|label|m|num|numeric|of|or|"
    "participant|patient|person|pheno|phenotype|recorded|reported|s|sample|self|source|stated|"
    "subject|the|value"
)
# These describe the sample in a study of cord blood, but not in one of the mother's blood.
_OFFSPRING_WORDS = {"baby", "child", "fetal", "fetus", "foetal", "infant", "newborn", "offspring"}
_FEMALE_VALUES = "f female females w woman women girl xx femme weiblich femenino feminine"
_MALE_VALUES = "m male males man men boy xy homme männlich masculino masculine"
_SEX_VALUES = dict.fromkeys(_FEMALE_VALUES.split(), 0.0) | dict.fromkeys(_MALE_VALUES.split(), 1.0)
_BOOLEAN_VALUES = dict.fromkeys(("0", "false", "no", "n"), 0.0) | dict.fromkeys(
    ("1", "true", "yes", "y"), 1.0
)
_MISSING_VALUES = r"|na|n/a|nan|null|none|u|unk.*|not .*|missing|other|[-?.]+|-9+"


class SexColumn(NamedTuple):
    values: np.ndarray  # 0 for female, 1 for male, NaN where unknown
    is_coded: bool  # two codes such as 1 and 2, of which the first has become 0
    is_of_offspring: bool


def _split_words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_sex_column(name: str) -> bool:
    """Return whether `name` is like `Sex (M/F)`, `gender:ch1` or `is_male`."""
    if not re.search("(?i)se[xs]|gender|geschlecht|male", name):
        return False
    words = _split_words(re.sub("(?i)^is(?=(fe)?male$)", "", name))
    key_words = words & {*_SEX_WORDS, *_INDICATOR_WORDS}
    remaining = words - key_words - _OFFSPRING_WORDS
    return bool(key_words) and all(re.fullmatch(_NEUTRAL_WORDS, word) for word in remaining)


def find_sex_columns(names: Iterable[object]) -> list[str]:
    """Return the names that record sex, in order of preference: `sex`, `gender`, the others."""

    def get_rank(name: str) -> tuple[bool, bool, bool]:
        is_of_offspring = bool(_split_words(name) & _OFFSPRING_WORDS)
        return name.lower() != "sex", name.lower() != "gender", is_of_offspring

    return sorted(filter(is_sex_column, map(str, names)), key=get_rank)


def parse_sex_column(column: pd.Series) -> SexColumn:
    """Parse words and initials, or else booleans in a column like `Female`, or else two codes."""
    name = str(column.name)
    codes, unique_values = pd.factorize(as_text(column))
    # GEO's characteristics may repeat their key, as in "sex: F".
    text = pd.Series(unique_values.str.lower().str.replace(r"^.*:", "", regex=True).str.strip())
    values, is_coded = text.map(_SEX_VALUES), False
    if values.isna().all():
        known_values = text[~text.str.fullmatch(_MISSING_VALUES)]
        indicator_words = re.findall("(?:fe)?male", name.lower())
        # A name with a digit, such as "sex (male=0)", explains its codes and is no indicator.
        has_digit = re.search(r"\d", re.sub(r"ch\d|0/1", "", name))
        is_indicator = len(indicator_words) == 1 and not has_digit
        if is_indicator and known_values.isin(list(_BOOLEAN_VALUES)).all():
            is_true = text.map(_BOOLEAN_VALUES)
            values = is_true if _INDICATOR_WORDS[indicator_words[0]] else 1 - is_true
        else:
            labels = set(known_values)
            if labels == {"0", "1", "2"}:  # PLINK's 0 is unknown
                labels.remove("0")
            if is_coded := len(labels) == 2:
                values = text.map({min(labels): 0.0, max(labels): 1.0})
    is_of_offspring = bool(_split_words(name) & _OFFSPRING_WORDS)
    return SexColumn(values.to_numpy(float)[codes], is_coded, is_of_offspring)
