"""A platform's probe groups, controls and annotation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from gpumeth.engine.devices import Device
from gpumeth.io.manifest.model import ProbeCode
from gpumeth.methods.normalization.probe_groups import ProbeDesign, ProbeGroup, build_probe_design
from gpumeth_kernels.arrays import Array

GREEN, RED = 0, 1
_NORMALIZATION_TYPES = (
    ("NORM_C", "NORM_G", "NORMALIZATION-GREEN"),
    ("NORM_A", "NORM_T", "NORMALIZATION-RED"),
)
_SWAN_CPG_COUNTS = (1, 2, 3)


@dataclass(eq=False)
class PlatformLayout:
    """A platform's probe groups and controls, each computed on first use."""

    get_probe_ids: Callable[[], pd.Index]
    codes: np.ndarray
    device: Device
    get_annotation: Callable[[str], np.ndarray | None]  # a probe column by name, if there is one
    controls: pd.DataFrame = field(default_factory=pd.DataFrame)

    @cached_property
    def design(self) -> ProbeDesign:
        return build_probe_design(self.codes, self.device)

    def _get_fitted_mask(self, code: int) -> np.ndarray:
        return ((self.codes & code) > 0) & ((self.codes & ProbeCode.GENOTYPE) == 0)

    def _to_device_indices(self, indices: np.ndarray) -> Array:
        return self.device.upload_constant(indices.astype(np.int32))

    @cached_property
    def oob_columns(self) -> list[Array]:
        """Indices on the type I probe axis, for each colour of out-of-band signal."""
        is_type1 = (self.codes & ProbeCode.TYPE_I) > 0
        opposite_codes = (ProbeCode.RED, ProbeCode.GREEN)
        return [
            self._to_device_indices(np.flatnonzero(self._get_fitted_mask(code)[is_type1]))
            for code in opposite_codes
        ]

    def _get_control_column(self, name: str) -> pd.Series:
        return self.controls.get(name, pd.Series([], dtype="str")).astype("str").str.upper()

    @cached_property
    def control_types(self) -> np.ndarray:
        return self._get_control_column("control_type").to_numpy(str)

    @cached_property
    def control_names(self) -> np.ndarray:
        """The names in upper case without punctuation, which differs between manifests."""
        names = self._get_control_column("control_name")
        return names.str.replace("[^A-Z0-9]", "", regex=True).to_numpy(str)

    def find_controls(self, *types: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self.control_types, types))

    @cached_property
    def negative_controls(self) -> np.ndarray:
        return self.find_controls("NEGATIVE")

    @cached_property
    def normalization_controls(self) -> list[np.ndarray]:
        """The indices of the green and of the red normalization controls."""
        return [self.find_controls(*types) for types in _NORMALIZATION_TYPES]

    @cached_property
    def cpg_counts(self) -> np.ndarray | None:
        return self.get_annotation("probe_cpg_count")

    @cached_property
    def cpg_count_groups(self) -> list[Array]:
        """Type I probes with 1, 2 and 3 CpGs, then type II; each shuffled by a hash of the ids."""
        groups, ids = [], self.get_probe_ids()
        for code in (ProbeCode.TYPE_I, ProbeCode.TYPE_II):
            for cpg_count in _SWAN_CPG_COUNTS:
                is_member = self._get_fitted_mask(code) & (self.cpg_counts == cpg_count)
                indices = np.flatnonzero(is_member)
                hashes = pd.util.hash_array(ids[indices].to_numpy(object), categorize=False)
                groups.append(self._to_device_indices(indices[np.argsort(hashes)]))
        return groups

    @cached_property
    def chromosome_groups(self) -> list[ProbeGroup]:
        """Green, red and type II probes that are on neither sex chromosome, then X and Y."""
        names = self.get_annotation("probe_chromosome")
        has_design = (self.codes & (ProbeCode.GREEN | ProbeCode.RED | ProbeCode.TYPE_II)) > 0
        x, y = (has_design & (names is not None and names == name) for name in ("chrX", "chrY"))
        design_codes = (ProbeCode.GREEN, ProbeCode.RED, ProbeCode.TYPE_II)
        masks = [*(((self.codes & code) > 0) & ~(x | y) for code in design_codes), x, y]
        is_genotype = (self.codes & ProbeCode.GENOTYPE) > 0
        groups = []
        for mask in masks:
            subsets = (mask, mask & ~is_genotype, mask & is_genotype)
            indices = (self._to_device_indices(np.flatnonzero(subset)) for subset in subsets)
            groups.append(ProbeGroup(*indices))
        return groups
