"""Messages name options by their flags. For Python and pipeline files, flags become keywords."""

import re

from gpumeth.registry import Arguments, CommandSpec, Parameter

# A shell command in backticks is matched first, so that it keeps its flags.
_OPTION = re.compile(
    r"""`[^`]*`
    | (?<![^\s("]) (?P<flag>--[a-z][a-z-]*|-k) (?![\w/-]|\.\w)
      (?: (?P<separator>[ =]) (?P<value>"[^"]*"|'[^']*'|-?\w+(?:[-+,:.=]-?\w+)*|-\d\S*(?<!\.)) )?
    """,
    re.VERBOSE,
)
_SUGGESTION_START = re.compile(r"\b(use|give|add|as in|or|with) $", re.IGNORECASE)
_SUGGESTION_END = re.compile(r"[.,;]|$| or ")


def _has_value(match: re.Match[str], parameter: Parameter, arguments: Arguments) -> bool:
    """Return whether the word after the flag is its value, and not the rest of the sentence."""
    if not (value := match["value"]):
        return False
    is_suggested = _SUGGESTION_START.search(match.string, 0, match.start()) and (
        _SUGGESTION_END.match(match.string, match.end())
    )
    known_values = (*parameter.option.choices, str(arguments.get(parameter.name)))
    return bool(is_suggested or match["separator"] == "=" or value[0] in "\"'") or (
        value in known_values
    )


def convert_flags(
    message: str, spec: CommandSpec, arguments: Arguments, *, is_toml: bool = False
) -> str:
    """Return `message` with each flag of `spec` as its keyword: `--method t` as `method="t"`."""
    if "--" not in message and "-k" not in message:
        return message
    parameters = {parameter.flag: parameter for parameter in spec.parameters.values()}

    def convert_option(match: re.Match[str]) -> str:
        flag = match["flag"] or ""
        if not (parameter := parameters.get(flag) or parameters.get(flag.replace("--no-", "--"))):
            return match[0]
        following_text = match[0].removeprefix(flag)
        if parameter.type in (bool, bool | None):
            literal = str(flag == parameter.flag)
            return f"`{parameter.name}={literal.lower() if is_toml else literal}`{following_text}"
        if not _has_value(match, parameter, arguments):
            return f"`{parameter.name}`{following_text}"
        is_literal = re.fullmatch(r"[\"'].*|[\d.]+", value := match["value"])
        literal = value if is_literal else f'"{value}"'
        return f"`{parameter.name}={literal}`"

    return _OPTION.sub(convert_option, message)
