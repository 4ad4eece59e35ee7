"""The Typer application, built from the declarations of the commands."""

import inspect
import os
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypedDict

import typer

from gpumeth.cli.run_log import record_run
from gpumeth.options import RESOURCE_OPTIONS, Option
from gpumeth.registry import (
    REQUIRED,
    Arguments,
    CommandSpec,
    Parameter,
    get_item_type,
    iter_group_parameters,
    list_commands,
    list_union_members,
)
from gpumeth.utils.messages import rewrite_messages

_GROUP_HELP = {
    "jobs": "Run a pipeline file as a job array.",
    "manifest": "Install and list array manifests and probe annotation.",
    "reference": "Fit reference distributions for GMQN normalization.",
}


class LogOptions(TypedDict, total=False):
    """The logging options of every command that takes `EngineOptions`."""

    log_format: Annotated[
        str, Option("The format of the log.", choices=("text", "json"), default="text")
    ]
    summary: Annotated[str | None, Option("Write each step's time, throughput and memory as JSON.")]


def list_cli_parameters(spec: CommandSpec) -> list[Parameter]:
    has_resources = set(RESOURCE_OPTIONS) <= spec.parameters.keys()
    return [
        *spec.cli_parameters.values(),
        *(iter_group_parameters(LogOptions) if has_resources else ()),
    ]


def is_repeatable(parameter: Parameter) -> bool:
    takes_one_file = parameter.input_file and parameter.input_file.accepts_ids
    return any(map(get_item_type, list_union_members(parameter.type))) and not takes_one_file


def _get_cli_type(parameter: Parameter) -> Any:
    """Return the type for Typer. Paths are strings, because `Path` would corrupt a URL."""
    if is_repeatable(parameter):
        return list[str]
    members = list_union_members(parameter.type)
    return next((candidate for candidate in (str, float, int, bool) if candidate in members), str)


def get_metavar(parameter: Parameter) -> str | None:
    origins: list[Any] = list(map(typing.get_origin, list_union_members(parameter.type)))
    if parameter.output_file or os.PathLike in origins:
        return "PATH"
    return {int: "N", float: "X", bool: None}.get(_get_cli_type(parameter), "TEXT")


def format_flags(parameter: Parameter) -> str:
    """Return an option's flag, with its negation after a slash unless it is off by default."""
    flag = parameter.option.flag or parameter.flag
    is_negatable = _get_cli_type(parameter) is bool and parameter.default is not False
    return f"{flag}/--no-{flag[2:]}" if is_negatable and "/" not in flag else flag


def _create_cli_parameter(parameter: Parameter) -> inspect.Parameter:
    # Typer's declaration is the default value, because 500 `Annotated` types would slow startup.
    cli_type, flags = _get_cli_type(parameter), format_flags(parameter)
    default = None if parameter.default == () else parameter.default
    if default is REQUIRED or parameter.option.is_required_by_cli:
        default = ...
    if flags.startswith("-"):
        help_text = f"{parameter.help} Repeatable." if is_repeatable(parameter) else parameter.help
        info = typer.Option(default, flags, help=help_text, metavar=get_metavar(parameter))
    else:
        info = typer.Argument(default, metavar=flags, help=parameter.help)
    annotation = cli_type | None if default is None else cli_type
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(parameter.name, kind, default=info, annotation=annotation)


def _create_callback(
    spec: CommandSpec, run_cli: Callable[[Arguments], int | None]
) -> Callable[..., None]:
    parameters = {parameter.name: parameter for parameter in list_cli_parameters(spec)}

    def run_command(**values: Any) -> None:
        log_format, summary = values.pop("log_format", None), values.pop("summary", None)
        # Omit defaults, so that a pipeline file or an existing layer can supply those options.
        arguments = {
            name: value
            for name, value in values.items()
            if value not in (None, [], parameters[name].default)
        }
        if log_format:
            log_format = parameters["log_format"].validate(log_format)
        summary_path = Path(summary) if summary else None
        with record_run(summary_path, as_json=log_format == "json"), rewrite_messages(str):
            status = run_cli(arguments)
        if status:
            raise typer.Exit(status)

    cli_parameters = list(map(_create_cli_parameter, parameters.values()))
    run_command.__signature__ = inspect.Signature(cli_parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {p.name: p.annotation for p in cli_parameters}
    return run_command


def add_commands(app: typer.Typer) -> None:
    groups = {"": app}
    for spec in list_commands():
        if not spec.run_cli:
            continue
        group, _, name = spec.name.rpartition(" ")
        if group not in groups:
            groups[group] = typer.Typer(help=_GROUP_HELP[group], no_args_is_help=True)
            app.add_typer(groups[group], name=group)
        groups[group].command(name, help=spec.description)(_create_callback(spec, spec.run_cli))
