"""Generate the command and API reference pages: python docs/make_reference.py"""

import inspect
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import gpumeth
from gpumeth import figures
from gpumeth.cli.builder import (
    LogOptions,
    format_flags,
    get_metavar,
    is_repeatable,
    list_cli_parameters,
)
from gpumeth.commands.declaration import describe_type
from gpumeth.options import EngineOptions
from gpumeth.registry import REQUIRED, CommandSpec, Parameter, iter_group_parameters, list_commands

_NOTICE = "<!-- Written by docs/make_reference.py. Change the code, and run that. -->"
_RESOURCE_PARAMETERS = list(iter_group_parameters(EngineOptions))
_SHARED_PARAMETERS = [*_RESOURCE_PARAMETERS, *iter_group_parameters(LogOptions)]


def _format_table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    escaped = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in escaped)


def _format_links(names: list[str]) -> str:
    return ", ".join(f"[`{name}`](#{name.lower().replace(' ', '-')})" for name in names)


def _format_usage(parameter: Parameter) -> str:
    if not parameter.flag.startswith("-"):
        return f"{parameter.flag}…" if is_repeatable(parameter) else parameter.flag
    flags = format_flags(parameter).replace("/", ", ")
    return " ".join(filter(None, [flags, get_metavar(parameter)]))


def _is_required_by_cli(parameter: Parameter) -> bool:
    return parameter.default is REQUIRED or parameter.option.is_required_by_cli


def _format_default(parameter: Parameter) -> str:
    if parameter.default is REQUIRED:
        return "required"
    is_empty = parameter.default is False or parameter.default in (None, "", ())
    return "" if is_empty else f"`{parameter.default}`"


def _format_options(parameters: Iterable[Parameter]) -> str:
    rows = [
        (
            f"`{_format_usage(parameter)}`",
            "required" if _is_required_by_cli(parameter) else _format_default(parameter),
            f"{parameter.help} Repeatable." if is_repeatable(parameter) else parameter.help,
        )
        for parameter in parameters
    ]
    return _format_table(("option", "default", "meaning"), rows)


def _describe_command(spec: CommandSpec) -> Iterator[str]:
    parameters = list_cli_parameters(spec)
    specific_parameters = [p for p in parameters if p not in _SHARED_PARAMETERS]
    usage = [
        _format_usage(p) if _is_required_by_cli(p) else f"[{_format_usage(p)}]"
        for p in specific_parameters
        if _is_required_by_cli(p) or p.is_positional
    ]
    yield f"## {spec.name}"
    yield f"`{' '.join(['gpumeth', spec.name, *usage])}`"
    yield spec.description
    if specific_parameters:
        yield _format_options(specific_parameters)
    if len(specific_parameters) < len(parameters):
        yield "It also takes the [shared options](#shared-options)."


def iter_command_reference() -> Iterator[str]:
    commands = [spec for spec in list_commands() if spec.run_cli]
    yield "# Command reference"
    yield _NOTICE
    yield "[Exit statuses and output files](conventions.md) are the same for all commands."
    yield _format_links([spec.name for spec in commands])
    yield "## Shared options"
    yield "See [resources](conventions.md#resources) and [schedulers](../guide/distributed.md)."
    yield _format_options(_SHARED_PARAMETERS)
    for spec in commands:
        yield from _describe_command(spec)


def _format_keywords(parameters: Iterable[Parameter]) -> str:
    rows = [(f"`{p.name}`", describe_type(p.type), _format_default(p), p.help) for p in parameters]
    return _format_table(("parameter", "type", "default", "meaning"), rows)


def _split_docstring(function: object) -> tuple[str, dict[str, str]]:
    """Return the description of a NumPy-style docstring, and its sections by heading."""
    description, *parts = re.split(r"\n\n(\w+)\n-+\n", inspect.getdoc(function))
    return description, dict(zip(parts[::2], parts[1::2], strict=True))


def _format_returns(function: object) -> str:
    result_type, _, description = _split_docstring(function)[1]["Returns"].partition("\n")
    return f"**Returns {result_type}.** {textwrap.dedent(description)}"


def _describe_unregistered_function(name: str, function: Callable[..., object]) -> Iterator[str]:
    description, sections = _split_docstring(function)
    entries = re.findall(r"(\w+) : (.+)((?:\n +.+)+)", sections["Parameters"])
    rows = [(f"`{key}`", type_name, " ".join(text.split())) for key, type_name, text in entries]
    yield f"`{name}({', '.join(inspect.signature(function).parameters)})`"
    yield description
    yield _format_table(("parameter", "type", "meaning"), rows)
    yield _format_returns(function)


def _describe_function(spec: CommandSpec) -> Iterator[str]:
    specific_parameters = [p for p in spec.parameters.values() if p not in _RESOURCE_PARAMETERS]
    argument_names = [p.name for p in specific_parameters if p.is_positional]
    if len(argument_names) < len(spec.parameters):
        argument_names.append("*, …")
    yield f"`{spec.function.__name__}({', '.join(argument_names)})`"
    yield spec.description
    if specific_parameters:
        yield _format_keywords(specific_parameters)
    if len(specific_parameters) < len(spec.parameters):
        yield "It also takes the [resources](#resources)."
    yield _format_returns(spec.function)


def iter_api_reference() -> Iterator[str]:
    members = {name: getattr(gpumeth, name) for name in gpumeth.__all__}
    functions = {name: member for name, member in members.items() if inspect.isfunction(member)}
    specs = {spec.function: spec for spec in list_commands()}
    yield "# API reference"
    yield _NOTICE
    yield "[Python](../guide/python.md) has examples."
    yield _format_links(list(functions))
    yield "## Functions"
    for name, function in functions.items():
        yield f"### {name}"
        if function in specs:
            yield from _describe_function(specs[function])
        else:
            yield from _describe_unregistered_function(name, function)
    yield "## Resources"
    yield inspect.getdoc(EngineOptions)
    yield _format_keywords(_RESOURCE_PARAMETERS)
    yield "## Figures"
    yield "`gpumeth.figures` draws [the report's figures](../guide/report.md) with matplotlib."
    figure_rows = [
        (f"`{name}`", " ".join(_split_docstring(getattr(figures, name))[0].split()))
        for name in figures.__all__
    ]
    yield _format_table(("function", "description"), figure_rows)
    yield "## GpumethError"
    yield inspect.getdoc(gpumeth.GpumethError)


def render_pages() -> dict[Path, str]:
    sections = {
        "command-reference.md": iter_command_reference(),
        "api-reference.md": iter_api_reference(),
    }
    directory = Path(__file__).with_name("reference")
    return {directory / name: "\n\n".join(sections[name]) + "\n" for name in sections}


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text, "utf-8")
