"""The control metrics of Illumina's BeadArray Controls Reporter, as ratios of control beads."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from gpumeth.engine.devices import Device, RowArrays
from gpumeth.io.manifest.control_beads import MAMMAL_CHIP, MOUSE_CHIP
from gpumeth_kernels.arrays import Array, get_namespace
from gpumeth_kernels.lookup import take_columns
from gpumeth_kernels.moments import compute_moments

_BACKGROUND = "background"
_BACKGROUND_OFFSET = 3000
_MIN_SIGNAL_OVER_BACKGROUND = 4
# The extension controls that should read background in each colour.
_BACKGROUND_GROUPS = {"green": "extension_at", "red": "extension_cg"}


class _Ratio(NamedTuple):
    """The minimum signal of the `numerator` beads over the maximum of the `denominator` beads."""

    colour: str
    numerator: str
    denominator: str
    minimum: float
    denominator_colour: str = ""


_RATIOS = {
    "staining_green": _Ratio("green", "biotin_high", "biotin_background", 5),
    "staining_red": _Ratio("red", "dnp_high", "dnp_background", 5),
    "extension_green": _Ratio("green", "extension_cg", "extension_at", 5),
    "extension_red": _Ratio("red", "extension_at", "extension_cg", 5),
    "hybridization_high": _Ratio("green", "hyb_high", "hyb_medium", 1),
    "hybridization_low": _Ratio("green", "hyb_medium", "hyb_low", 1),
    "target_removal": _Ratio("green", _BACKGROUND, "target_removal", 1),
    "conversion_1_green": _Ratio("green", "converted_green", "unconverted_green", 1),
    "conversion_1_green_background": _Ratio("green", _BACKGROUND, "unconverted_green", 1),
    "conversion_1_red": _Ratio("red", "converted_red", "unconverted_red", 1),
    "conversion_1_red_background": _Ratio("red", _BACKGROUND, "unconverted_red", 1),
    "conversion_2": _Ratio("red", "conversion_2", "conversion_2", 1, "green"),
    "conversion_2_background": _Ratio("green", _BACKGROUND, "conversion_2", 1),
    "specificity_1_green": _Ratio("green", "matched_green", "mismatched_green", 1),
    "specificity_1_red": _Ratio("red", "matched_red", "mismatched_red", 1),
    "specificity_2": _Ratio("red", "specificity_2", "specificity_2", 1, "green"),
    "specificity_2_background": _Ratio("green", _BACKGROUND, "specificity_2", 1),
    "non_polymorphic_green": _Ratio("green", "np_cg", "np_at", 5),
    "non_polymorphic_red": _Ratio("red", "np_at", "np_cg", 5),
}
# The minimum passing value of each `qc_control_<name>`.
LIMITS = {name: float(ratio.minimum) for name, ratio in _RATIOS.items()}


def _build_name_patterns(names: pd.Series, platform: str) -> dict[str, str]:
    """Return a name pattern for each bead group. The numbers of each colour vary by `platform`."""
    green, red = ("i[{}][123]", "i[{}][456]")
    matched = ("[123]", "[456]")
    if platform == "HM27":  # all six conversion pairs are green
        green, matched = "[{}][1-6]", ("2", "[134]")
    elif platform == MOUSE_CHIP:
        green, red = "i(?:396|140){}", "i(?:409|318|317){}"
    elif platform == "MSA":
        green, red = "i[{}][12]", "i[{}][45]"
    elif not names.eq("bsconversionic6").any():  # EPIC and later dropped the first pair
        green, red = "i[{}][12]", "i[{}][345]"
    patterns = {
        "biotin_high": "biotinhigh",
        "biotin_background": "biotin(bkg|bgnd)",
        "dnp_high": "dnphigh",
        "dnp_background": "dnp(bkg|bgnd)",
        "extension_cg": "extension[cg]",
        "extension_at": "extension[at]",
        "hyb_high": "hybhigh",
        "hyb_medium": "hybmedium",
        "hyb_low": "hyblow",
        "target_removal": "targetremoval?[12]?",
        "conversion_2": "bsconversionii[0-9]+",
        "specificity_2": "specificity[123]",
        "np_cg": "np[cg]",
        "np_at": "np[at]",
    }
    for colour, conversion, numbers in zip(("green", "red"), (green, red), matched, strict=True):
        patterns[f"converted_{colour}"] = "bsconversion" + conversion.format("c")
        patterns[f"unconverted_{colour}"] = "bsconversion" + conversion.format("u")
        patterns[f"matched_{colour}"] = f"gtmismatch{numbers}pm"
        patterns[f"mismatched_{colour}"] = f"gtmismatch{numbers}mm"
    return patterns


def find_bead_groups(controls: pd.DataFrame, platform: str) -> dict[str, np.ndarray]:
    """Return the indices of each group of beads in `controls`, which `complete_controls` has named.

    `platform` is the result of `identify_chip`.
    """
    if "control_name" not in controls:
        return {}
    names = controls["control_name"].str.lower().str.replace("[^a-z0-9]", "", regex=True)
    patterns = _build_name_patterns(names, platform)
    masks = {group: names.str.fullmatch(pattern) for group, pattern in patterns.items()}
    masks["negative"] = controls["control_type"].str.upper() == "NEGATIVE"
    if platform == MAMMAL_CHIP:
        masks["species_dependent"] = masks["conversion_2"]
    return {group: np.flatnonzero(mask) for group, mask in masks.items() if mask.any()}


def upload_bead_groups(device: Device, controls: pd.DataFrame, platform: str) -> RowArrays:
    groups = find_bead_groups(controls, platform)
    return {
        name: device.upload_constant(indices.astype(np.int32)) for name, indices in groups.items()
    }


def compute_control_metrics(green: Array, red: Array, groups: RowArrays) -> RowArrays:
    """Return the ratios, from signals of shape (arrays, controls). Skip those without beads."""
    xp, signals = get_namespace(green), {"green": green, "red": red}
    metrics = {}
    for name, ratio in _RATIOS.items():
        is_background = ratio.numerator == _BACKGROUND
        numerator_group = _BACKGROUND_GROUPS[ratio.colour] if is_background else ratio.numerator
        if numerator_group in groups and ratio.denominator in groups:
            upper = compute_moments(take_columns(groups[numerator_group], signals[ratio.colour]))
            colour = ratio.denominator_colour or ratio.colour
            lower = compute_moments(take_columns(groups[ratio.denominator], signals[colour]))
            numerator = upper.maximum + _BACKGROUND_OFFSET if is_background else upper.minimum
            metrics[name] = numerator / xp.maximum(lower.maximum, 1)
    if "species_dependent" in groups and "negative" in groups:
        # In a species without the bead's target, its ratio is background over background.
        signal, background = (
            compute_moments(take_columns(groups[group], green, red)).mean
            for group in ("species_dependent", "negative")
        )
        is_bound = signal > _MIN_SIGNAL_OVER_BACKGROUND * background
        metrics["conversion_2"] = xp.where(is_bound, metrics["conversion_2"], np.nan)
    return metrics
