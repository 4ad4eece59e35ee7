"""Sex predicted from each sample's X and Y signals or betas, and the recorded sex."""

import numpy as np
import pandas as pd

from gpumeth.store.recorded_sex import find_sex_columns, parse_sex_column

FEMALE, MALE, UNCLEAR = "F", "M", "unclear"
# Y over X is 0.03 to 0.17 in females and 0.6 to 1.9 in males. The lower limit is minfi's.
# Mixtures, and tumours that have partly lost Y, fall between the limits.
_MAX_FEMALE_RATIO, _MIN_MALE_RATIO = 0.25, 0.5
# `x_methylation` is about 0 in males and 0.4 to 0.7 in females, but 0.13 and 0.21 in placenta.
MAX_MALE_X_METHYLATION, _MIN_FEMALE_X_METHYLATION = 0.12, 0.22
# `y_contrast` is about 0 in females and 0.8 to 1 in males, and lower in placenta.
_MAX_FEMALE_Y_CONTRAST, _MIN_MALE_Y_CONTRAST = 0.25, 0.45
_MIN_CODE_AGREEMENT = 0.75


def _combine_evidence(
    is_female: np.ndarray, is_male: np.ndarray, is_measured: np.ndarray
) -> np.ndarray:
    conditions = [~is_measured, is_female & ~is_male, is_male & ~is_female]
    return np.select(conditions, ["", FEMALE, MALE], UNCLEAR).astype(object)


def predict_sex(
    x: np.ndarray, y: np.ndarray, x_methylation: np.ndarray, y_contrast: np.ndarray
) -> np.ndarray:
    """Return "F", "M", "unclear", or "" without data. Contradictory evidence is "unclear"."""
    from_betas = _combine_evidence(
        (x_methylation > _MIN_FEMALE_X_METHYLATION) | (y_contrast < _MAX_FEMALE_Y_CONTRAST),
        (x_methylation < MAX_MALE_X_METHYLATION) | (y_contrast > _MIN_MALE_Y_CONTRAST),
        ~np.isnan(x_methylation) | ~np.isnan(y_contrast),
    )
    ratio = y / np.maximum(x, 1)
    return _combine_evidence(
        (ratio < _MAX_FEMALE_RATIO) | (from_betas == FEMALE),
        (ratio > _MIN_MALE_RATIO) | (from_betas == MALE),
        ~np.isnan(ratio) | (from_betas != ""),
    )


def get_recorded_sex(samples: pd.DataFrame, predicted: np.ndarray) -> np.ndarray:
    """Return each sample's recorded sex from the first column that has it, or "".

    A column of codes such as 1 and 2, or of an offspring's sex, counts only if it agrees with most
    of `predicted`, which also determines the meaning of the codes.
    """
    recorded = np.full(len(samples), np.nan)
    for name in find_sex_columns(samples.columns):
        values, is_coded, is_of_offspring = parse_sex_column(samples[name])
        if is_coded or is_of_offspring:
            is_comparable = ~np.isnan(values) & ((predicted == FEMALE) | (predicted == MALE))
            if not is_comparable.any():
                continue
            agreement = ((values == 1) == (predicted == MALE))[is_comparable].mean()
            if is_coded and agreement < 0.5:
                values, agreement = 1 - values, 1 - agreement
            if agreement < _MIN_CODE_AGREEMENT:
                continue
        recorded = np.where(np.isnan(recorded), values, recorded)
    return np.select([recorded == 0, recorded == 1], [FEMALE, MALE], "").astype(object)
