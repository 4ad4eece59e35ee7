"""The summaries of an array's controls that functional normalization regresses on."""

from functools import lru_cache

import numpy as np

from gpumeth.methods.normalization.distribution import Distributions
from gpumeth.methods.normalization.platform_layout import GREEN, RED, PlatformLayout
from gpumeth.methods.normalization.scans import Scans

_OUT_OF_BAND_QUANTILES = np.array([0.01, 0.5, 0.99])

ControlSelection = tuple[int, np.ndarray]


@lru_cache(maxsize=1)
def _select_controls(
    types: tuple[str, ...], names: tuple[str, ...]
) -> tuple[list[ControlSelection], ...]:
    """Return the controls that are used individually, and those that are averaged."""

    def find_by_type(control_type: str) -> np.ndarray:
        return np.flatnonzero(np.isin(types, [control_type]))

    def find_by_name(pattern: str, *format_values: object) -> np.ndarray:
        return np.flatnonzero(np.isin(names, [pattern.format(value) for value in format_values]))

    first_red = 4 if "BSCONVERSIONIC6" in names else 3
    # The mouse array names its own conversion beads, and has _HSA after the human ones.
    mouse = [
        find_by_name("BSCONVERSIONI{}C", *numbers) for numbers in ((396, 140), (409, 318, 317))
    ]
    perfect_matches = [find_by_name("GTMISMATCH{}PM", *numbers) for numbers in ("123", "456")]
    individual = [
        *((GREEN, find_by_name(pattern, *"CG")) for pattern in ("EXTENSION{}", "NP{}")),
        *((RED, find_by_name(pattern, *"AT")) for pattern in ("EXTENSION{}", "NP{}")),
        *(
            (GREEN, find_by_type(control_type))
            for control_type in ("HYBRIDIZATION", "TARGET REMOVAL", "SPECIFICITY II")
        ),
        (RED, find_by_type("SPECIFICITY II")),
        (GREEN, find_by_name("{}HIGH", "BIOTIN")),
        (RED, find_by_name("{}HIGH", "DNP")),
        *enumerate(perfect_matches),
    ]
    averaged = [
        (GREEN, np.r_[find_by_name("BSCONVERSIONIC{}", *range(1, first_red)), mouse[GREEN]]),
        (RED, np.r_[find_by_name("BSCONVERSIONIC{}", *range(first_red, 7)), mouse[RED]]),
        (RED, find_by_type("BISULFITE CONVERSION II")),
        *(
            (colour, indices)
            for indices in (*perfect_matches, find_by_type("SPECIFICITY II"))
            for colour in (GREEN, RED)
        ),
        *((GREEN if base in "CG" else RED, find_by_type(f"NORM_{base}")) for base in "ACGT"),
    ]
    return individual, averaged


def _get_selections(layout: PlatformLayout) -> tuple[list[ControlSelection], ...]:
    return _select_controls(
        tuple(layout.control_types.tolist()), tuple(layout.control_names.tolist())
    )


def count_control_summaries(layout: PlatformLayout) -> int:
    """Return the length of the result of `summarize_controls`: 42 on the 450K array."""
    return sum(len(indices) for _, indices in _get_selections(layout)[0]) + 15


def summarize_controls(
    scans: Scans, layout: PlatformLayout, out_of_band: list[Distributions], row: int
) -> np.ndarray:
    """Return the control summaries of array `row`; NaN where the controls are missing."""
    individual, averaged = _get_selections(layout)
    means = np.array(
        [(x := scans.get_control_values(row, *selection)).sum() / len(x) for selection in averaged]
    )
    conversion, (a, c, g, t) = [means[0] + means[1], means[2]], means[9:]
    green, red = means[3:9].reshape(3, 2).T
    crosstalk = [red[0] / green[0], green[1] / red[1], green[2] / red[2]]
    oob = [channel[row].compute_quantiles(_OUT_OF_BAND_QUANTILES) for channel in out_of_band]
    summary = np.concatenate(
        [
            *(scans.controls[row, colour, indices] for colour, indices in individual),
            conversion,
            [*crosstalk, (crosstalk[0] + crosstalk[1]) / 2],
            [a, c, g, t, (c + g) / (a + t)],
            [*oob[GREEN], oob[GREEN][1] / oob[RED][1]],
        ]
    )
    return np.where(np.isfinite(summary), summary, np.nan)
