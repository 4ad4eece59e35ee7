"""Normalization of one partition, from signals to betas, entirely on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from gpumeth.engine.devices import RowArrays
from gpumeth.methods.normalization import (
    AFFINE,
    CONTROL_LAYERS,
    OUT_OF_BAND_LAYERS,
    POOBAH,
    PUBLISHED,
    STEPS,
    TOTAL,
    gmqn,
)
from gpumeth.methods.normalization.affine import AffineMap
from gpumeth.methods.normalization.base import BetweenArrayMethod
from gpumeth.methods.normalization.bmiq import apply_bmiq
from gpumeth.methods.normalization.config import NormalizationConfig
from gpumeth.methods.normalization.detection import (
    compute_low_component_limits,
    find_undetected,
    select_flags,
)
from gpumeth.methods.normalization.failure_codes import FailureCode
from gpumeth.methods.normalization.levels import estimate_levels
from gpumeth.methods.normalization.platform_layout import PlatformLayout
from gpumeth.methods.normalization.probe_groups import ProbeDesign
from gpumeth.methods.normalization.scans import Scans
from gpumeth.registry import Arguments
from gpumeth.store.masked_values import mask_betas
from gpumeth.store.schema import (
    COLOURS,
    FAILED,
    FAILED_DETECTION,
    GMQN_COLUMNS,
    MIXTURE_PARAMETERS,
    NORMALIZATION_COLUMNS,
    OK,
    SWITCHED_CHANNEL,
)
from gpumeth_kernels.arrays import Array, count_true, get_namespace, to_host
from gpumeth_kernels.masking import find_empty_rows
from gpumeth_kernels.signals import compute_beta_values


def estimate_bytes_per_array(probe_count: int) -> int:
    """Return a task's memory per array: 41 bytes per probe as measured, a margin, histograms."""
    return 48 * probe_count + 2**20


@dataclass
class _PartitionState:
    layers: RowArrays
    is_masked: Array
    failure_codes: Array
    options: Arguments
    results: RowArrays = field(default_factory=dict)
    bmiq_ignored: Array | None = None  # values excluded from BMIQ's fit; None means `is_masked`
    skips_bmiq: Array | None = None
    affine: AffineMap | None = None
    beta: Array | None = None  # set by a last signal step that does not store its signals

    def record_failure(self, failure: FailureCode, row_mask: Array) -> None:
        """Record `failure` for the arrays in `row_mask` that have no earlier failure."""
        self.failure_codes = get_namespace(row_mask).where(
            row_mask & (self.failure_codes == 0), failure.code, self.failure_codes
        )

    @contextmanager
    def open_scans(self, layout: PlatformLayout) -> Iterator[Scans]:
        """Yield the input of the steps, and then record their failures."""
        layers = self.layers
        names = [name for name in CONTROL_LAYERS if name in layers]
        codes, *channels = layout.device.download_arrays(
            self.failure_codes, *map(layers.get, names)
        )
        controls = np.full((len(codes), 2, len(layout.controls)), np.nan)
        for name, values in zip(names, channels, strict=True):
            controls[:, CONTROL_LAYERS.index(name)] = values
        out_of_band = tuple(layers[name] for name in OUT_OF_BAND_LAYERS if name in layers)
        yield Scans(layers["meth"], layers["unmeth"], out_of_band, controls, codes, self.options)
        self.failure_codes = layout.device.xp.asarray(codes)


def _apply_affine_map(
    state: _PartitionState, design: ProbeDesign, config: NormalizationConfig
) -> gmqn.MappedSignals:
    layers, xp = state.layers, get_namespace(state.failure_codes)
    levels = estimate_levels(layers["meth"], layers["unmeth"], design)
    before_bmiq = "bmiq" in config.steps
    state.skips_bmiq = levels.is_uniform
    state.affine = AffineMap.from_levels(levels, design, config.reference, before_bmiq=before_bmiq)
    # BMIQ ignores values by signals alone, so that IDAT files and a signal table give one fit.
    if config.signal_steps == ["gmqn"]:
        mapped = layers
        state.beta, state.bmiq_ignored = state.affine.compute_betas(layers)
    else:
        mapped = state.affine.map_signals(layers)
        if before_bmiq:
            state.bmiq_ignored = find_undetected(layers, design, levels.background, TOTAL)
    map_index = xp.where(levels.is_uniform, *map(gmqn.MAP_NAMES.index, ("affine-uniform", AFFINE)))
    return gmqn.MappedSignals(mapped["meth"], mapped["unmeth"], levels.green, levels.red, map_index)


def _apply_gmqn(
    state: _PartitionState, layout: PlatformLayout, config: NormalizationConfig
) -> None:
    meth, unmeth, design = state.layers["meth"], state.layers["unmeth"], layout.design
    if config.map == AFFINE:
        mapped = _apply_affine_map(state, design, config)
    elif config.map == PUBLISHED:
        mapped = gmqn.apply_published_map(meth, unmeth, design, config.reference)
        limits = compute_low_component_limits(mapped.green.fit, mapped.red.fit)
        state.is_masked = find_undetected(state.layers, design, limits, POOBAH)
    else:
        background = state.layers["background"].reshape(len(meth), 2, 2)
        mapped = gmqn.apply_monotone_map(meth, unmeth, background, design, config.reference)
    xp, green, red = get_namespace(meth), mapped.green, mapped.red
    has_too_few_signals = green.has_too_few_signals | red.has_too_few_signals
    state.record_failure(FailureCode.TOO_FEW_SIGNALS, has_too_few_signals)
    state.record_failure(FailureCode.NO_GREEN_FIT, xp.isnan(green.fit[:, 0]))
    state.record_failure(FailureCode.NO_RED_FIT, xp.isnan(red.fit[:, 0]))
    state.results |= {"green": green.fit, "red": red.fit, "map": mapped.map_index}
    state.layers |= {"meth": mapped.meth, "unmeth": mapped.unmeth}


def _apply_within_array_steps(
    layers: RowArrays, layout: PlatformLayout, config: NormalizationConfig, *, read_only: bool
) -> _PartitionState:
    """Apply the steps that need no target. With `read_only`, the result may alias `layers`."""
    flags = layers["flags"]
    if "rule" in layers:
        flags = select_flags(layers, layout.design, config.detection)
    # The in-band signals of a probe with a switched channel are background.
    is_masked = (flags & np.uint8(FAILED_DETECTION | SWITCHED_CHANNEL)) > 0
    codes = get_namespace(flags).zeros(len(flags), np.int64)
    state = _PartitionState(layers | {"flags": flags}, is_masked, codes, dict(config.step_values))
    steps = [
        spec.load() for spec in config.step_specs if not (spec.requires_target or spec.is_built_in)
    ]
    if "gmqn" in config.steps:
        _apply_gmqn(state, layout, config)
    elif config.signal_steps and (steps or not read_only):
        state.layers |= {name: layers[name].copy() for name in ("meth", "unmeth")}
    if steps:
        with state.open_scans(layout) as scans:
            for step in steps:
                step(scans, layout)
    return state


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def summarize_partition(
    layers: RowArrays,
    layout: PlatformLayout,
    config: NormalizationConfig,
    method: BetweenArrayMethod,
) -> RowArrays:
    """Return each array's `summary` for the target. It is valid where `failure_code` is 0."""
    state = _apply_within_array_steps(layers, layout, config, read_only=True)
    state.record_failure(FailureCode.ALL_MASKED, find_empty_rows(layers["meth"], state.is_masked))
    shape = (len(state.failure_codes), method.get_summary_length(layout))
    summary = get_namespace(state.failure_codes).empty(shape, np.float32)
    with state.open_scans(layout) as scans:
        method.compute_summary(scans, layout, summary)
    return {"summary": summary, "failure_code": state.failure_codes}


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def normalize_partition(
    layers: RowArrays, layout: PlatformLayout, config: NormalizationConfig, target: np.ndarray
) -> RowArrays:
    """Return the betas and summaries. Each row depends only on its own inputs and `target`.

    `layers` contains `config.readable_layers` and `background`. Without `rule`, its `flags` must
    be those of `config.detection`.
    """
    state = _apply_within_array_steps(layers, layout, config, read_only=False)
    design = layout.design
    xp, is_masked = get_namespace(state.failure_codes), state.is_masked
    if config.between_array_step:
        method: BetweenArrayMethod = STEPS[config.between_array_step].load()
        with state.open_scans(layout) as scans:
            method.correct_signals(scans, layout, target)
    if state.beta is not None:
        beta = state.beta
    elif config.signal_steps:
        meth, unmeth = state.layers["meth"], state.layers["unmeth"]
        if config.beta_offset:
            unmeth += np.float32(config.beta_offset)
        beta = compute_beta_values(meth, unmeth)
    else:
        beta = xp.clip(layers["beta_raw"], 0, 1)
    state.record_failure(FailureCode.ALL_MASKED, find_empty_rows(beta, is_masked))
    if "bmiq" in config.steps and len(design.type2.columns):
        is_ignored = is_masked if state.bmiq_ignored is None else state.bmiq_ignored
        type1_failed, type2_failed = apply_bmiq(beta, is_ignored, design, state.skips_bmiq)
        state.record_failure(FailureCode.NO_TYPE1_FIT, type1_failed)
        state.record_failure(FailureCode.NO_TYPE2_FIT, type2_failed)
    if state.affine and config.reads_switched_probes and "oob_meth" in layers:
        # After BMIQ's fit, which then equals that of the array's signal table.
        state.affine.write_switched_betas(beta, state.layers, is_masked)
    beta[:, design.unknown] = np.nan
    mask_betas(
        beta, is_masked if config.mask else xp.zeros_like(is_masked), state.failure_codes > 0
    )
    return state.results | {
        "beta": beta,
        "failure_code": state.failure_codes,
        "masked": count_true(is_masked),
    }


def get_summary_names(config: NormalizationConfig) -> list[str]:
    with_gmqn = "gmqn" in config.steps
    return [name for name in NORMALIZATION_COLUMNS if with_gmqn or name not in GMQN_COLUMNS]


def summarize_results(results: RowArrays) -> dict[str, np.ndarray]:
    """Return the columns of `get_summary_names`, on the host."""
    failure_codes = to_host(results["failure_code"])
    summary = {
        "status": np.where(failure_codes == 0, OK, FAILED).astype(object),
        "reason": np.array([failure.value for failure in FailureCode], object)[failure_codes],
        "undetected": to_host(results["masked"]).astype(np.float64),
    }
    if "map" in results:
        map_names = np.array(gmqn.MAP_NAMES, object)[to_host(results["map"])]
        summary["map"] = np.where(failure_codes == 0, map_names, "")
        for colour in COLOURS:
            fits = to_host(results[colour])
            summary |= {f"{colour}_{name}": fits[:, k] for k, name in enumerate(MIXTURE_PARAMETERS)}
    return summary
