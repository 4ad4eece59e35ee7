"""Finding sample ids in free text, by their spelling or by their hashes."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import pandas as pd

# From this length on, an id is also found next to letters, as in R's X200144450018_R04C01.
_MIN_EMBEDDED_LENGTH = 8
_MAX_TOKENS_PER_ID = 12
_IDS_PER_SEARCH = 1000  # Arrow limits the size of a regular expression
_TOKEN = re.compile(r"[^\W\d_]+|\d+")
_DELIMITER = re.compile(r"""[/\\,;'"=\[\]]""")


def hash_id(sample_id: str) -> str:
    return hashlib.sha256(sample_id.encode(errors="surrogateescape")).hexdigest()


def _make_pattern(name: str) -> str:
    before = after = r"[^\W_]"
    if len(name) >= _MIN_EMBEDDED_LENGTH and re.search(r"\d", name):
        before = r"\d" if name[0].isdigit() else ""
        after = r"\d" if name[-1].isdigit() else ""
    pattern = re.escape(name)
    if name.isdigit():  # not the digits of a decimal number
        pattern = rf"(?<!\d\.){pattern}(?!\.\d)"
    return (f"(?<!{before})" if before else "") + pattern + (f"(?!{after})" if after else "")


def compile_id_pattern(names: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for the longest of `names` that is not part of a longer word or number."""
    patterns = map(_make_pattern, sorted(names, key=len, reverse=True))
    return re.compile("|".join(patterns) or "(?!)")


def find_substring_matches(texts: "pd.Series | pd.Index", names: Collection[str]) -> np.ndarray:
    """Return a mask of the `texts` that have any of `names` as a substring."""
    patterns, mask = list(map(re.escape, names)), np.zeros(len(texts), bool)
    for start in range(0, len(patterns), _IDS_PER_SEARCH):
        pattern = "|".join(patterns[start : start + _IDS_PER_SEARCH])
        mask |= np.asarray(texts.astype("str").str.contains(pattern, na=False))
    return mask


def _iter_candidates(fragment: str) -> Iterator[str]:
    spans = [token.span() for token in _TOKEN.finditer(fragment)]
    for index, (start, _) in enumerate(spans):
        yield from (fragment[start:stop] for _, stop in spans[index : index + _MAX_TOKENS_PER_ID])


def find_hashed_ids(texts: Iterable[str], hashes: Collection[str]) -> set[str]:
    """Return the parts of `texts` whose `hash_id` is in `hashes`."""
    fragments = {part for text in set(texts) for part in (text, *_DELIMITER.split(text))}
    matches = {fragment for fragment in fragments if hash_id(fragment) in hashes}
    for fragment in fragments:
        if not _DELIMITER.search(fragment):
            matches.update(part for part in _iter_candidates(fragment) if hash_id(part) in hashes)
    return matches
