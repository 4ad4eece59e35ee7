"""The configuration of a normalization. Validating it loads no kernels."""

import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

from gpumeth.errors import GpumethError, validate_choice
from gpumeth.methods.normalization import (
    AFFINE,
    DEFAULT_METHOD,
    DETECTION_OPTIONS,
    DISTRIBUTION_STAGE,
    MAP_OPTIONS,
    MONOTONE,
    OUT_OF_BAND_LAYERS,
    POOBAH,
    PUBLISHED,
    STEP_ORDER,
    STEPS,
    TOTAL,
    StepOptions,
    StepSpec,
)
from gpumeth.methods.normalization.reference import (
    BUILT_IN_NAME,
    BUILT_IN_REFERENCE,
    Reference,
    load_reference,
)
from gpumeth.registry import Arguments
from gpumeth.utils.filesystem import PathLike

# The published methods. Any other combination of at most one step from each stage works too.
METHODS = (
    *(DEFAULT_METHOD, "gmqn", "bmiq", "gmqn+swan", "raw", "illumina", "noob", "noob+swan"),
    *("noob+bmiq", "noob+dasen", "swan", "enmix", "enmix+quantile", "dasen", "quantile", "funnorm"),
)
DETECTION_LAYERS = ("meth", "unmeth", *OUT_OF_BAND_LAYERS)


@dataclass(frozen=True)
class NormalizationConfig:
    method: str = DEFAULT_METHOD
    map: str = AFFINE
    reference: Reference = BUILT_IN_REFERENCE
    mask: bool = True
    detection: str = TOTAL
    step_values: tuple[tuple[str, Any], ...] = ()  # the values of `StepOptions`

    @classmethod
    def from_options(cls, options: Arguments) -> "NormalizationConfig":
        """Return the configuration, omitting the options of steps that it does not include."""
        config = cls(**{name: options[name] for name in options if name not in STEPS.defaults})
        step_values = tuple(
            (name, options.get(name, default))
            for name, default in STEPS.defaults.items()
            if any(name in spec.options for spec in config.step_specs)
        )
        return replace(config, step_values=step_values)

    @property
    def gmqn_map(self) -> str | None:
        return self.map if "gmqn" in self.steps else None

    @property
    def steps(self) -> list[str]:
        steps = self.method.split("+")
        return [*filter(None, [STEPS[steps[0]].default_predecessor]), *steps]

    @property
    def step_specs(self) -> list[StepSpec]:
        return [STEPS[step] for step in self.steps]

    @property
    def signal_steps(self) -> list[str]:
        return [step for step in self.steps if STEPS[step].changes_signals]

    @property
    def between_array_step(self) -> str | None:
        """The step that requires a target. It is the last one that changes the signals."""
        return next((step for step in self.steps if STEPS[step].requires_target), None)

    @property
    def reads_switched_probes(self) -> bool:
        """Whether type I probes with a switched channel get a beta instead of being masked."""
        return self.map == AFFINE and self.signal_steps == ["gmqn"]

    @property
    def beta_offset(self) -> int:
        return max(spec.beta_offset for spec in self.step_specs)

    @property
    def input_layers(self) -> list[str]:
        """The layers that a sample must have."""
        if not self.signal_steps:
            return ["beta_raw", "flags"]
        layers = [layer for spec in self.step_specs for layer in spec.required_layers]
        return list(dict.fromkeys(["meth", "unmeth", "flags", *layers]))

    @property
    def readable_layers(self) -> list[str]:
        """`input_layers`, and the optional layers that are read if present."""
        optional = [layer for spec in self.step_specs for layer in spec.optional_layers]
        out_of_band = OUT_OF_BAND_LAYERS if self.reads_switched_probes else ()
        return list(dict.fromkeys([*self.input_layers, *optional, *out_of_band]))

    def get_effective_options(self) -> dict[str, Any]:
        """Return the options that affect the values, by field name."""
        unused = {PUBLISHED: ("detection",), None: ("map", "reference")}.get(self.gmqn_map, ())
        options = {n: v for n, v in vars(self).items() if n not in (*unused, "step_values")}
        return options | dict(self.step_values)

    def to_json(self) -> dict[str, Any]:
        """Return the entries of a layer's provenance."""
        options = {
            "map": self.map,
            "reference": self.reference.to_json(),
            "mask": self.mask,
            "detection": self.detection,
            **dict(self.step_values),
        }
        return {"method": self.method, "options": options}

    @classmethod
    def from_json(cls, provenance: dict[str, Any]) -> "NormalizationConfig":
        options = {"detection": POOBAH} | provenance["options"]  # the only rule before version 0.5
        options["reference"] = Reference.from_json(options["reference"])
        names = options.keys() & {"map", "reference", "mask", "detection", *STEPS.defaults}
        return cls.from_options({"method": provenance["method"]} | {n: options[n] for n in names})


@dataclass(frozen=True)
class NormalizationRequest:
    """The `NormalizationConfig` fields that the caller specified. False if there are none."""

    values: dict[str, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.values)

    def resolve_config(self, existing: NormalizationConfig | None = None) -> NormalizationConfig:
        """Return the configuration with `self.values`, and all other options from `existing`."""
        inherited = existing.get_effective_options() if existing else {}
        config = NormalizationConfig.from_options(inherited | self.values)
        for name in (self.values.keys() & STEPS.defaults) - dict(config.step_values).keys():
            raise GpumethError(
                f"{STEPS.parameters[name].flag} does not apply to {config.method}, only to "
                f"{', '.join(STEPS.list_methods(name))}."
            )
        if not config.gmqn_map:
            config = self._drop_inherited_gmqn_options(config)
        elif config.map == PUBLISHED:
            if "detection" in self.values:
                raise GpumethError("--map published has its own detection rule. Omit --detection.")
            config = replace(config, detection=TOTAL)
        if existing and config.get_effective_options() == inherited:
            return existing
        return config

    def _drop_inherited_gmqn_options(self, config: NormalizationConfig) -> NormalizationConfig:
        requested = NormalizationConfig.from_options(self.values)
        is_map_only = "map" in self.values and "method" not in self.values
        if requested.map == PUBLISHED or is_map_only or "reference" in self.values:
            raise GpumethError(
                "--map and --reference apply only to GMQN, so --method must include gmqn. "
                f"It is {config.method}."
            )
        return replace(config, map=requested.map, reference=BUILT_IN_REFERENCE)


def format_differences(existing: NormalizationConfig, requested: NormalizationConfig) -> str:
    """Return the options of `existing` that `requested` changes, as command-line flags."""
    old, new = existing.get_effective_options(), requested.get_effective_options()
    is_built_in = existing.reference == BUILT_IN_REFERENCE
    descriptions = {
        "mask": "--mask" if existing.mask else "--no-mask",
        "reference": "the built-in reference" if is_built_in else "another reference",
    }
    return " and ".join(
        descriptions.get(name, f"--{name} {value}")
        for name, value in old.items()
        if new.get(name, value) != value
    )


def format_rebuild_hint(store: object, layer: str, config: NormalizationConfig) -> str:
    """Return the hint to rebuild a monotone-map layer with the default map; "" for other maps."""
    if config.gmqn_map != MONOTONE:
        return ""
    flags = ["--out", layer, "--overwrite", "--detection", TOTAL, "--map", AFFINE]
    command = shlex.join(["gpumeth", "normalize", str(store), *flags])
    return (
        f"Layer {layer} uses the {MONOTONE} map, whose M-values are noisier than those of the "
        f"default. `{command}` rebuilds it, which changes the values of every sample."
    )


def _parse_method(method: str) -> str:
    steps = [
        validate_choice("--method", step, STEPS) for step in "".join(method.split()).split("+")
    ]
    stages = [STEPS[step].stage for step in steps]
    if stages != sorted(set(stages)):
        raise GpumethError(f"--method cannot be {method}. Join at most one of each: {STEP_ORDER}.")
    if STEPS[steps[0]].requires_target and DISTRIBUTION_STAGE in stages[1:]:
        raise GpumethError(f"--method cannot be {method}: only bmiq can follow {steps[0]}.")
    return "+".join(steps)


def parse_normalization_config(
    method: str | None = None,
    map: str | None = None,
    reference: Reference | PathLike | None = None,
    mask: bool | None = None,
    detection: str | None = None,
    **step_options: Unpack[StepOptions],
) -> NormalizationRequest:
    values: dict[str, Any] = {}
    if method is not None:
        values["method"] = _parse_method(method or DEFAULT_METHOD)
    if map is not None:
        values["map"] = validate_choice("--map", map, MAP_OPTIONS)
    if str(reference) == BUILT_IN_NAME:
        values["reference"] = BUILT_IN_REFERENCE
    elif reference is not None:
        values["reference"] = (
            reference if isinstance(reference, Reference) else load_reference(Path(reference))
        )
    if mask is not None:
        values["mask"] = mask is not False
    if detection is not None:
        values["detection"] = validate_choice("--detection", detection, DETECTION_OPTIONS)
    # Reject contradictory options before a store is opened.
    NormalizationRequest(values).resolve_config()
    return NormalizationRequest(values | {n: v for n, v in step_options.items() if v is not None})
