"""Normalization and detection on partitions of shape (arrays, probes), on a CPU or GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, TypedDict

from gpumeth.options import InputFile, Option, Reference
from gpumeth.registry import MethodSpec, MethodTable
from gpumeth.utils.filesystem import PathLike

DEFAULT_METHOD = "gmqn+bmiq"
AFFINE, MONOTONE, PUBLISHED = MAP_OPTIONS = ("affine", "monotone", "published")
TOTAL, POOBAH = DETECTION_OPTIONS = ("total", "poobah")

OUT_OF_BAND_LAYERS = ("oob_meth", "oob_unmeth")
CONTROL_LAYERS = ("control_green", "control_red")

# A method has at most one step from each stage, in this order.
BACKGROUND_STAGE, DISTRIBUTION_STAGE, BETA_STAGE = STAGES = range(3)


class StepOptions(TypedDict, total=False):
    """Options that a step reads from `Scans.options`. Each requires an `effective_default`."""


@dataclass(frozen=True, kw_only=True)
class StepSpec(MethodSpec):
    """A step, whose entry point takes `(scans, layout)` and corrects the signals in place."""

    stage: int
    requires_target: bool = False  # the entry point is then a `base.BetweenArrayMethod` module
    is_built_in: bool = False  # `transform.py` applies it, without fits on the host
    changes_signals: bool = True
    default_predecessor: str = ""  # runs first if the method starts with this step
    required_layers: Sequence[str] = ()  # in addition to the signals
    optional_layers: Sequence[str] = ()
    beta_offset: int = 0
    requires_negative_controls: bool = False
    requires_cpg_counts: bool = False
    requires_both_types: bool = False


_SCAN_LAYERS = (*OUT_OF_BAND_LAYERS, *CONTROL_LAYERS)
STEPS = MethodTable(
    StepOptions,
    {
        "raw": StepSpec(
            "",
            title="no normalization",
            stage=BACKGROUND_STAGE,
            is_built_in=True,
            changes_signals=False,
        ),
        "illumina": StepSpec(
            f"{__name__}.illumina",
            title="Illumina's method",
            citation="Aryee et al. 2014, Bioinformatics 30:1363",
            stage=BACKGROUND_STAGE,
            requires_target=True,
            required_layers=CONTROL_LAYERS,
            beta_offset=100,
            requires_negative_controls=True,
        ),
        "noob": StepSpec(
            f"{__name__}.noob:correct_signals",
            citation="Triche et al. 2013, Nucleic Acids Research 41:e90",
            stage=BACKGROUND_STAGE,
            required_layers=_SCAN_LAYERS,
        ),
        "enmix": StepSpec(
            f"{__name__}.enmix:correct_signals",
            title="ENmix",
            citation="Xu et al. 2016, Nucleic Acids Research 44:e20",
            stage=BACKGROUND_STAGE,
            required_layers=_SCAN_LAYERS,
        ),
        "gmqn": StepSpec(
            f"{__name__}.gmqn",
            title="GMQN",
            citation="Xiong et al. 2022, Frontiers in Genetics 12:810985",
            stage=BACKGROUND_STAGE,
            is_built_in=True,
        ),
        "swan": StepSpec(
            f"{__name__}.swan:correct_signals",
            title="SWAN",
            citation="Maksimovic et al. 2012, Genome Biology 13:R44",
            stage=DISTRIBUTION_STAGE,
            optional_layers=CONTROL_LAYERS,
            requires_cpg_counts=True,
            requires_both_types=True,
        ),
        "dasen": StepSpec(
            f"{__name__}.dasen",
            citation="Pidsley et al. 2013, BMC Genomics 14:293",
            stage=DISTRIBUTION_STAGE,
            requires_target=True,
            beta_offset=100,
            requires_both_types=True,
        ),
        "quantile": StepSpec(
            f"{__name__}.quantile",
            title="quantile normalization",
            citation="Bolstad et al. 2003, Bioinformatics 19:185",
            stage=DISTRIBUTION_STAGE,
            requires_target=True,
        ),
        "funnorm": StepSpec(
            f"{__name__}.funnorm",
            title="functional normalization",
            citation="Fortin et al. 2014, Genome Biology 15:503",
            stage=DISTRIBUTION_STAGE,
            requires_target=True,
            default_predecessor="noob",
            required_layers=_SCAN_LAYERS,
        ),
        "bmiq": StepSpec(
            f"{__name__}.bmiq",
            title="BMIQ",
            citation="Teschendorff et al. 2013, Bioinformatics 29:189",
            stage=BETA_STAGE,
            is_built_in=True,
            changes_signals=False,
        ),
    },
)
STEP_ORDER = "; then ".join(
    ", ".join(name for name, spec in STEPS.items() if spec.stage == stage) for stage in STAGES
)


class NormalizationOptions(StepOptions, total=False):
    """Options of a normalized layer. None keeps the value of an existing layer."""

    method: Annotated[
        str | None,
        Option(f"Steps joined with +, from: {STEP_ORDER}.", effective_default=DEFAULT_METHOD),
    ]
    map: Annotated[
        str | None,
        Option("GMQN's map: affine (default), monotone, or published to match the R package."),
    ]
    reference: Annotated[
        Reference | PathLike | None,
        Option("A reference from `gpumeth reference fit`, or built-in (default)."),
        InputFile(literal="built-in"),
    ]
    mask: Annotated[bool | None, Option("Whether to mask failed detections. Default: yes.")]
    detection: Annotated[
        str | None,
        Option("total (default) tests M + U against the background; poobah tests each signal."),
    ]
