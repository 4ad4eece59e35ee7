"""The signal distribution that GMQN maps arrays to."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from gpumeth.errors import GpumethError
from gpumeth.io.compression import open_input
from gpumeth.utils.filesystem import open_atomic
from gpumeth.utils.json_objects import JsonObject

_FORMAT_VERSION = 1
BUILT_IN_NAME = "built-in"  # as the value of --reference
_RELATIVE_TOLERANCE = 1e-6  # for rounding, which differs between devices


@dataclass(frozen=True)
class MixtureComponents(JsonObject):
    """The low (`dim_*`) and high (`bright_*`) Gaussians of one colour's type I signals."""

    dim_mean: float
    dim_sd: float
    bright_mean: float
    bright_sd: float

    JSON_KEYS: ClassVar = {
        "dim_mean": "dim_mean",
        "dim_sd": "dim_sd",
        "bright_mean": "bright_mean",
        "bright_sd": "bright_sd",
    }

    def __post_init__(self) -> None:
        is_ordered = -math.inf < self.dim_mean < self.bright_mean < math.inf
        if not (is_ordered and 0 < self.dim_sd < math.inf and 0 < self.bright_sd < math.inf):
            raise ValueError("dim_mean must be below bright_mean, and both SDs must be positive")


@dataclass(frozen=True)
class Reference:
    """The type I signal distribution that GMQN maps each array to.

    `gpumeth.fit_reference` returns one. Pass it as `reference` to `gpumeth.normalize` or
    `gpumeth.run`.

    Attributes
    ----------
    green, red : MixtureComponents
        Each colour's two Gaussians, in signal units: `dim_mean` and `dim_sd` for the low
        (background) component, and `bright_mean` and `bright_sd` for the high one.
    """

    green: MixtureComponents
    red: MixtureComponents

    def to_json(self) -> dict[str, Any]:
        """Return the reference as a JSON-serializable dictionary.

        Returns
        -------
        dict
            The four parameters of each colour, under the keys "green" and "red".
        """
        return {"green": self.green.to_json(), "red": self.red.to_json()}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Create a reference from a dictionary.

        Parameters
        ----------
        content : mapping
            The result of `to_json`, or the parsed content of a file that `save` wrote.

        Returns
        -------
        Reference

        Raises
        ------
        ValueError
            If a `dim_mean` is not below its `bright_mean`, or an SD is not positive.
        """
        return cls(*(MixtureComponents.from_json(content[colour]) for colour in ("green", "red")))

    def is_saved_in(self, path: Path) -> bool:
        """Return whether a file contains this reference.

        Parameters
        ----------
        path : Path
            The file to compare with.

        Returns
        -------
        bool
            True if all parameters agree within a relative tolerance of 1e-6. False otherwise,
            or if `path` cannot be read as a reference.
        """
        with suppress(GpumethError):
            saved, current = (
                sum(astuple(reference), ()) for reference in (load_reference(path), self)
            )
            pairs = zip(saved, current, strict=True)
            return all(math.isclose(*pair, rel_tol=_RELATIVE_TOLERANCE) for pair in pairs)
        return False

    def save(self, path: Path, fitted_on: dict[str, Any]) -> None:
        """Write the reference atomically to a JSON file, which `reference` options accept.

        Parameters
        ----------
        path : Path
            The output file. An existing file is replaced.
        fitted_on : dict
            A JSON-serializable description of the fitted data, stored under "fitted_on".
        """
        content = {"gpumeth_reference": _FORMAT_VERSION, **self.to_json(), "fitted_on": fitted_on}
        with open_atomic(path) as file:
            file.write(json.dumps(content, indent=2).encode() + b"\n")


# Xiong et al. (2022) fitted it to 1,658 whole-blood arrays (GSE105018).
BUILT_IN_REFERENCE = Reference(
    green=MixtureComponents(268.9645, 203.8351, 6884.7993, 3682.3554),
    red=MixtureComponents(519.537, 380.9977, 8662.520, 5064.9526),
)


def load_reference(path: Path) -> Reference:
    with open_input(path) as file:
        content = file.read(2**20)
    try:
        fields = json.loads(content)
        if fields["gpumeth_reference"] > _FORMAT_VERSION:
            raise GpumethError(f"{path} was written by a newer gpumeth. Upgrade gpumeth.")
        return Reference.from_json(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise GpumethError(
            f"{path} is not a GMQN reference ({type(error).__name__}: {error}). "
            "`gpumeth reference fit` writes one."
        ) from error
