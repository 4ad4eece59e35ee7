"""The inputs that each step requires, and the methods that the data support."""

from collections.abc import Collection

from gpumeth.errors import GpumethError
from gpumeth.methods.normalization import CONTROL_LAYERS, OUT_OF_BAND_LAYERS
from gpumeth.methods.normalization.config import METHODS, NormalizationConfig
from gpumeth.methods.normalization.platform_layout import PlatformLayout

_SIGNALS = "methylated and unmethylated signals"
_OUT_OF_BAND = "out-of-band signals (from IDAT files)"
_CONTROLS = "control probes (from IDAT files, with a manifest that gives their types)"
_CPG_COUNTS = "CpG counts (from a manifest with probe sequences)"
_BOTH_TYPES = "probes of both types"


def _find_missing_inputs(
    config: NormalizationConfig, layers: Collection[str], layout: PlatformLayout
) -> list[str]:
    specs, required_layers, design = config.step_specs, config.input_layers, layout.design

    def is_layer_missing(name: str) -> bool:
        return name in required_layers and name not in layers

    has_untyped_controls = False
    if CONTROL_LAYERS[0] in required_layers:
        has_untyped_controls = not all(map(len, layout.normalization_controls))
    if any(spec.requires_negative_controls for spec in specs):
        has_untyped_controls |= not len(layout.negative_controls)
    requires_both_types = any(spec.requires_both_types for spec in specs) or config.steps == [
        "bmiq"
    ]
    has_both_types = len(design.type1.columns) > 0 and len(design.type2.columns) > 0
    missing_by_input = {
        _SIGNALS: is_layer_missing("meth"),
        _OUT_OF_BAND: is_layer_missing(OUT_OF_BAND_LAYERS[0]),
        _CONTROLS: is_layer_missing(CONTROL_LAYERS[0]) or has_untyped_controls,
        _CPG_COUNTS: any(spec.requires_cpg_counts for spec in specs) and layout.cpg_counts is None,
        _BOTH_TYPES: requires_both_types and not has_both_types,
    }
    return [description for description, is_missing in missing_by_input.items() if is_missing]


def check_requirements(
    config: NormalizationConfig, layers: Collection[str], layout: PlatformLayout, source: object
) -> None:
    """Raise `GpumethError` if an input is missing. `layers` are those of any sample in `source`."""
    if config.method == "bmiq":
        if not len(layout.design.type2.columns):
            raise GpumethError("BMIQ corrects type II probes, and this array has none. Use gmqn.")
    elif missing_inputs := _find_missing_inputs(config, layers, layout):
        supported_methods = [
            name
            for name in METHODS
            if not _find_missing_inputs(NormalizationConfig(name), layers, layout)
        ]
        raise GpumethError(
            f"--method {config.method} needs inputs that are missing from {source}: "
            f"{'; '.join(missing_inputs)}. "
            f"These methods would work: {', '.join(supported_methods)}."
        )
