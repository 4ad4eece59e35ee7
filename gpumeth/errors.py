"""The error that gpumeth raises for bad input, and helpers that format messages."""

from collections.abc import Iterable


class GpumethError(Exception):
    """An error that the user can fix. The message names the file, the cause and the fix."""


def format_list(items: Iterable[object], max_count: int = 8) -> str:
    """Return the first `max_count` items, separated by commas, and the number of others."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def validate_choice(option: str, value: str, choices: Iterable[str]) -> str:
    """Return `value` in lower case. Raise `GpumethError` if it is not among `choices`."""
    allowed = list(choices)
    if value.lower() not in allowed:
        raise GpumethError(f"{option} cannot be {value!r}. Choose from: {', '.join(allowed)}.")
    return value.lower()
