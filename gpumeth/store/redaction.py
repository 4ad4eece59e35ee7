"""Replacing the ids of removed samples in other samples' columns, in names and in provenance."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from gpumeth.errors import GpumethError
from gpumeth.store.id_matching import (
    compile_id_pattern,
    find_hashed_ids,
    find_substring_matches,
    hash_id,
)
from gpumeth.store.metadata import StoreMetadata
from gpumeth.store.reader import Store
from gpumeth.store.schema import (
    CATEGORY_COLUMNS,
    DEFAULT_LAYER,
    DUPLICATE_OF,
    IMPORTED_LAYERS,
    QC_CONTROL_PREFIX,
    REMOVED,
    RESERVED_COLUMNS,
    STAGED_PREFIX,
)
from gpumeth.utils.type_inference import as_text

if TYPE_CHECKING:
    from gpumeth.store.writer import StoreWriter

_RESERVED_FREE_TEXT_COLUMNS = ("import_reason", "import_file", "import_note", DUPLICATE_OF)
# Provenance under these keys never contains user input.
_FIXED_KEYS = ("time", "version", "action", "method", "meaning", "map", "detection", "prior")
_COMMAND_PREFIX_WORDS = 3  # gpumeth COMMAND STORE
_RESERVED_WORDS = set("_".join((*RESERVED_COLUMNS, *IMPORTED_LAYERS, "sample_id")).split("_"))
# Ids such as 17 or F are also ages and sexes, so only their context identifies them as ids.
_AMBIGUOUS_ID = re.compile(r".{1,2}|\d{1,4}|\d+\.\d+")
# Ids such as "control" or S01 can also be the levels of a categorical column.
_LEVEL_LIKE_ID = re.compile(r"\D+|.{3}")
_MAX_REFERENCES_PER_COLUMN = 2
_REFERENCE_COLUMN = re.compile(
    r"(?i)(twin|partner|sibling|spouse|mother|father|parent|match|[\W_](sample|control|of|with))"
    r"([\W_]?id)?$"
)
_LITERAL = r"""'[^']*'|"[^"]*"|\d+(?![\w.])"""
_OPERAND = rf"(?:{_LITERAL}|[\[({{](?:{_LITERAL}|[\s,])*[\])}}])"
_ID_COLUMN = rf"(?<!\w)`?(?:sample_id|{DUPLICATE_OF})`?(?!\w)"
_ID_COMPARISON = re.compile(
    rf"{_ID_COLUMN}\s*(?:[=!]?=|in|not\s+in)\s*{_OPERAND}|{_OPERAND}\s*[=!]?=\s*{_ID_COLUMN}"
)


def _make_pseudonym(sample_id: str) -> str:
    """Return a pseudonym that is the same in every store, so that a merge keeps values equal."""
    return f"{REMOVED}_{hash_id(sample_id)[:12]}"


def _get_reserved_columns(store: Store) -> set[str]:
    layers = store.metadata.layers.values()
    layer_columns = (name for layer in layers for name in layer.sample_columns)
    controls = (name for name in store.samples.columns if name.startswith(QC_CONTROL_PREFIX))
    return {*RESERVED_COLUMNS, *CATEGORY_COLUMNS, *layer_columns, *controls}


def _list_free_text_columns(store: Store) -> list[str]:
    fixed_columns = _get_reserved_columns(store).difference(_RESERVED_FREE_TEXT_COLUMNS)
    return [name for name in store.samples.columns if name not in fixed_columns]


class Redactor:
    """Replaces `removed_ids` with pseudonyms, but not within the id of a remaining sample."""

    def __init__(self, store: Store, removed_ids: Collection[str]) -> None:
        self.removed_ids = set(removed_ids)
        ids, columns = store.samples.index, store.samples.columns
        self._all_ids = {*ids, *removed_ids}
        self._text_ids = {
            name
            for name in self.removed_ids - _RESERVED_WORDS
            if not _AMBIGUOUS_ID.fullmatch(name) and not (name.isalpha() and name in columns)
        }
        self._longer_ids = set(ids[find_substring_matches(ids, self._text_ids)]) - self.removed_ids
        self._replacements = {name: _make_pseudonym(name) for name in self._text_ids}
        self._pattern = compile_id_pattern(self._text_ids | self._longer_ids)
        # In a --where on `sample_id`, the name of the empty column keeps the condition valid.
        self._new_ids = {name: _make_pseudonym(name) for name in self.removed_ids} | {
            name: f"{REMOVED}-{ids.get_loc(name)}" for name in self.removed_ids if name in ids
        }

    def redact_text(self, text: str, skipped_ids: Collection[str] = ()) -> str:
        return self._pattern.sub(
            lambda m: m[0] if m[0] in skipped_ids else self._replacements.get(m[0], m[0]), text
        )

    def redact_name(self, name: str) -> str:
        """Return the redacted name of a column or layer. Reserved names are unchanged."""
        reserved_names = (*RESERVED_COLUMNS, *IMPORTED_LAYERS, DEFAULT_LAYER)
        is_reserved = name.removeprefix(STAGED_PREFIX) in reserved_names
        return name if is_reserved else self.redact_text(name)

    def _find_references(self, column: pd.Series) -> pd.Series:
        """Return a mask of the removed ids, if `column` refers to other samples by their ids."""
        text = as_text(column)
        is_removed, non_empty = text.isin(self.removed_ids), text[text != ""]
        has_reference_name = _REFERENCE_COLUMN.search(str(column.name)) and non_empty.is_unique
        if column.name == DUPLICATE_OF or has_reference_name or not is_removed.any():
            return is_removed
        has_numeric_ids = column.dtype.kind == "f" and non_empty.isin(self._all_ids).all()
        return text.isin(self._text_ids if has_numeric_ids else ())

    def redact_column(self, column: pd.Series) -> pd.Series:
        if pd.api.types.is_numeric_dtype(column):
            may_contain_ids = column.dtype.kind == "f" and any(map(str.isdigit, self.removed_ids))
            return column.mask(self._find_references(column)) if may_contain_ids else column
        column = column.mask(self._find_references(column), "")
        is_candidate = find_substring_matches(column, self._text_ids)
        if not is_candidate.any():
            return column
        texts = column[is_candidate]
        counts = Counter(name for text in texts for name in set(self._pattern.findall(text)))
        levels = {
            name
            for name, count in counts.items()
            if count > _MAX_REFERENCES_PER_COLUMN
            and _LEVEL_LIKE_ID.fullmatch(name)
            and column.name != "import_file"
        }
        column[is_candidate] = [self.redact_text(text, levels) for text in texts]
        return column

    def _redact_comparison(self, comparison: re.Match[str]) -> str:
        def replace_literal(literal: re.Match[str]) -> str:
            new_id = self._new_ids.get(literal[0].strip("'\""))
            return repr(new_id) if new_id else literal[0]

        return re.sub(_LITERAL, replace_literal, comparison[0])

    def _redact_command(self, command: str) -> str:
        arguments = shlex.split(command)
        redacted = arguments[:_COMMAND_PREFIX_WORDS] + [
            argument
            if argument.startswith("--")
            else self.redact_text(_ID_COMPARISON.sub(self._redact_comparison, argument))
            for argument in arguments[_COMMAND_PREFIX_WORDS:]
        ]
        return command if redacted == arguments else shlex.join(redacted)

    def redact_provenance(self, value: Any, key: str = "") -> Any:
        """Return a redacted copy of a JSON `value`: a layer's provenance or the history."""
        if isinstance(value, dict):
            return {name: self.redact_provenance(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.redact_provenance(item, key) for item in value]
        if not isinstance(value, str) or key in _FIXED_KEYS:
            return value
        return self._redact_command(value) if key.endswith("command") else self.redact_text(value)


def redact_samples_and_provenance(writer: StoreWriter, redactor: Redactor) -> None:
    """Redact the sample table's values, the layers' provenance and the history."""
    for name in _list_free_text_columns(writer):
        writer.samples[name] = redactor.redact_column(writer.samples[name])
    layers = {
        name: replace(layer, provenance=redactor.redact_provenance(layer.provenance))
        for name, layer in writer.metadata.layers.items()
    }
    history = redactor.redact_provenance(writer.metadata.history)
    writer.update_metadata(layers=layers, history=history)


def redact_names(writer: StoreWriter, redactor: Redactor) -> None:
    """Rename the sample columns and layers whose names contain a removed id."""
    renamed = writer.samples.rename(columns=redactor.redact_name)
    writer.samples = renamed.loc[:, ~renamed.columns.duplicated(keep="last")]
    layers = {}
    for name, layer in writer.metadata.layers.items():
        key = redactor.redact_name(layer.key)
        columns = list(map(redactor.redact_name, layer.sample_columns))
        layer = layer if key == layer.key else writer.copy_layer(layer, key)
        layers[redactor.redact_name(name)] = replace(layer, sample_columns=columns)
    writer.update_metadata(layers=layers)


def find_removed_ids(store: Store, texts: Iterable[str]) -> set[str]:
    """Return the ids in `texts` that were removed from `store`, which has only their hashes."""
    hashes = set(store.metadata.removed_id_hashes)
    return find_hashed_ids(texts, hashes).difference(store.samples.index) if hashes else set()


def _iter_strings(value: Any, key: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        yield from (text for name, item in value.items() for text in _iter_strings(item, name))
    elif isinstance(value, list):
        yield from (text for item in value for text in _iter_strings(item, key))
    elif isinstance(value, str):
        yield from shlex.split(value) if key.endswith("command") else [value]


def list_new_texts(
    store: Store, previous: StoreMetadata, previous_samples: pd.DataFrame
) -> list[str]:
    """Return the free text that `store` has gained since the `previous` state."""
    texts = list(_iter_strings(store.metadata.history[len(previous.history) :]))
    for name, layer in store.metadata.layers.items():
        if name not in previous.layers or layer.provenance != previous.layers[name].provenance:
            texts += _iter_strings(layer.provenance)
    for name in _list_free_text_columns(store):
        column, previous_column = store.samples[name], previous_samples.get(name)
        if previous_column is None:
            texts += [name, *as_text(column.drop_duplicates())]
        elif not previous_column.array.equals(column.array):
            texts += as_text(column[~column.isin(previous_column)].drop_duplicates()).tolist()
    return texts


def redact_new_text(
    writer: StoreWriter, committed: StoreMetadata, committed_samples: pd.DataFrame
) -> None:
    """Redact what a sheet, an option or a merge has added since the last commit."""
    texts = list_new_texts(writer, committed, committed_samples)
    if removed_ids := find_removed_ids(writer, texts):
        redactor = Redactor(writer, removed_ids)
        with writer.preserve_layer_validity():
            redact_samples_and_provenance(writer, redactor)
            redact_names(writer, redactor)


def validate_layer_name(store: Store, name: str) -> None:
    removed_ids = find_removed_ids(store, [name])
    if removed_ids and Redactor(store, removed_ids).redact_name(name) != name:
        raise GpumethError(
            f"The layer name {name} contains the id of a sample that was erased from {store.path}. "
            "Choose another name."
        )
