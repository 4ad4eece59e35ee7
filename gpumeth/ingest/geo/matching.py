"""Matching of table columns and IDAT pairs to GEO samples."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpumeth.errors import GpumethError
from gpumeth.io.delimited import normalize_column_name, read_rows
from gpumeth.io.geo_metadata import GeoSample
from gpumeth.io.matrix.column_roles import normalize_sample_name
from gpumeth.io.sample_source import SampleSource, parse_sentrix_id

_GSM_PATTERN = re.compile(r"(?i)GSM\d+")
_WORD_PATTERN = re.compile(r"[^\W_]+")
_MAX_PHRASE_WORDS = 6
USER_RULE, ACCESSION_RULE, SENTRIX_RULE = "given", "accession", "sentrix"


class SampleMatch(NamedTuple):
    accession: str
    rule: str


def _normalize_name(name: str) -> str:
    return " ".join(name.casefold().split())


def read_matches(path: Path) -> dict[str, set[str]]:
    """Return the accessions by normalized name. Each row has an accession and a column name."""
    accessions_by_name = defaultdict(set)
    for _, row in read_rows(path, is_id=_GSM_PATTERN.fullmatch):
        accessions = [value.upper() for value in row if _GSM_PATTERN.fullmatch(value)]
        for value in row if len(accessions) == 1 else ():
            accessions_by_name[_normalize_name(value)].add(accessions[0])
    if not accessions_by_name:
        raise GpumethError(f"{path} has no row with a column's name and its GSM accession.")
    return accessions_by_name


def _get_sentrix_key(text: str) -> str:
    return "".join(parse_sentrix_id(text))


def _index_samples(
    samples: Sequence[GeoSample],
    get_keys: Callable[[GeoSample], Iterable[str]],
    normalize: Callable[[str], str] = str,
) -> dict[str, set[str]]:
    index = defaultdict(set)
    for sample in samples:
        for key in filter(None, map(normalize, get_keys(sample))):
            index[key].add(sample.accession)
    return index


def _iter_phrases(texts: Iterable[str]) -> Iterator[str]:
    """Yield every sequence of up to `_MAX_PHRASE_WORDS` words in `texts`."""
    for words in (_WORD_PATTERN.findall(text.lower())[:40] for text in texts):
        for start in range(len(words)):
            for stop in range(start + 1, min(start + _MAX_PHRASE_WORDS, len(words)) + 1):
                yield " ".join(words[start:stop])


def _match_full_names(
    names: Sequence[str], samples: Sequence[GeoSample]
) -> Iterator[tuple[str, list[set[str]]]]:
    """Yield each rule with the accessions that it finds for each of `names`."""
    sentrix_index = _index_samples(samples, lambda sample: ["".join(sample.find_sentrix_id())])
    yield SENTRIX_RULE, [sentrix_index.get(_get_sentrix_key(name), set()) for name in names]
    getters: dict[str, Callable[[GeoSample], list[str]]] = {
        "title": lambda sample: [sample.title],
        "description": lambda sample: sample.descriptions,
    }
    for rule, get_texts in getters.items():
        exact_index = _index_samples(samples, get_texts, _normalize_name)
        normalized_index = _index_samples(samples, get_texts, normalize_sample_name)
        accession_sets = [
            exact_index.get(_normalize_name(name))
            or normalized_index.get(normalize_sample_name(name), set())
            for name in names
        ]
        yield rule, accession_sets


def _match_phrases(
    names: Sequence[str], samples: Sequence[GeoSample]
) -> Iterator[tuple[str, list[set[str]]]]:
    # A short number can match a title or an age by chance.
    names = ["" if re.fullmatch(r"\W*\d{0,2}\W*", name) else name for name in names]
    phrases = [
        " ".join(_WORD_PATTERN.findall(re.sub(r"^X(?=\d)", "", name).lower())) for name in names
    ]
    getters: dict[str, Callable[[GeoSample], list[str]]] = {
        "words of title": lambda sample: [sample.title],
        "words of description": lambda sample: sample.descriptions,
        "words of source name": lambda sample: [sample.source],
    }
    for rule, get_texts in getters.items():
        index = _index_samples(samples, lambda sample: _iter_phrases(get_texts(sample)))  # noqa: B023
        yield rule, [index.get(phrase, set()) for phrase in phrases]
    for key in dict.fromkeys(key for sample in samples for key, _ in sample.characteristics):
        index = _index_samples(
            samples,
            lambda sample: (value for name, value in sample.characteristics if name == key),  # noqa: B023
            normalize_column_name,
        )
        accession_sets = [index.get(normalize_column_name(phrase), set()) for phrase in phrases]
        yield f"characteristic {key}", accession_sets


def _find_consensus(
    rule_results: Iterable[tuple[str, list[set[str]]]], name_count: int
) -> list[SampleMatch | None]:
    """Match each name for which one rule finds a single sample and no rule contradicts it."""
    rule_results = list(rule_results)
    matches: list[SampleMatch | None] = []
    for index in range(name_count):
        hits = [(rule, sets[index]) for rule, sets in rule_results if sets[index]]
        common_accessions = (
            set.intersection(*(accessions for _, accessions in hits)) if hits else set()
        )
        rule = next((rule for rule, accessions in hits if len(accessions) == 1), None)
        matches.append(
            SampleMatch(common_accessions.pop(), rule) if rule and common_accessions else None
        )
    return matches


def _find_explicit_match(
    source: SampleSource,
    is_only_sample: bool,
    known_accessions: set[str],
    user_matches: Mapping[str, set[str]],
) -> SampleMatch | None:
    user_accessions = user_matches.get(_normalize_name(source.sample_id), set()) & known_accessions
    if len(user_accessions) == 1:
        return SampleMatch(user_accessions.pop(), USER_RULE)
    match = _GSM_PATTERN.search(source.sample_id) or (
        _GSM_PATTERN.match(source.file.name) if is_only_sample else None
    )
    return SampleMatch(match[0].upper(), ACCESSION_RULE) if match else None


def match_sources(
    sources: Sequence[SampleSource],
    samples: Sequence[GeoSample],
    user_matches: Mapping[str, set[str]],
) -> dict[SampleSource, SampleMatch]:
    """Return the unambiguous matches. A match by accession may name a sample of another series."""
    known_accessions = {sample.accession for sample in samples}
    counts_by_file = Counter(source.file for source in sources)
    explicit_matches = {
        source: _find_explicit_match(
            source, counts_by_file[source.file] == 1, known_accessions, user_matches
        )
        for source in sources
    }
    matches = {source: match for source, match in explicit_matches.items() if match}
    remaining_sources = [source for source in sources if source not in matches]
    names = [source.sample_id for source in remaining_sources]
    full_name_results = list(_match_full_names(names, samples)) if remaining_sources else []
    inferred_matches = _find_consensus(full_name_results, len(remaining_sources))
    if not all(inferred_matches):
        # A phrase can match by chance, so a rule must pair all names or all samples one-to-one.
        def is_one_to_one(accession_sets: list[set[str]]) -> bool:
            unique_hits = [
                next(iter(accessions)) for accessions in accession_sets if len(accessions) == 1
            ]
            min_hit_count = max(min(len(remaining_sources), len(samples)), 2)
            return len(set(unique_hits)) == len(unique_hits) >= min_hit_count

        phrase_results = [
            (rule, accession_sets)
            for rule, accession_sets in _match_phrases(names, samples)
            if is_one_to_one(accession_sets)
        ]
        fallback_matches = _find_consensus(
            [*full_name_results, *phrase_results], len(remaining_sources)
        )
        inferred_matches = [
            match or fallback
            for match, fallback in zip(inferred_matches, fallback_matches, strict=True)
        ]
    matches |= {
        source: match
        for source, match in zip(remaining_sources, inferred_matches, strict=True)
        if match
    }
    sources_by_accession: dict[str, list[SampleSource]] = defaultdict(list)
    for source, match in matches.items():
        sources_by_accession[match.accession].append(source)
    resolved_matches = {}
    for group in sources_by_accession.values():
        user_matched = [source for source in group if matches[source].rule == USER_RULE]
        # The same array in two files is not an ambiguous match.
        is_same_array = len({source.file for source in group}) == len(group) and all(
            matches[source].rule in (ACCESSION_RULE, SENTRIX_RULE) for source in group
        )
        if len(user_matched or group) == 1 or is_same_array:
            resolved_matches[(user_matched or group)[0]] = matches[(user_matched or group)[0]]
    return resolved_matches
