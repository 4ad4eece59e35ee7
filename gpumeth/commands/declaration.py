"""`@command`, which turns one annotated function into a public function and a subcommand."""

import functools
import inspect
import os
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar

from gpumeth.engine.context import get_summary_path, step
from gpumeth.engine.file_arguments import check_file_arguments
from gpumeth.option_spelling import convert_flags
from gpumeth.registry import (
    REQUIRED,
    Arguments,
    CommandSpec,
    Parameter,
    PipelineStep,
    get_item_type,
    iter_group_parameters,
    list_union_members,
    read_parameters,
    register_command,
)
from gpumeth.utils.messages import rewrite_messages

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_RETURNS_HEADING = "\n\nReturns\n-------"


def describe_type(annotation: Any) -> str:
    """Return a type in the notation of NumPy docstrings, such as `str or list of str`."""
    names = []
    for member in list_union_members(annotation):
        if item_type := get_item_type(member):
            names.append("list" if item_type is not str else "list of str")
        elif typing.get_origin(member) is os.PathLike:
            names.append("path")
        elif member is not type(None):
            names.append("object" if member is Any else member.__name__)
    return " or ".join(name for name in names if name != "str" or "path" not in names)


def _format_parameters(parameters: Iterable[Parameter]) -> str:
    lines = ["Parameters", "----------"]
    for parameter in parameters:
        default = parameter.default
        suffix = ", optional" if default in (None, ()) else f", default {default!r}"
        suffix = "" if default is REQUIRED else suffix
        lines.append(f"{parameter.name} : {describe_type(parameter.type)}{suffix}")
        lines.append(f"    {parameter.help}")
    return "\n".join(lines)


def _create_signature(
    function: Callable[..., Any], parameters: Mapping[str, Parameter]
) -> inspect.Signature:
    signature_parameters = []
    for name, parameter in parameters.items():
        kind = (
            inspect.Parameter.POSITIONAL_OR_KEYWORD
            if parameter.is_positional
            else inspect.Parameter.KEYWORD_ONLY
        )
        signature_parameters.append(
            inspect.Parameter(name, kind, default=parameter.default, annotation=parameter.type)
        )
    return inspect.signature(function).replace(parameters=signature_parameters)


def command(
    name: str,
    order: int,
    *,
    summarize: Callable[[Any, Arguments], int | None] | None = None,
    run_cli: Callable[[Arguments], int | None] | None = None,
    cli_options: Any = None,
    has_subcommand: bool = True,
    pipeline_step: PipelineStep | None = None,
    store_options: Collection[str] = (),
    memory_options: Collection[str] = (),
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Register a function whose parameters are annotated with an `Option`.

    The command line calls it, and then `summarize` with the result and all arguments, to print and
    to return any exit status. `run_cli` replaces both. `cli_options` is a TypedDict of options that
    only the command line has. The docstring before its `Returns` section is also the help text.
    """

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        parameters = read_parameters(function)
        positional_names = [p.name for p in parameters.values() if p.is_positional]
        cli_only_parameters = (
            {p.name: p for p in iter_group_parameters(cli_options)} if cli_options else {}
        )
        cli_parameters = {n: p for n, p in parameters.items() if not p.option.is_python_only}
        docstring = inspect.cleandoc(function.__doc__ or "")
        description, heading, returns_section = docstring.partition(_RETURNS_HEADING)

        @functools.wraps(function)
        def validate_and_call(*args: Any, **kwargs: Any) -> Result:
            positional = dict(zip(positional_names, args, strict=False))
            with rewrite_messages(lambda text: convert_flags(text, spec, positional | kwargs)):
                arguments = spec.validate(positional | kwargs)
                spec.check_source_options(arguments)
                check_file_arguments(spec, arguments, get_summary_path())
                values = [*(arguments[key] for key in positional), *args[len(positional) :]]
                keywords = {
                    k: v for k, v in arguments.items() if k not in positional or k in kwargs
                }
                return function(*values, **keywords)

        def call_and_summarize(arguments: Arguments) -> int | None:
            result = spec.function(
                **{k: v for k, v in arguments.items() if k not in cli_only_parameters}
            )
            defaults = {key: parameter.default for key, parameter in spec.cli_parameters.items()}
            return summarize(result, {**defaults, **arguments}) if summarize else None

        public_function: Any = step(validate_and_call)
        public_function.__signature__ = _create_signature(function, parameters)
        parameters_section = f"\n\n{_format_parameters(parameters.values())}" if parameters else ""
        public_function.__doc__ = description + parameters_section + heading + returns_section
        spec = CommandSpec(
            name,
            order,
            public_function,
            description,
            parameters,
            cli_parameters | cli_only_parameters,
            (run_cli or call_and_summarize) if has_subcommand else None,
            pipeline_step,
            store_options,
            memory_options,
        )
        register_command(spec)
        return public_function

    return decorate
