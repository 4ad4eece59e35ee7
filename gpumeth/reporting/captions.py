"""The report's figures in order, each with its title and caption."""

from collections.abc import Callable

from matplotlib.figure import Figure

from gpumeth.reporting.data import ReportData
from gpumeth.reporting.plots import arrays, batch_effects

FIGURE_SECTIONS: dict[str, list[tuple[Callable[[ReportData], Figure | None], str, str]]] = {
    "arrays": [
        (
            arrays.beta_densities,
            "Betas by probe type",
            "A curve is an array. After normalization the curves should nearly coincide, with "
            "both types' peaks at the same betas.",
        ),
        (
            arrays.signal_mixtures,
            "Signals against the reference",
            "The low and high components of the type I signals of up to 100 arrays, spanning the "
            "range of intensities, before GMQN maps them to the reference.",
        ),
        (
            arrays.controls_by_slide,
            "Controls by slide",
            "The worst array of each slide. Red is under the limit.",
        ),
        (
            arrays.signals_by_place,
            "Green and red by slide, row and column",
            "A dot is an array, and a dash the median. Look for an outlying slide or row.",
        ),
    ],
    "components": [
        (
            batch_effects.components_against_variables,
            "Components against variables",
            "How much of each component a column explains, where p is under 0.001. A strong row "
            "for slide, plate or position is a batch effect.",
        ),
    ],
    "batches": [
        (
            batch_effects.correction_shares,
            "How much correction the probes need",
            "By the largest difference between two samples' corrections: low is under 0.01 in "
            "beta, and high over 0.1.",
        ),
        (
            batch_effects.variance_against_shift,
            "Variance against shift",
            "Probes to the upper left had a batch effect. Those to the upper right were made "
            "worse.",
        ),
        (
            batch_effects.probes_by_slide,
            "Single probes",
            "A dot is a sample's beta, and a dash its batch's median.",
        ),
    ],
}
