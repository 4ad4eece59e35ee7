"""The control beads of a simulated array, and their intensities."""

import numpy as np
import pandas as pd

from gpumeth.io.manifest.control_beads import identify_chip
from gpumeth.methods.quality_control.controls import find_bead_groups

_BEAD_COUNTS_BY_TYPE = {"NEGATIVE": 664, "NORM_A": 32, "NORM_T": 61, "NORM_C": 61, "NORM_G": 32}
_BEAD_NAMES_BY_TYPE = {
    "STAINING": [f"{dye} ({level})" for dye in ("Biotin", "DNP") for level in ("High", "Bkg")],
    "EXTENSION": [f"Extension ({base})" for base in "ATCG"],
    "HYBRIDIZATION": [f"Hyb ({level})" for level in ("High", "Medium", "Low")],
    "TARGET REMOVAL": ["Target Removal 1", "Target Removal 2"],
    "BISULFITE CONVERSION I": [
        f"BS Conversion I-{state}{n}" for state in "CU" for n in range(1, 7)
    ],
    "BISULFITE CONVERSION II": [f"BS Conversion II-{n}" for n in range(1, 5)],
    "SPECIFICITY I": [f"GT Mismatch {n} ({match})" for match in ("PM", "MM") for n in range(1, 7)],
    "SPECIFICITY II": [f"Specificity {n}" for n in range(1, 4)],
    "NON-POLYMORPHIC": [f"NP ({base})" for base in "ATCG"],
}
# Each bead's type and name.
CONTROL_BEADS = [
    *(
        (control_type, f"{control_type.title()} {n + 1}")
        for control_type, count in _BEAD_COUNTS_BY_TYPE.items()
        for n in range(count)
    ),
    *(
        (control_type, name)
        for control_type, names in _BEAD_NAMES_BY_TYPE.items()
        for name in names
    ),
]

# Green, then red, where an average probe is 1.
_NORMALIZATION_TYPES = (("NORM_C", "NORM_G"), ("NORM_A", "NORM_T"))
_GROUP_INTENSITIES = (
    {"biotin_high": 2, "extension_cg": 2.5, "hyb_high": 2.5, "hyb_medium": 1.5, "hyb_low": 0.7}
    | {"converted_green": 1, "matched_green": 0.8, "np_cg": 1.2},
    {"dnp_high": 2.5, "extension_at": 3, "converted_red": 1, "conversion_2": 1.5}
    | {"matched_red": 0.8, "specificity_2": 1.5, "np_at": 1.5},
)


def compute_control_intensities(controls: pd.DataFrame) -> np.ndarray:
    """Return the intensities of a successful assay, as colours by control beads."""
    intensities = np.zeros((2, len(controls)), np.float32)
    groups = find_bead_groups(controls, identify_chip(controls))
    for channel, levels in enumerate(_GROUP_INTENSITIES):
        intensities[channel, controls["control_type"].isin(_NORMALIZATION_TYPES[channel])] = 0.5
        for group in levels.keys() & groups.keys():
            intensities[channel, groups[group]] = levels[group]
    return intensities
