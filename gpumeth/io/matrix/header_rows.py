"""Two-row headers, with samples in one row and roles in the other."""

import re
from collections import defaultdict

from gpumeth.io.delimited import normalize_column_name
from gpumeth.io.matrix.column_roles import VALUES, parse_column_name

# Labels of the id column that distinguish a row of sample names from a title.
_SAMPLE_ROW_LABELS = ("", "hybridizationref", "scanref", "sample", "sampleid", "samplename")


def _get_bare_role(cell: str) -> str | None:
    role, prefix, suffix = parse_column_name(cell)
    return None if role == VALUES or prefix or suffix else role


def _fill_merged_cells(cells: list[str]) -> list[str]:
    filled = list(cells)
    for index in range(1, len(filled)):
        filled[index] = filled[index] or filled[index - 1]
    return filled


def _join_names(samples: list[str], labels: list[str]) -> list[str | None] | None:
    """Return "sample role" per column, with None for annotation; or None if samples differ in
    roles.
    """
    roles = list(map(_get_bare_role, labels))
    roles_by_sample = defaultdict(list)
    for sample, role in zip(samples, roles, strict=True):
        if role:
            roles_by_sample[sample].append(role)
    role_sets = {tuple(sorted(sample_roles)) for sample_roles in roles_by_sample.values()}
    if "" in roles_by_sample or len(role_sets) != 1:
        return None
    if any(map(_get_bare_role, roles_by_sample)):
        return None
    columns = zip(samples, labels, roles, strict=True)
    return [f"{sample} {label}" if role else None for sample, label, role in columns]


def join_header_rows(
    upper: list[str], lower: list[str], id_index: int
) -> tuple[list[str], set[int]] | None:
    """Return the column names and annotation indices, or None if the rows are not a header."""
    start = id_index + 1
    lower = [re.sub(r"(?<=\w) \([MU]\)$", "", cell) for cell in lower]  # as on TCGA's signals
    upper = (upper + [""] * len(lower))[: len(lower)]
    upper_labels = [cell for cell in upper[start:] if cell]
    is_title = normalize_column_name(upper[id_index]) not in _SAMPLE_ROW_LABELS
    if not upper_labels or (len(upper_labels) == 1 and is_title):
        return None
    filled_labels = _fill_merged_cells(upper[start:])
    if all(map(_get_bare_role, upper_labels)):
        names = _join_names(lower[start:], filled_labels)
    else:
        names = _join_names(filled_labels, lower[start:])
        samples = {sample for sample, name in zip(filled_labels, names or (), strict=False) if name}
        # A title that holds separators has words above columns without a role.
        names = names if samples == set(upper_labels) or len(samples) > 1 else None
    if names is None:
        return None
    header = [name or label for name, label in zip(names, lower[start:], strict=True)]
    return lower[:start] + header, {i for i, name in enumerate(names, start) if name is None}
