"""Resolution of the options of `correct`, and fitting of the selected method."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.cohort.phenotypes import MissingValues
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.io.tables.sidecars import FactorTable
from gpumeth.methods.batch_correction import METHODS
from gpumeth.methods.batch_correction.batch_design import (
    MIN_BATCH_SIZE,
    Batches,
    build_batch_labels,
    build_covariate_design,
    parse_batch_columns,
    read_batches,
)
from gpumeth.methods.batch_correction.combat import ComBat
from gpumeth.methods.batch_correction.covariate_effects import CovariateEffects
from gpumeth.methods.batch_correction.priors import ParametricPriors, SampledPriors
from gpumeth.methods.batch_correction.protection import Protection, select_sex_column
from gpumeth.methods.batch_correction.sample_effects import SampleEffects
from gpumeth.methods.batch_correction.saved_model import SavedModel
from gpumeth.registry import Arguments
from gpumeth.stats.formula import FormulaModel, find_model_rows
from gpumeth.stats.least_squares import encode_groups
from gpumeth.utils.messages import get_logger
from gpumeth_kernels.arrays import Array

log = get_logger(__name__)


@dataclass(frozen=True)
class CorrectionOptions:
    method: str
    values: Mapping[str, Any]  # the method's `MethodOptions`, as recorded in a layer's provenance

    @classmethod
    def resolve(cls, arguments: Arguments) -> "CorrectionOptions":
        """Return the options for the arguments of `correct`, or for a saved model's."""
        method = arguments.get("method", METHODS.default_method)
        values = METHODS.resolve_options(method, arguments)
        if "batch" in values and not values["batch"]:
            raise GpumethError("Name the batch variable, as in --batch slide.")
        if "keep" in values and not (values["keep"] or "").strip():
            raise GpumethError(
                "Correction can remove any effect that is not listed in --keep. List the terms to "
                'preserve, as in --keep "case + age", or give --keep none.'
            )
        return cls(method, values)

    @property
    def batch(self) -> str | None:
        return self.values.get("batch")

    @property
    def keep(self) -> str | None:
        return self.values.get("keep")

    def to_json(self) -> dict[str, Any]:
        return dict(self.values)


@dataclass
class CorrectionFit:
    adjust_tile: Callable[[slice, Array], None]
    columns: list[str]  # the sample columns that the fit depends on
    report: pd.DataFrame
    uncorrected_ids: pd.Index = field(default_factory=lambda: pd.Index([]))  # sample ids
    model: SavedModel | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class BatchCorrection:
    options: CorrectionOptions
    protected_probes: Sequence[str] | None = None
    factors: FactorTable | None = None
    saved_model: SavedModel | None = None
    missing_values: MissingValues = field(default_factory=MissingValues)

    def select_rows(self, samples: pd.DataFrame) -> np.ndarray:
        """Return the rows of the samples that have every value that a fit needs."""
        if self.saved_model:
            return np.arange(len(samples))
        formulas = {"--keep": self.options.keep, "--batch": self.options.batch}
        return find_model_rows(samples, formulas, self.missing_values, "The correction")

    def with_fitted_model(self, fit: CorrectionFit) -> "BatchCorrection":
        """Return the correction that applies the model of `fit` to other samples."""
        return BatchCorrection(self.options, saved_model=fit.model)

    def fit_matrix(self, matrix: BetaMatrix) -> CorrectionFit:
        if self.saved_model:
            return fit_to_saved_model(matrix, self.saved_model)
        return METHODS[self.options.method].load()(matrix, self)


def _list_input_columns(
    matrix: BetaMatrix, options: CorrectionOptions, formula: FormulaModel
) -> list[str]:
    names = [*parse_batch_columns(options.batch or ""), *formula.variables]
    if options.values["protect"]:
        protection_columns = (select_sex_column(matrix.samples), "slide")
        names += [name for name in protection_columns if name and name in matrix.samples]
    return list(dict.fromkeys(names))


def _create_combat(
    covariate_effects: CovariateEffects, batches: Batches, options: CorrectionOptions
) -> ComBat:
    matrix, batch_count = covariate_effects.matrix, len(batches.names)
    priors: ParametricPriors | SampledPriors
    if options.values["prior"] == "parametric":
        priors = ParametricPriors(matrix, batch_count, options.values["mean_only"])
        matrix.widen_tiles()  # a sampled prior needs a tile's rows to fit in the cache
    else:
        priors = SampledPriors(
            matrix, batch_count, options.values["mean_only"], options.values["seed"]
        )
    reference_index = batches.names.get_indexer(pd.Index([options.values["reference"] or ""]))[0]
    return ComBat(
        covariate_effects, batches, priors, int(reference_index) if reference_index >= 0 else None
    )


def _log_report(report: pd.DataFrame) -> pd.DataFrame:
    counts = report["action"].value_counts()
    log.info(f"Probes: {'; '.join(f'{n:,} {action}' for action, n in counts.items() if n)}.")
    return report


class BatchInputs(NamedTuple):
    """The inputs that ComBat and Harman have in common."""

    covariate_effects: CovariateEffects
    batches: Batches
    formula: FormulaModel
    columns: list[str]

    def create_fit(
        self,
        adjust_tile: Callable[[slice, Array], None],
        is_corrected: np.ndarray,
        has_values: np.ndarray,
    ) -> CorrectionFit:
        protection = self.covariate_effects.protection
        report = _log_report(protection.build_report(is_corrected, has_values))
        uncorrected_ids = protection.matrix.samples.index[self.batches.codes < 0]
        return CorrectionFit(adjust_tile, self.columns, report, uncorrected_ids)


def prepare_batches(matrix: BetaMatrix, correction: BatchCorrection) -> BatchInputs:
    samples, options, probe_ids = matrix.samples, correction.options, correction.protected_probes
    batches = read_batches(samples, options.batch or "", protect=options.values["protect"])
    formula = FormulaModel.fit(options.keep or "none", samples, "--keep")
    design = build_covariate_design(formula, samples, batches)
    if probe_ids is not None and not options.values["protect"]:
        raise GpumethError("--protect-probes and --no-protect contradict each other.")
    is_listed = (
        np.zeros(len(matrix.probes), bool) if probe_ids is None else matrix.match_probes(probe_ids)
    )
    protection = (
        Protection.from_batches(matrix, batches, is_listed)
        if options.values["protect"]
        else Protection.create_disabled(matrix)
    )
    columns = _list_input_columns(matrix, options, formula)
    return BatchInputs(CovariateEffects(design, protection), batches, formula, columns)


def fit_combat(matrix: BetaMatrix, correction: BatchCorrection) -> CorrectionFit:
    inputs, options = prepare_batches(matrix, correction), correction.options
    reference = options.values["reference"]
    if reference is not None and reference not in inputs.batches.names:
        raise GpumethError(
            f"--reference {reference} is not among the batches that can be corrected: "
            f"{format_list(inputs.batches.names)}."
        )
    combat = _create_combat(inputs.covariate_effects, inputs.batches, options)
    combat.fit_model()
    if options.values["prior"] != "parametric" and combat.is_corrected.sum() < 2:
        raise GpumethError("A nonparametric prior needs two or more probes that vary.")
    model = SavedModel.from_combat(combat, inputs.formula, options.to_json())
    fit = inputs.create_fit(combat.adjust_tile, combat.is_corrected, combat.has_values)
    return replace(fit, model=model, details={"model": model.digest})


def _read_new_batches(samples: pd.DataFrame, text: str) -> Batches:
    """Return the batches. A single sample needs no batch column, since it is corrected alone."""
    if len(samples) == 1:
        values = samples.reindex(columns=parse_batch_columns(text)).iloc[0].dropna()
        labels = pd.Series(":".join(map(str, values)), samples.index)
    else:
        labels = build_batch_labels(samples, text)
    return Batches(labels, *encode_groups(labels, MIN_BATCH_SIZE))


def fit_to_saved_model(matrix: BetaMatrix, model: SavedModel) -> CorrectionFit:
    """Fit new batches to the model's targets. Of the sample table, only the batch is read."""
    options = CorrectionOptions.resolve(model.options)
    batches = _read_new_batches(matrix.samples, options.batch or "")
    covariate_effects, targets = model.build_covariate_effects(matrix)
    sample_effects = SampleEffects(covariate_effects, *targets)
    design = sample_effects.estimate_design()
    combat = None
    if len(batches.names):
        protection, effects = copy(covariate_effects.protection), covariate_effects.effects
        protection.sex_design = design[:, covariate_effects.declared_count :]
        covariate_effects = CovariateEffects(
            design[:, : covariate_effects.declared_count], protection
        )
        covariate_effects.effects = effects
        combat = _create_combat(covariate_effects, batches, options)
        combat.targets = targets
        combat.fit_priors()
    # Below `MIN_BATCH_SIZE`, a probe's batch effect is confounded with the samples' deviations.
    is_single = (batches.codes < 0) & (batches.labels != options.values["reference"]).to_numpy()
    if is_single.any():
        log.info(
            f"Correcting {format_count(int(is_single.sum()), 'sample')} one by one, in batches of "
            f"under {MIN_BATCH_SIZE}: only the trend across probes is removed."
        )

    def adjust_tile(probe_slice: slice, betas: Array) -> None:
        if combat:
            combat.adjust_tile(probe_slice, betas)
        if is_single.any():
            sample_effects.remove_trend(probe_slice, betas, is_single)

    protection = covariate_effects.protection
    report = protection.build_report(sample_effects.is_corrected, sample_effects.has_values)
    _log_report(report)
    columns = parse_batch_columns(options.batch or "")
    return CorrectionFit(adjust_tile, columns, report, model=model, details={"model": model.digest})
