"""Conversion between dataclasses and the JSON objects of stored files."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self


class JsonObject:
    """A dataclass whose stored keys stay fixed when its attributes are renamed."""

    # The attribute of each stored key. The keys are a file format: never change one.
    JSON_KEYS: ClassVar[Mapping[str, str]]

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, attribute) for key, attribute in self.JSON_KEYS.items()}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Build an instance. Absent keys take their defaults, and unknown keys raise `KeyError`."""
        return cls(**{cls.JSON_KEYS[key]: value for key, value in content.items()})
