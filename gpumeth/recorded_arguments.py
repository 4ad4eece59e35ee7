"""The commands that a corrected layer records, and the arguments that a later call inherits."""

import shlex
from typing import Any

from gpumeth.arguments import (
    as_list,
    as_path,
    format_cli_flags,
    format_missing_values,
    get_selection_options,
    is_path,
)
from gpumeth.errors import GpumethError
from gpumeth.io.masks.exclusion import is_file_value, split_exclusion_values
from gpumeth.methods.batch_correction import METHODS
from gpumeth.registry import Arguments
from gpumeth.utils.filesystem import PathLike
from gpumeth.utils.messages import get_logger

log = get_logger(__name__)

NONE = "none"  # as the value of one of `RESETTABLE_OPTIONS`, it restores the default
RESETTABLE_OPTIONS = (
    "layer",
    "where",
    "probes",
    "exclude_probes",
    "annotation",
    "protect_probes",
    "reference",
)
_FILE_OPTIONS = ("protect_probes", "factors", "save", "apply", "annotation", "probes")
_INHERITED_BY_APPLY = ("layer", "probes", "exclude_probes")
METHOD_DEFAULTS = {"method": METHODS.default_method} | METHODS.defaults
_BOOLEAN_FLAGS = {
    format_cli_flags({name: not default})[0]: (name, not default)
    for name, default in (METHODS.defaults | {"include_failed": False}).items()
    if isinstance(default, bool)
}
_IN_MEMORY = "FILE"  # what `format_cli_flags` records for data that came from no file
_COMMAND_PREFIX = ["gpumeth", "correct", "STORE"]


def _resolve_paths(exclusion: PathLike) -> list[PathLike]:
    """Return one value of `exclude_probes`, split so that each file in it has an absolute path."""
    parts = list(split_exclusion_values([exclusion]))
    if not any(map(is_file_value, parts)):
        return [exclusion]
    return [as_path(part).absolute() if is_file_value(part) else part for part in parts]


def select_nondefault_options(arguments: Arguments) -> dict[str, Any]:
    """Return the method and its options, where `arguments` differ from the defaults."""
    return {
        name: arguments[name]
        for name, default in METHOD_DEFAULTS.items()
        if arguments.get(name, default) != default
    }


def format_commands(arguments: dict[str, Any]) -> dict[str, str]:
    """Return the commands that rebuild and complete a layer, from any working directory."""
    arguments = arguments | {
        name: as_path(arguments[name]).absolute()
        for name in _FILE_OPTIONS
        if is_path(arguments.get(name))
    }
    arguments["exclude_probes"] = [
        part for value in as_list(arguments.get("exclude_probes")) for part in _resolve_paths(value)
    ]
    explicit = select_nondefault_options(arguments)
    explicit |= {
        name: arguments.get(name) for name in ("protect_probes", "factors", "save", "apply")
    }
    explicit["missing_values"] = format_missing_values(arguments.get("missing_values"))
    selection = get_selection_options(arguments, "annotation")
    layers = {name: arguments[name] for name in ("layer", "out")}
    flags = {"command": explicit | selection | layers | {"overwrite": True}}
    if model_path := explicit["apply"] or explicit["save"]:
        # Later batches must omit the same probes, which the model would leave uncorrected.
        probes = {name: selection[name] for name in ("probes", "exclude_probes")}
        flags["completing_command"] = {"apply": model_path} | probes | layers
    return {
        key: shlex.join([*_COMMAND_PREFIX, *format_cli_flags(values)])
        for key, values in flags.items()
    }


def parse_recorded_arguments(provenance: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with which a layer was made, apart from its outputs."""
    tokens = iter(shlex.split(provenance["command"])[len(_COMMAND_PREFIX) :])
    arguments: dict[str, Any] = {}
    for flag in tokens:
        name = flag.removeprefix("--").replace("-", "_")
        if flag in _BOOLEAN_FLAGS:
            arguments.update([_BOOLEAN_FLAGS[flag]])
        elif name != "overwrite":
            value = next(tokens)
            arguments[name] = [*as_list(arguments[name]), value] if name in arguments else value
    if "apply" not in arguments:
        options = provenance["options"].items()
        arguments |= {n: v for n, v in options if n in arguments and isinstance(v, int | float)}
        arguments["method"] = provenance["method"]
    return {name: value for name, value in arguments.items() if name not in ("save", "out")}


def _select_inherited(recorded: dict[str, Any], explicit: dict[str, Any]) -> dict[str, Any]:
    """Return the `recorded` arguments that still apply together with the `explicit` ones."""
    if "apply" in explicit:
        return {name: recorded[name] for name in _INHERITED_BY_APPLY if name in recorded}
    inapplicable = {"apply"} if explicit.keys() & {*METHOD_DEFAULTS, "factors"} else set()
    method = explicit.get("method", recorded.get("method", METHODS.default_method))
    inapplicable |= {name for name in recorded if not METHODS.accepts_option(method, name)}
    if explicit.get("protect") is False:
        inapplicable.add("protect_probes")
    return {name: value for name, value in recorded.items() if name not in inapplicable}


def resolve_arguments(
    arguments: dict[str, Any], name: str, provenance: dict[str, Any] | None
) -> dict[str, Any]:
    """Return the `arguments` that are set, and for the others those of the layer `name`."""
    explicit = {key: value for key, value in arguments.items() if value is not None}
    recorded = parse_recorded_arguments(provenance) if provenance else {}
    inherited = {
        k: v for k, v in _select_inherited(recorded, explicit).items() if k not in explicit
    }
    for key, value in inherited.items():
        if value == _IN_MEMORY and key in (*_FILE_OPTIONS, "exclude_probes"):
            raise GpumethError(
                f"Layer {name} was made with `{key}` in memory. Pass it again, or {NONE!r}."
            )
    descriptions = [f"{k} = {v!r}" for k, v in inherited.items() if k not in ("method", "layer")]
    if descriptions:
        log.info(f"Keeping these options of layer {name}: {', '.join(descriptions)}.")
    merged = inherited | explicit
    return {key: value for key, value in merged.items() if not _is_reset(key, value)}


def _is_reset(name: str, value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    is_single_string = len(values) == 1 and is_path(values[0])
    return name in RESETTABLE_OPTIONS and is_single_string and str(values[0]) == NONE
