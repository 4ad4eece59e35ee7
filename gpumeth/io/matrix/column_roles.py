"""Inference of each table column's sample and role from its name."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from functools import lru_cache
from typing import NamedTuple

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.delimited import normalize_column_name

METH, UNMETH, BETA, DETECTION = "meth", "unmeth", "beta_raw", "detection_p"
M_VALUE, BEADS, BEADS_B, UNUSED = "m_value", "beads", "beads_b", "unused"
STATISTIC = "statistic"  # a test result or other value that the submitter derived
VALUES = "values"  # the role of a column whose name is only a sample name
SIGNAL_ROLES = (METH, UNMETH)
# Keyed by the values of `--columns`.
ROLES_BY_OPTION_VALUE = {
    "meth": METH,
    "unmeth": UNMETH,
    "beta": BETA,
    "p": DETECTION,
    "beads": BEADS,
    "skip": UNUSED,
}
# No beta, M-value or percentage is larger.
INTENSITY_THRESHOLD = 125

_FUZZY_KEYWORDS = ("methylated", "signal", "intensity", "intensities", "detection", "pvalue")
_TOKEN = re.compile(r"\d+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_EMBEDDED_KEYWORD = re.compile(r"((?:un)?methylated|detection|signal)")
_PREFIX = "(raw|avg|average|mean)?"
_SIGNAL = "(probe|allele)?(signals?)?(intensity|intensities)?(values?)?"
_P_VALUE = "p(val(ue)?s?)"
_ROLE_PATTERNS = {
    role: re.compile(pattern)
    for role, pattern in {
        UNMETH: f"{_PREFIX}((signal|intensity)?(un|non)meth(yl|ylated|ylation)?{_SIGNAL}"
        "|(signal|intensity)[au]|[au]signal)",
        METH: f"{_PREFIX}((signal|intensity)?meth(yl|ylated)?{_SIGNAL}"
        "|methylation(signal|intensity)|(signal|intensity)[bm]|[bm]signal)",
        DETECTION: f"(det|detect|detection|detected)?{_P_VALUE}|det(ect)?p|detectionp?(values?)?",
        M_VALUE: "mval(ue)?s?",
        BETA: "(avg|average|normalized|normalised)?beta(values?)?|value",
        BEADS_B: f"{_PREFIX}(nbeads|beads|beadcounts?)b",
        BEADS: f"{_PREFIX}(nbeads|beads|beadcounts?)a?",
        UNUSED: "(total)?intensity|beadstderr[ab]?|signal(cy[35]|red|grn|green)",
    }.items()
}
_STATISTIC = re.compile(
    r"intercept|q(val(ue)?)|fdr|padj|adjp(val(ue)?)?|log2?fc|aveexpr|(abs)?meandiff|deltabeta"
)
# Next to a role, these words name a processing method, not a sample.
_PROCESSING = re.compile(
    r"(raw|uncorrected|corrected|adj(usted)?|(un)?norm(ali[sz]ed)?|masked|background|bg|dye|"
    r"(ss)?noob|p?oobah|pneg(ecdf)?|negecdf|bmiq|swan|quantile|funnorm|dasen|gmqn|enmix|"
    r"sesame|minfi|illumina|cm)+"
)
_MAX_ROLE_TOKENS = 5
_TRAILING_SEPARATOR = re.compile(r"(\s+-\s*|[\s._:|(\[]+|-)$")
_LEADING_SEPARATOR = re.compile(r"^[\s._:|)\]-]+")
_LETTER_ROLE = re.compile(r"(.+?)[\s._-]+([MU])|([MU])[\s._-]+(.+)")


class MatrixColumn(NamedTuple):
    column_index: int
    name: str
    sample: str
    role: str
    max_value: float  # of the values seen so far; NaN if there are none


class _ParsedName(NamedTuple):
    role: str
    prefix: str
    suffix: str


@lru_cache(maxsize=4096)
def _normalize_token(token: str) -> tuple[str, ...]:
    """Split a lower-case `token` at embedded role keywords, or correct a misspelt keyword."""
    if token.startswith(("u", "nm")) and get_close_matches(token, ["unmethylated"], 1, 0.85):
        return (token,) if token.endswith("ion") else ("unmethylated",)
    parts = [part for part in _EMBEDDED_KEYWORD.split(token) if part]
    if len(parts) > 1 or len(token) < 5 or token.endswith(("ylation", "detect")):
        return tuple(parts)
    matches = get_close_matches(
        token, [keyword for keyword in _FUZZY_KEYWORDS if keyword[0] == token[0]], 1, 0.8
    )
    # "Deletion" is also a close match, so a misspelt "detection" counts only before "p-value".
    return ("det",) if matches == ["detection"] != [token] else tuple(matches or [token])


def _tokenize_name(name: str) -> list[tuple[str, int, int]]:
    """Return each token with its start and end offsets in `name`."""
    tokens = []
    for match in _TOKEN.finditer(name):
        start = match.start()
        parts = (match[0],) if match[0].isdigit() else _normalize_token(match[0].lower())
        for part in parts[:-1]:
            tokens.append((part, start, start := start + len(part)))
        tokens.append((parts[-1], start, match.end()))
    return tokens


@lru_cache(maxsize=4096)
def _match_role(phrase: str) -> str | None:
    return next(
        (role for role, pattern in _ROLE_PATTERNS.items() if pattern.fullmatch(phrase)), None
    )


def parse_column_name(name: str) -> _ParsedName:
    """Split `name` around its role: the longest of the token sequences that end last."""
    tokens = _tokenize_name(name)
    for stop in range(len(tokens), 0, -1):
        for start in range(max(stop - _MAX_ROLE_TOKENS, 0), stop):
            # In "12B Signal", the B is part of the sample name.
            is_attached = (
                start and tokens[start - 1][2] == tokens[start][1] and len(tokens[start][0]) == 1
            )
            role = _match_role("".join(token for token, _, _ in tokens[start:stop]))
            if role and not (is_attached and role in SIGNAL_ROLES):
                prefix, suffix = name[: tokens[start][1]], name[tokens[stop - 1][2] :]
                return _ParsedName(
                    role, _TRAILING_SEPARATOR.sub("", prefix), suffix.lstrip(")]").rstrip()
                )
    return _ParsedName(VALUES, name, "")


def _assign_roles_by_name(
    columns: Sequence[MatrixColumn], default_sample: str
) -> list[MatrixColumn]:
    parsed_names = _apply_letter_roles(
        columns, [parse_column_name(column.name) for column in columns]
    )
    # R and pandas number repeated names: Detection Pval, Detection Pval.1, ...
    bare_roles = {role for role, prefix, suffix in parsed_names if not (prefix or suffix)}
    result: list[MatrixColumn] = []
    for column, (role, prefix, suffix) in zip(columns, parsed_names, strict=True):
        is_numbered = re.fullmatch(r"[._]+\d+", suffix) and role in bare_roles
        sample = "" if is_numbered and not prefix else prefix + suffix
        sample = sample if prefix else _LEADING_SEPARATOR.sub("", sample)
        # A bare "Detection Pval" belongs to the sample on its left.
        sample = sample or (result[-1].sample if result else default_sample)
        result.append(column._replace(sample=sample, role=role))
    return result


def _apply_letter_roles(
    columns: Sequence[MatrixColumn], parsed_names: list[_ParsedName]
) -> list[_ParsedName]:
    """Treat S1_M and S1_U as signals if every M has a U. An unpaired M may mean male."""
    letter_names = {
        n: _ParsedName(METH if "M" in match.group(2, 3) else UNMETH, match[1] or match[4], "")
        for n, (role, name, _) in enumerate(parsed_names)
        if role == VALUES and (match := _LETTER_ROLE.fullmatch(name))
    }
    meth, unmeth = (
        {name for role, name, _ in letter_names.values() if role == r} for r in SIGNAL_ROLES
    )
    if meth != unmeth or not any(columns[n].max_value > INTENSITY_THRESHOLD for n in letter_names):
        return parsed_names
    return [letter_names.get(n, parsed_name) for n, parsed_name in enumerate(parsed_names)]


def _reset_spurious_roles(columns: list[MatrixColumn]) -> list[MatrixColumn]:
    """Reset the role of isolated names like "islet_beta" or "beta 2", which are sample names."""
    role_counts = Counter(column.role for column in columns)
    sample_counts = Counter(column.sample for column in columns)
    intensity_roles = {column.role for column in columns if column.max_value > INTENSITY_THRESHOLD}
    has_signals = bool(intensity_roles & set(SIGNAL_ROLES))

    def is_role_valid(column: MatrixColumn) -> bool:
        if column.role == VALUES or has_signals:
            return True
        is_paired = sample_counts[column.sample] > 1
        if column.role == DETECTION:
            return is_paired or not all(parse_column_name(column.name)) or not role_counts[VALUES]
        if column.role in SIGNAL_ROLES:
            return is_paired and role_counts[column.role] >= role_counts[VALUES]
        if column.role in (BETA, M_VALUE):
            is_at_end = not parse_column_name(column.name).suffix
            return (is_paired or is_at_end) and role_counts[column.role] > role_counts[VALUES]
        return column.role in intensity_roles or role_counts[column.role] >= role_counts[VALUES]

    return [c if is_role_valid(c) else c._replace(sample=c.name, role=VALUES) for c in columns]


def normalize_sample_name(sample: str) -> str:
    """Return `sample` without case, punctuation, or an "X" (from R) or "sample" before a digit."""
    return re.sub(r"^(x|sample)(?=\d)", "", normalize_column_name(sample))


def _unify_sample_names(columns: list[MatrixColumn]) -> list[MatrixColumn]:
    """Give one sample name to columns whose normalized names are equal, unless a role repeats."""
    groups: dict[str, list[MatrixColumn]] = defaultdict(list)
    for column in columns:
        groups[normalize_sample_name(column.sample)].append(column)
    names: dict[MatrixColumn, str] = {}
    for group in groups.values():
        roles = [column.role for column in group if column.role != UNUSED]
        if len(set(roles)) == len(roles):
            name = min(group, key=lambda column: column.role != VALUES).sample
            names |= dict.fromkeys(group, name)
    columns = [column._replace(sample=names.get(column, column.sample)) for column in columns]
    # If no sample is named 7, "Pval 7" belongs to the preceding column.
    samples_with_values = {column.sample for column in columns if column.role != DETECTION}
    for index, column in enumerate(columns[1:], 1):
        if column.sample not in samples_with_values and column.sample.isdigit():
            columns[index] = column._replace(sample=columns[index - 1].sample)
    return columns


def _mark_statistic_columns(columns: list[MatrixColumn]) -> list[MatrixColumn]:
    """In a table of test results, assign `STATISTIC` to columns not named like the samples."""
    if not any(_STATISTIC.fullmatch(normalize_column_name(column.name)) for column in columns):
        return columns
    patterns = [re.sub(r"\d+", "0", column.sample) for column in columns]
    modal_pattern, count = Counter(patterns).most_common(1)[0]
    is_numbered = "0" in modal_pattern and 2 * count > len(columns)

    def is_statistic(column: MatrixColumn, pattern: str) -> bool:
        is_outlier = (
            is_numbered and pattern != modal_pattern and not re.search(r"\d\d", column.sample)
        )
        return is_outlier or bool(_STATISTIC.fullmatch(normalize_column_name(column.name)))

    return [
        column._replace(role=STATISTIC) if is_statistic(column, pattern) else column
        for column, pattern in zip(columns, patterns, strict=True)
    ]


def _parse_measure_names(columns: Sequence[MatrixColumn]) -> dict[MatrixColumn, _ParsedName]:
    """Parse the column names. If none can be a sample name, `M`, `U` and `noob` are measures."""
    parsed_names = {column: parse_column_name(column.name) for column in columns}
    tokens = {
        c: normalize_column_name(c.name)
        for c, parsed_name in parsed_names.items()
        if parsed_name.role == VALUES
    }
    letter_roles = {"m": METH, "u": UNMETH} if "u" in tokens.values() else {"m": M_VALUE}
    if len(columns) > 1 and all(
        token in letter_roles or (len(token) > 2 and _PROCESSING.fullmatch(token))
        for token in tokens.values()
    ):
        for column, token in tokens.items():
            qualifier = "" if token in letter_roles else token
            parsed_names[column] = _ParsedName(letter_roles.get(token, BETA), qualifier, "")
    return parsed_names


def _select_single_array_measures(
    file: object, columns: Sequence[MatrixColumn], default_sample: str
) -> list[MatrixColumn] | None:
    """Return `columns` with roles if they are measures of one array, like `noob_meth` and `meth`.

    The unprocessed column of each role is used, since gpumeth does its own processing.
    """
    parsed_names = _parse_measure_names(columns)
    qualifiers = {
        column: normalize_column_name(prefix + suffix)
        .removeprefix("raw")
        .removeprefix("uncorrected")
        for column, (role, prefix, suffix) in parsed_names.items()
        if role != VALUES
    }
    has_letter_role = any(normalize_column_name(column.name) in ("m", "u") for column in qualifiers)
    if 2 * len(qualifiers) <= len(columns) or not (any(qualifiers.values()) or has_letter_role):
        return None
    bare_counts = Counter(
        parsed_names[column].role for column, token in qualifiers.items() if not token
    )
    if not all(_PROCESSING.fullmatch(token) for token in qualifiers.values() if token):
        # R and pandas number repeated names, so digits are no qualifier.
        qualified_columns = [
            column for column, token in qualifiers.items() if token and not token.isdigit()
        ]
        for column in qualified_columns if len(qualifiers) == len(columns) else ():
            role = parsed_names[column].role
            if role in (*SIGNAL_ROLES, BETA) and bare_counts[role] == 1:
                raise GpumethError(
                    f"The columns of {file} are ambiguous: {column.name} has the same role as a "
                    "column without a sample name, so they may be two samples or two measures of "
                    "one. Name the sample in each, or give their order with --columns."
                )
        return None
    selected_columns = []
    for column in columns:
        role = parsed_names[column].role
        is_used = role != VALUES and not (qualifiers[column] and bare_counts[role])
        selected_columns.append(
            column._replace(sample=default_sample, role=role if is_used else STATISTIC)
        )
    return selected_columns


def _assign_roles_by_order(
    file: object, columns: list[MatrixColumn], role_order: Sequence[str], default_sample: str
) -> list[MatrixColumn]:
    if len(columns) % len(role_order):
        raise GpumethError(
            f"--columns gives each sample {len(role_order)} columns, but {file} has {len(columns)} "
            f"columns of numbers: {format_list(column.name for column in columns)}."
        )
    groups = [
        columns[start : start + len(role_order)]
        for start in range(0, len(columns), len(role_order))
    ]
    names = []
    for group in groups:
        sample_names = [column.sample for column in group if column.name]
        common_prefix = _TRAILING_SEPARATOR.sub("", os.path.commonprefix(sample_names))  # noqa: RUF071 - names, not paths
        ends_at_boundary = all(
            re.match(r"$|[\W_]|(?<=\d)\D", name[len(common_prefix) :]) for name in sample_names
        )
        names.append(common_prefix if common_prefix and ends_at_boundary else group[0].sample)
    if len(groups) == 1 and _PROCESSING.fullmatch(normalize_column_name(names[0])):
        names = [default_sample]
    if len(set(names)) < len(names):
        names = [group[0].name for group in groups]
    return [
        column._replace(sample=name, role=role)
        for group, name in zip(groups, names, strict=True)
        for column, role in zip(group, role_order, strict=True)
    ]


def assign_roles(
    file: object,
    columns: Sequence[MatrixColumn],
    default_sample: str,
    role_order: Sequence[str] = (),
) -> list[MatrixColumn]:
    """Return `columns` with their samples and roles. `role_order` is the value of `--columns`."""
    named_columns = _assign_roles_by_name(columns, default_sample)
    if role_order:
        return _assign_roles_by_order(file, named_columns, role_order, default_sample)
    if unnamed_columns := [column.column_index + 1 for column in columns if not column.name]:
        raise GpumethError(
            f"Column {unnamed_columns[0]} of {file} has values but no name. Name it, or give the "
            "order of each sample's columns, as in --columns unmeth,meth,p."
        )
    if measures := _select_single_array_measures(file, columns, default_sample):
        return measures
    return _mark_statistic_columns(_unify_sample_names(_reset_spurious_roles(named_columns)))


def parse_file_name_roles(file_name: str) -> tuple[set[str], str]:
    """Return the roles in `file_name`, and the normalized remainder of the name."""
    roles, remainder = set(), file_name
    while (parsed_name := parse_column_name(remainder)).role != VALUES:
        roles.add(parsed_name.role)
        remainder = f"{parsed_name.prefix}/0/{parsed_name.suffix}"
    return roles, normalize_column_name(remainder.replace("/0/", ""))
