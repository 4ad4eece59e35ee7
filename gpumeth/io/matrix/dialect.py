"""Detection of a text table's separator, header, ids and numeric columns from its first lines."""

import re
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.compression import translate_read_errors
from gpumeth.io.delimited import (
    MISSING_VALUE_TOKENS,
    detect_separator,
    iter_file_lines,
    normalize_column_name,
    split_line,
    validate_text,
)
from gpumeth.io.matrix.column_roles import (
    DETECTION,
    INTENSITY_THRESHOLD,
    VALUES,
    MatrixColumn,
    parse_column_name,
)
from gpumeth.io.matrix.header_rows import join_header_rows
from gpumeth.io.virtual_files import SourceFile

PROBE_ID = re.compile(r"(cg|rs|mu|rp|uk)\d+(_\w+)?$|ch\.|nv-|ctl[_-]")
PROBE_ID_HEADERS = {"probeid", "probe", "idref", "ilmnid", "targetid", "cpg", "cpgid"}
SAMPLE_HEADERS = ("sampleid", "sample", "id", "geoaccession", "basename", "samplename")
# Missing values in numeric columns. "n. def." is written by GenomeStudio in a German locale.
MISSING_NUMBER_TOKENS = {word.lower() for word in MISSING_VALUE_TOKENS} | {
    *(".", "-", "none", "<na>", "n. def.", "#div/0!", "#value!", "#num!")
}
_INTEGER = re.compile(r"(\d+)([.,]0+)?")
SECTION_HEADER = re.compile(r'"?\[[\w ]+\]')

_ANNOTATION_HEADER = re.compile(
    r"index|row|rowid|rownumber|unnamed\d+|chr|chromosome|mapinfo|pos|position|start|end|"
    r"genomebuild|(probeid|address)[ab]?(id)?|address[ab]id|coordinate36|chromosome36|"
    r"ucsc(refgene|cpgisland)\w+|relationtoucsccpgisland|probesnps(10)?|(random|methyl27)loci|"
    r"regulatoryfeature\w+|phantom[45]?|hmmisland|enhancer|dmr|dhs|strand|nextbase|colorchannel|"
    r"(genomic|cgi)coordinate|positiontotss|featuretype|gene(symbol|type|id)|transcriptid"
)
_NUMBER = re.compile(
    r"[-+]?((\d[\d.,]*|\d{1,3}(\s\d{3})+([.,]\d+)?|[.,]\d+)(e[-+]?\d+)?%?|inf)", re.IGNORECASE
)
# A number with a comparison sign or a significance mark. Its column counts as numeric.
_MARKED_NUMBER = re.compile(rf"[<>≤≥]?=? ?{_NUMBER.pattern}\**", re.IGNORECASE)
_DETECTION_LINE_COUNT = 200
_DETECTION_BYTES = 400_000
_MAX_ROW_NUMBER_COLUMNS = 3  # each program that a table passes through may add one
_MAX_EMPTY_LINES = 100_000


class NotATableError(GpumethError):
    """The file is intact, but is not a table of probes by samples."""


@dataclass(frozen=True)
class TableLayout:
    """The layout of a text table. If `is_transposed`, `columns` are probes and rows are samples."""

    file: SourceFile
    separator: str
    decimal_marks: str  # the marks that are accepted
    thousands_separator: str
    data_offset: int  # in bytes
    column_count: int
    line_bytes: int
    id_index: int
    columns: list[MatrixColumn]
    skipped_names: list[str]
    is_transposed: bool
    has_infinium_ids: bool


RowsByOffset = dict[int, list[str]]  # keyed by byte offset


def _read_head_lines(file: SourceFile) -> dict[int, str]:
    """Return the first lines by byte offset. In a GenomeStudio report, skip other sections."""
    lines: dict[int, str] = {}
    offset = total_bytes = empty_count = 0
    is_other_section = False
    with closing(iter_file_lines(file)) as all_lines:
        for line in all_lines:
            start, offset = offset, offset + len(line.encode(errors="surrogateescape"))
            if section := SECTION_HEADER.match(line := line.removeprefix("\ufeff")):
                if any(re.search(r"\bcg\d", previous_line) for previous_line in lines.values()):
                    break
                is_other_section = bool(re.search("(?i)control|group|samples table", section[0]))
                lines.clear()
            elif not line.strip():
                if (empty_count := empty_count + 1) > _MAX_EMPTY_LINES:
                    break
            elif not is_other_section and not line.lstrip(' "').startswith("!"):
                lines[start], total_bytes = line, total_bytes + len(line)
                has_enough_bytes = total_bytes > _DETECTION_BYTES * (1 if len(lines) > 20 else 20)
                if len(lines) >= _DETECTION_LINE_COUNT or (has_enough_bytes and len(lines) > 3):
                    break
    return lines


def _is_value(cell: str) -> bool:
    return bool(_MARKED_NUMBER.fullmatch(cell)) or cell.lower() in MISSING_NUMBER_TOKENS


def _is_probe_header(row: list[str]) -> bool:
    non_empty = [cell for cell in row[:2000] if cell]
    probe_ids = {cell for cell in non_empty if PROBE_ID.match(cell)}
    return len(probe_ids) >= max(2, len(non_empty) / 2) and not any(map(_is_value, non_empty))


def _find_any_data_row(file: SourceFile, rows: RowsByOffset) -> tuple[int, int]:
    """Return the offset of an unambiguous data row, and the index of its probe id column."""
    for offset, row in rows.items():
        index = next((index for index, cell in enumerate(row) if PROBE_ID.match(cell)), None)
        if index is not None and len(row) > 1:
            return offset, index
    if any(
        normalize_column_name(cell) == "sentrixposition" for row in rows.values() for cell in row
    ):
        raise NotATableError(f"{file} is a sample sheet. Give it as --samples.")
    # The ids of a custom array can be any text.
    for offset, row in reversed(list(rows.items())[1:]):
        indices = [index for index, cell in enumerate(row) if not _is_value(cell)]
        if indices and any(_NUMBER.fullmatch(cell) for cell in row[indices[0] :]):
            return offset, indices[0]
    raise NotATableError(
        f"{file} is not a table of probes by samples: no row has a probe id followed by numbers."
    )


def _find_first_data_row(file: SourceFile, rows: RowsByOffset) -> tuple[int, int]:
    """Return the offset of the first data row, and the index of its probe id column."""
    data_offset, id_index = _find_any_data_row(file, rows)
    width = len(rows[data_offset])
    preceding_offsets = [offset for offset in rows if offset < data_offset]
    while len(preceding_offsets) > 1 and len(row := rows[preceding_offsets[-1]]) == width:
        name, values = normalize_column_name(row[id_index]), row[id_index + 1 :]
        if not name or name in PROBE_ID_HEADERS or 2 * sum(map(_is_value, values)) <= len(values):
            break
        # Integers may be sample names, unless a complete header precedes them.
        has_header = any(
            sum(map(bool, rows[offset])) >= max(width - 1, 2) for offset in preceding_offsets[:-1]
        )
        if not has_header and all(cell.isdigit() for cell in values):
            break
        data_offset = preceding_offsets.pop()
    return data_offset, id_index


def _find_header(
    file: SourceFile, rows: RowsByOffset, data_offset: int, id_index: int, role_count: int
) -> tuple[list[str], set[int]]:
    """Return the column names, and the indices of the columns that the header marks as annotation.

    Among the rows above the data, a title is shorter than the header, and a row of units has fewer
    distinct values.
    """
    width = len(rows[data_offset])
    preceding_rows = [
        row
        for offset, row in rows.items()
        # A lone cell is a title or comment, unless it is R's header for one column of values.
        if offset < data_offset and (any(row[1:]) or (len(row) < width and row[0][0] not in "#`"))
    ]
    if not preceding_rows:
        data = [row for offset, row in rows.items() if offset >= data_offset and len(row) == width]
        return _name_headerless_columns(file, data, id_index, role_count), set()
    if len(preceding_rows) > 1 and len(preceding_rows[-1]) == width:  # noqa: SIM102
        if joined_header := join_header_rows(preceding_rows[-2], preceding_rows[-1], id_index):
            return joined_header

    def score_header(row: list[str]) -> tuple[bool, int]:
        return len(row) >= width - 1 and not any(row[width:]), len(set(row) - {""})

    header = max(reversed(preceding_rows), key=score_header)
    return _align_header(file, header, rows[data_offset]), set()


def _name_headerless_columns(
    file: SourceFile, data: list[list[str]], id_index: int, role_count: int
) -> list[str]:
    """Return a header for a file of one sample: its betas, or `role_count` numeric columns."""
    header = [""] * len(data[0])
    indices = _find_numeric_columns(header, data, id_index)[0] or range(id_index + 1, len(header))
    if len(indices) != (role_count or 1) or not PROBE_ID.match(data[0][id_index]):
        raise NotATableError(
            f"{file} has no header. Add a first line that names the samples; or, if it holds one "
            "sample, give the order of its columns, as in --columns beta,p."
        )
    return ["value" if index in indices else "" for index in range(len(header))]


def _align_header(file: SourceFile, header: list[str], row: list[str]) -> list[str]:
    """Return `header` padded or trimmed to the length of `row`."""
    width = len(row)
    if len(header) < width - 1 or any(header[width:]):
        raise GpumethError(
            f"The header of {file} has {len(header)} cells, but the row that starts "
            f"{row[0][:30]!r} has {width}."
        )
    if len(header) == width - 1:
        # R omits the name of the first column; other programs end rows with a separator.
        has_id_header = normalize_column_name(header[0]) in (*PROBE_ID_HEADERS, *SAMPLE_HEADERS)
        has_trailing_separator = not row[-1] and has_id_header
        return [*header, ""] if has_trailing_separator else ["", *header]
    return header[:width]


def _detect_number_format(file: SourceFile, cells: list[str], separator: str) -> tuple[str, str]:
    """Return the decimal marks and the thousands separator. Raise `GpumethError` if ambiguous."""
    for mark, decimal in ((",", "."), (".", ",")):
        marked_cells = [cell for cell in cells if mark in cell]
        grouped_pattern = re.compile(rf"-?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{decimal}\d+)?")
        if marked_cells and all(grouped_pattern.fullmatch(cell) for cell in marked_cells):
            # If the mark were a decimal mark, few of the values would be integers.
            integer_count = sum(len(cell) == 3 and cell.isdigit() for cell in cells)
            has_enough_evidence = len(marked_cells) >= 10 and integer_count >= 3
            if has_enough_evidence or any(
                decimal in cell or cell.count(mark) > 1 for cell in marked_cells
            ):
                return decimal, mark
            raise GpumethError(
                f"{file} has numbers such as {marked_cells[0]}, where '{mark}' may separate "
                "thousands. Save it without thousands separators."
            )
    decimal_marks = "".join(mark for mark in ",." if any(mark in cell for cell in cells))
    has_spaces = any(len(cell.split()) > 1 for cell in cells)
    return decimal_marks or ".,".replace(separator, ""), " " if has_spaces else ""


def _check_column_number_format(
    file: SourceFile, name: str, cells: list[str], decimal_marks: str
) -> None:
    """Raise `GpumethError` if a signal column groups thousands with one of `decimal_marks`."""
    if not any(cell.isdigit() and int(cell) > INTENSITY_THRESHOLD for cell in cells):
        return
    for mark in decimal_marks:
        marked_cells = [cell for cell in cells if mark in cell]
        if marked_cells and all(
            re.fullmatch(rf"[1-9]\d{{0,2}}\{mark}\d{{3}}", cell) for cell in marked_cells
        ):
            raise GpumethError(
                f"Column {name} of {file} has numbers such as {marked_cells[0]}, where '{mark}' "
                "may separate thousands, although it marks decimals in other columns. Save the "
                "table without thousands separators."
            )


def _parse_number(cell: str, decimal_marks: str, thousands_separator: str) -> float:
    try:
        digits = "".join(cell.replace(thousands_separator, "").split())
        return float(digits.replace(decimal_marks[0], ".").rstrip("%"))
    except ValueError:
        return 0.0


def is_annotation_header(name: str) -> bool:
    return bool(_ANNOTATION_HEADER.fullmatch(normalize_column_name(name)))


def _is_row_number_column(name: str, cells: list[str], is_leading: bool) -> bool:
    """Return whether `cells` are distinct integers if `is_leading`, else consecutive integers."""
    if not all(map(_INTEGER.fullmatch, cells)) or parse_column_name(name).role != VALUES:
        return False
    numbers = [_INTEGER.sub(r"\1", cell) for cell in cells]
    if is_leading:
        return len(set(numbers)) == len(numbers)
    return len(numbers) > 2 and {int(b) - int(a) for a, b in pairwise(numbers)} == {1}


def _find_numeric_columns(
    header: list[str], data: list[list[str]], id_index: int
) -> tuple[list[int], list[str]]:
    """Return the indices of the numeric sample columns, and the names of the skipped columns."""
    indices, skipped_names = [], []
    for index, name in enumerate(header):
        cells = [row[index] for row in data if row[index].lower() not in MISSING_NUMBER_TOKENS]
        is_leading = index < id_index <= _MAX_ROW_NUMBER_COLUMNS and id_index < len(header) - 1
        if (
            index == id_index
            or not (name or cells)
            or _is_row_number_column(name, cells, is_leading)
        ):
            continue
        # P-values that cannot be parsed are an error: skipping them would disable detection.
        is_text = 2 * sum(map(_is_value, cells)) < len(cells) and not (
            parse_column_name(name).role == DETECTION
            and all(re.search(r"\d", cell) for cell in cells)
        )
        if is_text or is_annotation_header(name):
            skipped_names.append(name)
        else:
            indices.append(index)
    return indices, skipped_names


def find_sample_id_column(
    header: list[str], data: list[list[str]], other_indices: list[int]
) -> int | None:
    """Return the index, among `other_indices`, of the column most likely to hold sample ids."""

    def rank_column(index: int) -> tuple[bool, bool, bool]:
        cells = [row[index] for row in data]
        has_id_header = normalize_column_name(header[index]) in SAMPLE_HEADERS
        return not has_id_header, len(set(cells)) < len(cells), all(map(_is_value, cells))

    return min(other_indices, key=rank_column, default=None)


def detect_table_layout(
    file: SourceFile, *, allow_custom_ids: bool, role_count: int = 0
) -> TableLayout:
    """Detect the layout of `file`, which must have Infinium probe ids unless `allow_custom_ids`.

    `role_count` is the length of `--columns`.
    """
    lines = _read_head_lines(file)
    with translate_read_errors(file):
        separator = detect_separator([line[:20_000] for line in lines.values()])
        rows = {offset: split_line(line, separator) for offset, line in lines.items()}
    rows = {offset: row for offset, row in rows.items() if any(row)}
    if not rows:
        raise NotATableError(f"{file} is empty.")
    validate_text(file, next(iter(lines.values()))[:2])
    has_infinium_ids = any(PROBE_ID.match(cell) for row in rows.values() for cell in row)
    if not allow_custom_ids and not has_infinium_ids:
        raise NotATableError(f"{file} has no Infinium probe ids.")
    probe_header_offset = next(
        (offset for offset, row in rows.items() if _is_probe_header(row)), None
    )
    data_offsets = [
        offset
        for offset in rows
        if probe_header_offset is not None and offset > probe_header_offset
    ]
    if (
        probe_header_offset is not None
        and data_offsets
        and not _is_probe_header(rows[data_offsets[0]])
    ):
        data_offset = data_offsets[0]
        header = _align_header(file, rows[probe_header_offset], rows[data_offset])
        data = [rows[offset] for offset in data_offsets if len(rows[offset]) == len(header)]
        indices = [index for index, name in enumerate(header) if PROBE_ID.match(name)]
        other_indices = sorted(set(range(len(header))) - set(indices))
        id_index = find_sample_id_column(header, data, other_indices)
        if id_index is None:
            raise GpumethError(f"{file} has probes in columns, but no column of sample names.")
        skipped_names = [
            header[index] for index in other_indices if index != id_index and header[index]
        ]
        sampled_indices = indices[:2000]
    else:
        probe_header_offset = None
        data_offset, id_index = _find_first_data_row(file, rows)
        header, annotation_indices = _find_header(file, rows, data_offset, id_index, role_count)
        data = [
            row for offset, row in rows.items() if offset >= data_offset and len(row) == len(header)
        ]
        indices, skipped_names = _find_numeric_columns(header, data, id_index)
        skipped_names += [header[index] for index in indices if index in annotation_indices]
        sampled_indices = indices = [index for index in indices if index not in annotation_indices]
    validate_text(file, "".join(header))
    if not indices:
        raise NotATableError(
            f"{file} has no column of numbers. Its columns: {format_list(header)}."
        )
    numbers = {p: [row[p] for row in data if _NUMBER.fullmatch(row[p])] for p in sampled_indices}
    number_format = _detect_number_format(
        file, [cell for cells in numbers.values() for cell in cells], separator
    )
    for index, cells in numbers.items():
        _check_column_number_format(file, header[index], cells, number_format[0])
    max_values = {
        index: max(_parse_number(cell, *number_format) for cell in cells)
        for index, cells in numbers.items()
        if cells
    }
    return TableLayout(
        file=file,
        separator=separator,
        decimal_marks=number_format[0],
        thousands_separator=number_format[1],
        data_offset=data_offset,
        column_count=len(header),
        line_bytes=max(map(len, lines.values())),
        id_index=id_index,
        columns=[
            MatrixColumn(p, header[p], "", VALUES, max_values.get(p, float("nan"))) for p in indices
        ],
        skipped_names=list(dict.fromkeys(skipped_names)),
        is_transposed=probe_header_offset is not None,
        has_infinium_ids=has_infinium_ids,
    )
