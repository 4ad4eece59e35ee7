"""Latent factors: principal components, SVA, ISVA and RUV."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypedDict

from gpumeth.options import InputFile, Option, Seed
from gpumeth.registry import MethodSpec, MethodTable
from gpumeth.utils.filesystem import PathLike

PERMUTATION_ESTIMATOR, RANDOM_MATRIX_ESTIMATOR = COUNT_ESTIMATORS = ("permutation", "rmt")
EMPIRICAL, LOW_VARIANCE = "empirical", "low-variance"
# The signal layers of each control rule that does not use betas.
SIGNAL_CONTROLS = {
    "control-probes": ("control_green", "control_red"),
    "out-of-band": ("oob_meth", "oob_unmeth"),
}
CONTROL_RULES = (EMPIRICAL, LOW_VARIANCE, *SIGNAL_CONTROLS)


class MethodOptions(TypedDict, total=False):
    controls: Annotated[
        PathLike | Sequence[str] | None,
        Option(
            f"The controls: a list of ids, or {', '.join(CONTROL_RULES)}. Default: {EMPIRICAL}."
        ),
        InputFile(literal="|".join(CONTROL_RULES), accepts_ids=True),
    ]
    seed: Seed


@dataclass(frozen=True)
class FactorSpec(MethodSpec):
    """The entry point takes `(inputs, factor_count)`, and returns samples by factors."""

    column_prefix: str = "sv"
    count_estimator: str = PERMUTATION_ESTIMATOR  # the default of `k`
    requires_test: bool = True
    min_sample_count: int = 0


METHODS = MethodTable(
    MethodOptions,
    {
        "sva": FactorSpec(
            f"{__name__}.sva:fit_reweighted_sva",
            title="SVA",
            citation="Leek and Storey 2008, PNAS 105:18718",
        ),
        "sva-two-step": FactorSpec(
            f"{__name__}.sva:fit_two_step_sva",
            title="two-step SVA",
            citation="Leek and Storey 2007, PLoS Genetics 3:e161",
        ),
        "smartsva": FactorSpec(
            f"{__name__}.sva:estimate_smartsva",
            title="SmartSVA",
            citation="Chen et al. 2017, BMC Genomics 18:413",
            count_estimator=RANDOM_MATRIX_ESTIMATOR,
        ),
        "isva": FactorSpec(
            f"{__name__}.isva:fit_isva",
            title="ISVA",
            citation="Teschendorff et al. 2011, Bioinformatics 27:1496",
            column_prefix="isv",
            count_estimator=RANDOM_MATRIX_ESTIMATOR,
            min_sample_count=4,
        ),
        "ruv2": FactorSpec(
            f"{__name__}.ruv:estimate_ruv2",
            options=("controls",),
            title="RUV-2",
            citation="Gagnon-Bartsch and Speed 2012, Biostatistics 13:539",
            column_prefix="w",
        ),
        "ruv4": FactorSpec(
            f"{__name__}.ruv:estimate_ruv4",
            options=("controls",),
            title="RUV-4",
            citation="Gagnon-Bartsch et al. 2013, UC Berkeley Statistics Technical Report 820",
            column_prefix="w",
        ),
        "pca": FactorSpec(f"{__name__}.pca:estimate_pca", column_prefix="pc", requires_test=False),
    },
)
