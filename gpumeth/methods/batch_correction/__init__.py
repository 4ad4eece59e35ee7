"""Batch correction, protection of biological variation, and audits of the result."""

from dataclasses import dataclass
from typing import Annotated, TypedDict

from gpumeth.options import Option
from gpumeth.registry import MethodSpec, MethodTable

PRIORS = ("parametric", "nonparametric")


class MethodOptions(TypedDict, total=False):
    """Options, in their provenance order. For an existing layer, None means its recorded value."""

    batch: Annotated[str | None, Option("The sample column of batches.", is_formula=True)]
    keep: Annotated[
        str | None, Option('The terms to keep, as in "case + age", or none.', is_formula=True)
    ]
    protect: Annotated[
        bool | None,
        Option(
            "Whether to preserve clusters, sex effects on X and Y, and very small batches.",
            effective_default=True,
            accepted_by_all=False,
        ),
    ]
    prior: Annotated[
        str | None, Option("The prior.", choices=PRIORS, effective_default="parametric")
    ]
    mean_only: Annotated[
        bool | None, Option("Whether to adjust means only, not variances.", effective_default=False)
    ]
    reference: Annotated[str | int | None, Option("Adjust the other batches to this one.")]
    limit: Annotated[
        float | None, Option("The confidence limit.", effective_default=0.95, open_interval=(0, 1))
    ]
    seed: Annotated[int | None, Option("The seed of random draws.", effective_default=1)]


@dataclass(frozen=True)
class CorrectionSpec(MethodSpec):
    """The entry point takes `(matrix, correction)`, and returns a `dispatch.CorrectionFit`."""

    # If true, no design is fitted: the entry point returns a function from sample rows to values.
    is_per_sample: bool = False


_BATCH_OPTIONS = ("batch", "keep", "protect", "protect_probes")
METHODS = MethodTable(
    MethodOptions,
    {
        "combat": CorrectionSpec(
            f"{__name__}.dispatch:fit_combat",
            options=(*_BATCH_OPTIONS, "prior", "mean_only", "reference", "save"),
            title="ComBat",
            citation="Johnson et al. 2007, Biostatistics 8:118",
        ),
        "harman": CorrectionSpec(
            f"{__name__}.harman:fit_harman",
            options=(*_BATCH_OPTIONS, "limit"),
            title="Harman",
            citation="Oytam et al. 2016, BMC Bioinformatics 17:332",
        ),
        "factors": CorrectionSpec(
            f"{__name__}.factor_removal:fit_factor_removal", options=("keep", "factors")
        ),
        "quantile": CorrectionSpec(
            f"{__name__}.quantile:create_quantile_mapper",
            title="quantile normalization",
            citation="Bolstad et al. 2003, Bioinformatics 19:185",
            is_per_sample=True,
        ),
    },
)
PER_SAMPLE_METHODS = {name for name, spec in METHODS.items() if spec.is_per_sample}
