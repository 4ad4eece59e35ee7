"""The declarations of commands and methods, from which the CLI, pipelines and references derive.

`--help` loads this module, so it imports no numerical library.
"""

import difflib
import inspect
import math
import os
import pkgutil
import types
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar, cast

from gpumeth.errors import GpumethError, format_list, validate_choice
from gpumeth.options import RESOURCE_OPTIONS, InputFile, Option, OutputFile

Arguments: TypeAlias = Mapping[str, Any]
Metadata = TypeVar("Metadata")
Spec = TypeVar("Spec", bound="MethodSpec")
Group = TypeVar("Group")

REQUIRED: Any = inspect.Parameter.empty


def list_union_members(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def get_item_type(annotation: Any) -> Any:
    """Return `X` for `Sequence[X]` or `Iterable[X]`, and None for any other type."""
    is_collection = getattr(typing.get_origin(annotation), "__module__", "") == "collections.abc"
    return typing.get_args(annotation)[0] if is_collection else None


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}" if len(name) > 1 else f"-{name}"


def _expand_home(value: Any) -> Any:
    """Expand a leading `~` in a path, or in each path of a list."""
    if isinstance(value, list | tuple):
        return type(value)(map(_expand_home, value))
    if isinstance(value, str | Path) and str(value).startswith("~"):
        return type(value)(os.path.expanduser(value))  # noqa: PTH111 - no error for an unknown user
    return value


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Any
    default: Any
    is_positional: bool
    option: Option
    input_file: InputFile | None
    output_file: OutputFile | None
    method_names: Sequence[str] = ()  # the methods that accept it, unless all do

    @classmethod
    def from_annotation(
        cls, name: str, annotation: Any, default: Any, *, is_positional: bool = False
    ) -> "Parameter":
        def find_metadata(metadata_type: type[Metadata]) -> Metadata | None:
            return next((m for m in annotation.__metadata__ if isinstance(m, metadata_type)), None)

        option = find_metadata(Option)
        assert option, f"{name} needs an Option in its annotation"
        default = option.default if default is None else default
        files = find_metadata(InputFile), find_metadata(OutputFile)
        return cls(name, annotation.__origin__, default, is_positional, option, *files)

    @property
    def flag(self) -> str:
        """The spelling on the command line."""
        if self.option.flag:
            return self.option.flag.partition("/")[0]
        if self.is_positional:
            return self.name.upper()
        return format_flag(self.name)

    @property
    def help(self) -> str:
        option, sentences = self.option, [self.option.help]
        if option.choices:
            sentences.append(f"One of: {', '.join(option.choices)}.")
        if (default := option.effective_default) is not None:
            text = ("yes" if default else "no") if isinstance(default, bool) else default
            sentences.append(f"Default: {text}.")
        if self.method_names:
            sentences.append(f"Only for {', '.join(self.method_names)}.")
        return " ".join(sentences)

    def _check_range(self, value: Any) -> None:
        minimum, interval = self.option.minimum, self.option.open_interval
        if minimum is not None and not value >= minimum:
            raise GpumethError(f"{self.flag} cannot be {value}. Give {minimum} or more.")
        if interval and not interval[0] < value < interval[1]:
            upper = "" if interval[1] == math.inf else f" and less than {interval[1]}"
            raise GpumethError(
                f"{self.flag} cannot be {value}. Give a value greater than {interval[0]}{upper}."
            )

    def validate(self, value: Any) -> Any:
        """Return `value`, with a choice in lower case and a path's `~` expanded."""
        if value is None:
            return None
        is_id_list = self.input_file and self.input_file.accepts_ids and isinstance(value, list)
        if (self.input_file or self.output_file) and not is_id_list:
            value = _expand_home(value)
        if self.option.choices:
            value = validate_choice(self.flag, str(value), self.option.choices)
        self._check_range(value)
        if self.option.validate:
            self.option.validate(value)
        suffixes = tuple(self.output_file.suffixes if self.output_file else ())
        is_path = isinstance(value, str | os.PathLike) and value != ""
        if suffixes and is_path and not Path(value).name.lower().endswith(suffixes):
            raise GpumethError(f"{value} must end in {', '.join(suffixes[:-1])} or {suffixes[-1]}.")
        return value


def iter_group_parameters(group: Any) -> Iterator[Parameter]:
    """Yield the keys of a TypedDict, with the resources last."""
    for name in sorted(group.__annotations__, key=RESOURCE_OPTIONS.__contains__):
        yield Parameter.from_annotation(name, group.__annotations__[name], None)


@dataclass(frozen=True)
class MethodSpec:
    """The declaration of a method. A family adds its own fields in a subclass."""

    entry_point: str  # "module:function"; the family's `__init__.py` documents the signature
    options: Collection[str] = ()  # accepted options; one that no method lists applies to all
    title: str = ""  # the name in the report, if it differs from the key
    citation: str = ""  # as in "Zou et al. 2014, Nature Methods 11:309"

    def load(self) -> Any:
        return pkgutil.resolve_name(self.entry_point)


class MethodTable(dict[str, Spec], Generic[Spec, Group]):
    """A family's methods by name, the default first, and the TypedDict of their options."""

    def __init__(self, group: type[Group], specs: Mapping[str, Spec]) -> None:
        super().__init__(specs)
        self.default_method = next(iter(specs))
        self.parameters = {parameter.name: parameter for parameter in iter_group_parameters(group)}
        self.defaults = {
            name: parameter.option.effective_default
            if parameter.default is None
            else parameter.default
            for name, parameter in self.parameters.items()
        }

    def list_methods(self, option_name: str) -> list[str]:
        """Return the methods that list the option."""
        return [name for name, spec in self.items() if option_name in spec.options]

    def accepts_option(self, method: str, option_name: str) -> bool:
        return option_name in self[method].options or not self.list_methods(option_name)

    def resolve_options(self, method: str, arguments: Arguments) -> Group:
        """Return the options of `method`, with defaults. Reject options of other methods."""
        for name, value in arguments.items():
            if value is None or self.accepts_option(method, name):
                continue
            parameter = self.parameters.get(name)
            accepted = (self.defaults[name], parameter.option.accepted_by_all) if parameter else ()
            if not (isinstance(value, str | int | float) and value in accepted):
                raise GpumethError(
                    f"{format_flag(name)} does not apply to {method}, only to "
                    f"{', '.join(self.list_methods(name))}."
                )
        options = {
            name: default if arguments.get(name) is None else arguments[name]
            for name, default in self.defaults.items()
            if self.accepts_option(method, name)
        }
        return cast(Group, options)


def _find_method_table(parameters: Iterable[Parameter]) -> MethodTable[Any, Any] | None:
    tables = (parameter.option.choices for parameter in parameters)
    return next((table for table in tables if isinstance(table, MethodTable)), None)


def read_parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    """Return a function's named parameters, and then those of its `**options: Unpack[Group]`."""
    parameters: list[Parameter] = []
    for declared in inspect.signature(function).parameters.values():
        if declared.kind is declared.VAR_KEYWORD:
            parameters += iter_group_parameters(typing.get_args(declared.annotation)[0])
        else:
            fields = declared.name, declared.annotation, declared.default
            is_positional = declared.kind is not declared.KEYWORD_ONLY
            parameters.append(Parameter.from_annotation(*fields, is_positional=is_positional))
    if table := _find_method_table(parameters):
        parameters = [replace(p, method_names=table.list_methods(p.name)) for p in parameters]
    return {parameter.name: parameter for parameter in parameters}


def check_option_name(name: str, names: Collection[str], owner: str) -> None:
    if name not in names:
        matches = difflib.get_close_matches(name, names, 1)
        hint = f"Did you mean {matches[0]}?" if matches else f"It takes: {format_list(names, 40)}."
        raise GpumethError(f"{owner} has no {name!r}. {hint}")


@dataclass(frozen=True)
class PipelineStep:
    """The behaviour of a command as a step of a pipeline file."""

    is_repeatable: bool = True
    is_incremental: bool = False  # it detects new inputs itself, so it always runs
    writes_store: bool = False
    reads_entire_store: bool = False
    reads_annotation_tables: bool = False
    get_output_layer: Callable[[Arguments], str | None] = lambda _: None


@dataclass(frozen=True)
class CommandSpec:
    name: str  # on the command line, such as "reference fit"
    order: int  # in `--help`, and among the steps of a pipeline
    function: Callable[..., Any]
    description: str
    parameters: Mapping[str, Parameter]
    cli_parameters: Mapping[str, Parameter]
    # Takes the arguments that differ from their defaults, and returns the exit status.
    # None for a function without a subcommand.
    run_cli: Callable[[Arguments], int | None] | None
    pipeline_step: PipelineStep | None
    store_options: Collection[str]  # they apply only if `source` is a store
    memory_options: Collection[str]  # they apply only if `source` is data in memory

    @property
    def methods(self) -> MethodTable[Any, Any] | None:
        return _find_method_table(self.parameters.values())

    def check_source_options(self, arguments: Arguments) -> None:
        """Reject the options that would have no effect on this type of `source`."""
        is_store = isinstance(arguments.get("source"), str | os.PathLike)
        for name in self.memory_options if is_store else self.store_options:
            value = arguments.get(name)
            if value is not None and (is_store or value != self.parameters[name].default):
                expected = "data in memory" if is_store else "a store"
                actual = "a store" if is_store else "data in memory"
                raise GpumethError(f"`{name}` needs {expected}, and `source` is {actual}.")

    def validate(self, arguments: Arguments) -> dict[str, Any]:
        """Return the normalized `arguments`, with the defaults of the groups."""
        for name in arguments:
            check_option_name(name, self.parameters, f"{self.function.__name__}()")
        defaults = {
            name: parameter.option.default
            for name, parameter in self.parameters.items()
            if parameter.option.default is not None
        }
        return defaults | {n: self.parameters[n].validate(value) for n, value in arguments.items()}


_COMMANDS: dict[str, CommandSpec] = {}


def register_command(spec: CommandSpec) -> None:
    _COMMANDS[spec.name] = spec


def get_command(name: str) -> CommandSpec:
    return _COMMANDS[name]


def list_commands() -> list[CommandSpec]:
    return sorted(_COMMANDS.values(), key=lambda spec: (spec.order, spec.name))
