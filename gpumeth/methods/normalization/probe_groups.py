"""Probes grouped by design type and colour, as column indices on the device."""

from dataclasses import dataclass

import numpy as np

from gpumeth.engine.devices import Device
from gpumeth.io.manifest.model import ProbeCode
from gpumeth_kernels.arrays import Array


@dataclass(frozen=True)
class ProbeGroup:
    """Column indices. Genotype probes are normalized, but are excluded from every fit."""

    columns: Array
    fitted: Array
    genotypes: Array


@dataclass(frozen=True)
class ProbeDesign:
    green: ProbeGroup
    red: ProbeGroup
    type1: ProbeGroup
    type2: ProbeGroup
    unknown: Array  # probes that are not in the manifest
    is_genotype: Array
    is_type2: Array
    fitted_types: Array  # 0 in `type1.fitted`, 1 in `type2.fitted`, and 2 or more elsewhere
    meth_is_red: Array
    unmeth_is_red: Array
    oob_columns: Array  # the probe index of each column of the out-of-band layers

    @property
    def channels(self) -> tuple[ProbeGroup, ProbeGroup]:
        return self.green, self.red


def build_probe_design(codes: np.ndarray, device: Device) -> ProbeDesign:
    """Return the probe groups, from each probe's `probe_code` in `codes`."""
    type1, type2 = (codes & ProbeCode.TYPE_I) > 0, (codes & ProbeCode.TYPE_II) > 0
    green, red = (codes & ProbeCode.GREEN) > 0, (codes & ProbeCode.RED) > 0
    is_genotype = (codes & ProbeCode.GENOTYPE) > 0

    def to_indices(mask: np.ndarray) -> Array:
        return device.upload_constant(np.flatnonzero(mask).astype(np.int32))

    def build_group(mask: np.ndarray) -> ProbeGroup:
        indices = np.flatnonzero(mask).astype(np.int32)
        genotype_indices = np.flatnonzero(mask & is_genotype).astype(np.int32)
        fitted = (
            np.delete(indices, np.searchsorted(indices, genotype_indices))
            if len(genotype_indices)
            else indices
        )
        return ProbeGroup(*map(device.upload_constant, (indices, fitted, genotype_indices)))

    is_unfitted = is_genotype | ~(green | red | type2)
    return ProbeDesign(
        green=build_group(green),
        red=build_group(red),
        type1=build_group(green | red),
        type2=build_group(type2),
        unknown=to_indices(~(type1 | type2)),
        is_genotype=device.upload_constant(is_genotype),
        is_type2=device.upload_constant(type2),
        fitted_types=device.upload_constant(type2 + np.uint8(2) * is_unfitted),
        meth_is_red=device.upload_constant(red),
        unmeth_is_red=device.upload_constant(red | type2),
        oob_columns=to_indices(type1),
    )
