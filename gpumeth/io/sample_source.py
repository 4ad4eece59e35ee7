"""The interface to one sample's raw data, independent of the file format."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpumeth.errors import GpumethError
from gpumeth.io.manifest.model import Manifest
from gpumeth.io.virtual_files import SourceFile

IDAT, SIGNALS, BETAS = "idat", "signals", "betas"

_SENTRIX_NAME = re.compile(
    r"(?<!\d)(\d{10,12})[_.-](R\d\dC\d\d|[A-L])(?![A-Za-z\d])", re.IGNORECASE
)


def parse_sentrix_id(name: str) -> tuple[str, str]:
    """Return the slide and position in a name such as GSM443811_4308918033_G, or empty strings."""
    match = _SENTRIX_NAME.search(name)
    return (match[1], match[2].upper()) if match else ("", "")


@dataclass(eq=False, kw_only=True)
class SampleSource(ABC):
    sample_id: str
    data_type: str
    file: SourceFile
    file_signature: str
    error_message: str = ""  # why it cannot be imported, if that is known before reading it
    column_values: dict[str, str] = field(default_factory=dict)  # for the reserved sample columns
    phenotypes: dict[str, str] = field(default_factory=dict)

    @property
    def files(self) -> tuple[SourceFile, ...]:
        return (self.file,)

    @abstractmethod
    def get_layer_names(self, manifest: Manifest) -> list[str]:
        """Return the names of the imported layers that `read_sample` fills."""

    @abstractmethod
    def get_probe_indices(self, manifest: Manifest) -> np.ndarray | slice:
        """Return the indices in `manifest` of the probes that the file lists."""

    @abstractmethod
    def read_sample(self, manifest: Manifest, rows: dict[str, np.ndarray]) -> dict[str, str]:
        """Fill `rows`, one row per layer, and return the sample metadata in the file."""


@dataclass(eq=False, kw_only=True)
class UnavailableSource(SampleSource):
    """A known sample without data. `error_message` gives the reason."""

    data_type: str = ""
    file: SourceFile = Path()
    file_signature: str = ""

    def get_layer_names(self, manifest: Manifest) -> list[str]:
        return []

    def get_probe_indices(self, manifest: Manifest) -> slice:
        return slice(0)

    def read_sample(self, manifest: Manifest, rows: dict[str, np.ndarray]) -> dict[str, str]:
        raise GpumethError(self.error_message)
