"""The file format of a fitted ComBat model, which adjusts later batches to the same targets."""

import hashlib
import json
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix
from gpumeth.errors import GpumethError, format_count
from gpumeth.methods.batch_correction.combat import ComBat
from gpumeth.methods.batch_correction.covariate_effects import CovariateEffects
from gpumeth.methods.batch_correction.protection import Protection
from gpumeth.stats.formula import FormulaModel
from gpumeth.utils.filesystem import open_atomic
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

FORMAT_VERSION = 1
_ARRAY_NAMES = ("centre", "spread", "effects", "cuts", "on_xy")


@dataclass(frozen=True)
class SavedModel:
    """A fitted ComBat model: per-probe estimates, options and the fitted `--keep` formula.

    It stores no sample ids and no per-sample arrays. However, `formula` has each category's levels,
    each numeric term's mean and SD, and the knots of any spline. The boundary knots are the
    covariate's minimum and maximum, and a quantile knot may also equal one sample's value.
    """

    options: dict[str, Any]
    formula: dict[str, Any]  # provenance only: applying the model reads no `--keep` column
    sex_source: str  # "recorded", "inferred", or empty if it has no such term
    probes: pd.Index
    arrays: dict[str, np.ndarray]  # with probes along the last axis

    @classmethod
    def from_combat(
        cls, combat: ComBat, formula: FormulaModel, options: dict[str, Any]
    ) -> "SavedModel":
        effects = combat.covariate_effects
        protection = effects.protection
        values = (*combat.targets, effects.effects, protection.cuts, protection.on_xy)
        sex_source = ""
        if protection.sex_design.shape[1]:
            sex_source = "recorded" if protection.sex_is_recorded else "inferred"
        arrays = dict(zip(_ARRAY_NAMES, values, strict=True))
        return cls(options, formula.to_json(), sex_source, effects.matrix.probes.index, arrays)

    @property
    def digest(self) -> str:
        targets = np.stack([self.arrays["centre"], self.arrays["spread"]])
        return hashlib.sha256(targets.tobytes()).hexdigest()[:16]

    def check_replaceable(self, path: Path, *, overwrite: bool) -> None:
        if path.exists() and not overwrite and not is_model_file(path, self.digest, self.options):
            raise GpumethError(
                f"{path} exists, and does not hold the model of these samples and options. Give "
                "--overwrite to replace it, another --save to keep both, or --apply to use it."
            )

    def write_file(self, path: Path, *, overwrite: bool) -> None:
        """Write the model, unless `path` holds it already."""
        self.check_replaceable(path, overwrite=overwrite)
        if is_model_file(path, self.digest, self.options):
            return
        metadata = {"format": FORMAT_VERSION, "options": self.options, "sex": self.sex_source}
        metadata |= {"formula": self.formula, "probes": self.probes.tolist()}
        metadata_bytes = np.frombuffer(json.dumps(metadata).encode(), np.uint8)
        with open_atomic(path) as file:
            np.savez(file, about=metadata_bytes, **self.arrays)  # type: ignore[arg-type]

    def build_covariate_effects(self, matrix: BetaMatrix) -> tuple[CovariateEffects, np.ndarray]:
        """Return the effects with a zero design, and each probe's target centre and SD."""
        indices = self.probes.get_indexer(matrix.probes.index)
        if (indices < 0).all():
            raise GpumethError("The saved model has none of these probes.")
        if missing_count := int((indices < 0).sum()):
            log.warning(
                f"The saved model is missing {format_count(missing_count, 'probe')}, which will "
                "not be corrected."
            )
        arrays = {name: values[..., indices] for name, values in self.arrays.items()}
        protection = Protection.create_disabled(matrix)
        protection.cuts, protection.on_xy = arrays["cuts"], arrays["on_xy"]
        protection.sex_design = np.zeros((len(matrix.samples), int(bool(self.sex_source))))
        declared_count = (
            len(arrays["effects"]) - len(arrays["cuts"]) - protection.sex_design.shape[1]
        )
        covariate_effects = CovariateEffects(
            np.zeros((len(matrix.samples), declared_count)), protection
        )
        covariate_effects.effects = arrays["effects"]
        return covariate_effects, np.stack([arrays["centre"], arrays["spread"] * (indices >= 0)])


def is_model_file(path: Path, digest: str, options: dict[str, Any]) -> bool:
    """Return whether `path` holds the model with this digest and these options."""
    with suppress(GpumethError):
        model = load_saved_model(path)
        return (model.digest, model.options) == (digest, options)
    return False


def load_saved_model(path: Path) -> SavedModel:
    try:
        with np.load(path, allow_pickle=False) as file:
            metadata = json.loads(file["about"].tobytes())
            if metadata["format"] > FORMAT_VERSION:
                raise GpumethError(f"{path} is from a newer version of gpumeth. Upgrade to use it.")
            arrays = {name: file[name] for name in _ARRAY_NAMES}
        probes = pd.Index(metadata["probes"], dtype="str")
        return SavedModel(metadata["options"], metadata["formula"], metadata["sex"], probes, arrays)
    except OSError as error:
        raise GpumethError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise GpumethError(f"{path} is not a valid model from `gpumeth correct --save`.") from error
