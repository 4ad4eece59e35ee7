"""Reading of sample sheets, and matching of their rows to samples."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.io.compression import FileType, detect_file_type
from gpumeth.io.delimited import TextTable, normalize_column_name, read_long_table, read_tabs
from gpumeth.io.geo_metadata import METADATA_FILE_TYPES, build_geo_column_values, read_geo_series
from gpumeth.io.sample_sheet.layout import build_sheet_columns, find_data_section, is_permuted_range
from gpumeth.io.sample_source import parse_sentrix_id
from gpumeth.utils.messages import get_logger
from gpumeth.utils.type_inference import as_text

log = get_logger(__name__)

CATEGORY_HEADERS = {
    "slide": ("slide", "sentrixid", "sentrixbarcode", "sentrixbarcodea", "slideid"),
    "position": ("position", "sentrixposition", "sentrixpositiona", "array", "arrayid"),
    "plate": ("plate", "sampleplate"),
}
SAMPLE_ID_HEADERS = (
    "sampleid",
    "basename",
    "barcode",
    "sample",
    "gsmid",
    "geoaccession",
    "samplename",
    "id",
)
_POSITION = r"(?i:R\d\dC\d\d|[A-L])?"
_KNOWN_HEADERS = {*SAMPLE_ID_HEADERS, *(n for names in CATEGORY_HEADERS.values() for n in names)}


@dataclass
class SampleSheet:
    """A table of text, indexed by line number. A missing value is an empty string.

    For a workbook with several tabs, it holds the first until `match_sheet_rows` selects one.
    """

    name: str
    table: pd.DataFrame
    row_labels: pd.Series | None = None  # unnamed integers that may be the ids
    has_row_numbers: bool = False  # they are not a column of `table`
    workbook: "Workbook | None" = None

    def find_category_column(self, name: str) -> pd.Series | None:
        """Return the slide, position or plate column under any of its `CATEGORY_HEADERS`."""
        for header in CATEGORY_HEADERS[name]:
            for column in self.table.columns:
                if normalize_column_name(column) == header:
                    text = self.table[column].str.replace(r"[.,]0+$", "", regex=True)
                    if name != "position":
                        return text
                    # A column named Array may instead hold "EPIC".
                    if "array" not in header or text.str.fullmatch(_POSITION).all():
                        return text.str.upper()
        return None


@dataclass(frozen=True)
class Workbook:
    path: Path
    tabs: dict[str, SampleSheet] = field(default_factory=dict)
    error_messages: list[str] = field(default_factory=list)  # of tabs that failed to parse


def _build_sheet(name: str, table: TextTable, *, from_frame: bool = False) -> SampleSheet:
    frame, labels = build_sheet_columns(name, table)
    if labels is not None:
        has_ids = any(
            normalize_column_name(column) in SAMPLE_ID_HEADERS for column in frame.columns
        )
        # A file's small integers may be R's row numbers, also if they are a subset or reordered.
        is_small = not from_frame and labels.str.len().max() < 5
        starts = (0,) if from_frame else (0, 1)
        if not (has_ids or is_small or any(is_permuted_range(labels, start) for start in starts)):
            return SampleSheet(name, frame, labels[frame.index])
    if frame.columns.empty:
        raise GpumethError(f"{name} has only row numbers. Name its column of ids sample_id.")
    return SampleSheet(name, frame.drop_duplicates(), has_row_numbers=labels is not None)


def _read_workbook(path: Path, sheet_name: str | None) -> SampleSheet:
    tabs, workbook = read_tabs(path, sheet_name), Workbook(path)
    for tab_name, rows in tabs.items():
        label = str(path) if len(tabs) == 1 else f"{path} (tab {tab_name})"
        try:
            section = find_data_section(TextTable(rows, ""), _KNOWN_HEADERS)
            workbook.tabs[tab_name] = _build_sheet(label, section)
        except GpumethError as error:
            workbook.error_messages.append(str(error))
    if not workbook.tabs:
        raise GpumethError(" ".join(workbook.error_messages) or f"{path} is empty.")
    return replace(next(iter(workbook.tabs.values())), workbook=workbook if len(tabs) > 1 else None)


def read_sample_sheet(path: Path, sheet_name: str | None = None) -> SampleSheet:
    """Read a sample sheet. `sheet_name` chooses the tab of a workbook."""
    if (file_type := detect_file_type(path)) is FileType.WORKBOOK or sheet_name is not None:
        return _read_workbook(path, sheet_name)
    if file_type in METADATA_FILE_TYPES:
        series = read_geo_series(path, file_type)
        records = [
            {"geo_accession": s.accession}
            | s.get_phenotypes()
            | build_geo_column_values(series.accession, s)
            for s in series.samples
        ]
        return SampleSheet(
            str(path), pd.DataFrame(records, range(1, len(records) + 1), dtype="str").fillna("")
        )
    table = read_long_table(path)
    if not table.rows:
        raise GpumethError(f"{path} is empty.")
    return _build_sheet(str(path), find_data_section(table, _KNOWN_HEADERS))


def convert_frame_to_sheet(frame: pd.DataFrame) -> SampleSheet:
    if frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex):
        # Filtering or sorting a frame leaves its row numbers as an unnamed integer index.
        is_numbered = frame.index.dtype.kind in "iu"
        index_name = frame.index.name or ("" if is_numbered else "sample_id")
        frame = frame.reset_index(names=[index_name], allow_duplicates=True)
    columns = [as_text(frame.iloc[:, index]) for index in range(frame.shape[1])]
    rows = [[str(name) for name in frame.columns], *map(list, zip(*columns, strict=True))]
    return _build_sheet("the sample table", TextTable(list(enumerate(rows)), ""), from_frame=True)


def _normalize_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def _normalize_sample_key(name: str) -> str:
    """Return `name` in lower case, without directories or an IDAT suffix."""
    return re.sub(r"^.*[/\\]|_(grn|red)\.idat(\.gz)?$", "", _normalize_case(name))


def _build_sample_aliases(samples: pd.DataFrame, prefix: str) -> dict[str, set[str]]:
    """Map each alias (sample id, Sentrix name or GEO accession) to the ids of its samples."""
    aliases: dict[str, set[str]] = defaultdict(set)
    sentrix_columns = samples.reindex(columns=["slide", "position"], fill_value="")
    for sample, slide, position in sentrix_columns.itertuples():
        base_id = sample.removeprefix(prefix)
        accession = re.match(r"GSM\d+", base_id)
        sentrix_names = [
            "_".join(parts) for parts in (parse_sentrix_id(sample), (slide, position)) if all(parts)
        ]
        for alias in (sample, base_id, *sentrix_names, *([accession[0]] if accession else [])):
            aliases[_normalize_case(alias)].add(sample)
    return aliases | {sample: {sample} for sample in samples.index}


def _iter_key_columns(sheet: SampleSheet) -> Iterable[tuple[str, pd.Series]]:
    slide, position = sheet.find_category_column("slide"), sheet.find_category_column("position")
    if slide is not None and position is not None:
        yield "slide and position", slide + "_" + position
    ranks = {name: rank for rank, name in enumerate(SAMPLE_ID_HEADERS)}
    for column in sorted(
        sheet.table.columns, key=lambda c: ranks.get(normalize_column_name(c), len(ranks))
    ):
        values = sheet.table[column]
        # Ages or row numbers can equal numeric sample names by chance.
        if normalize_column_name(column) in ranks or not values.str.fullmatch(r"\d{0,4}").all():
            yield column, values
    if sheet.row_labels is not None:
        yield "row names", sheet.row_labels


def _select_key_column(sheet: SampleSheet, lines_by_key: dict[str, dict[str, list[int]]]) -> str:
    """Return the key that matches the most samples without contradicting a higher-ranked key.

    A column of twins or matched controls also holds sample ids, but in other rows.
    """
    best_label = ""
    for label, lines in lines_by_key.items():
        best_lines = lines_by_key.get(best_label, {})
        conflicting_id = next(
            (s for s in lines if s in best_lines and not set(lines[s]) & set(best_lines[s])), None
        )
        if conflicting_id and normalize_column_name(label) in SAMPLE_ID_HEADERS:
            raise GpumethError(
                f"In {sheet.name}, {conflicting_id} is on line {best_lines[conflicting_id][0]} by "
                f"{best_label} and on line {lines[conflicting_id][0]} by {label}. Correct one, or "
                "remove its column."
            )
        if not conflicting_id and len(lines) > len(best_lines):
            best_label = label
    return best_label


def _find_lines(
    sheet: SampleSheet, aliases: dict[str, set[str]]
) -> dict[str, dict[str, list[int]]]:
    """Return, for each possible key column, the lines on which it names each sample."""
    lines_by_key: dict[str, dict[str, list[int]]] = {}
    for label, keys in _iter_key_columns(sheet):
        lines_by_key[label] = defaultdict(list)
        for line, key in keys.items():
            for sample in aliases.get(key) or aliases.get(_normalize_sample_key(key), set()):
                lines_by_key[label][sample].append(int(line))  # type: ignore[call-overload]
    return lines_by_key


def _select_matching_tab(
    workbook: Workbook, samples: pd.DataFrame, aliases: dict[str, set[str]]
) -> SampleSheet:
    names = [name for name, tab in workbook.tabs.items() if any(_find_lines(tab, aliases).values())]
    if len(names) > 1:
        raise GpumethError(
            f"{workbook.path} has several tabs that match the samples: {format_list(names)}. "
            "Choose one with --sheet-name."
        )
    if not names:
        reasons = [_format_no_match_error(tab, samples) for tab in workbook.tabs.values()]
        raise GpumethError("\n".join([*workbook.error_messages, *reasons]))
    log.info(f"Using tab {names[0]} of {workbook.path}.")
    return workbook.tabs[names[0]]


def match_sheet_rows(sheet: SampleSheet, samples: pd.DataFrame, prefix: str = "") -> pd.Series:
    """Return the line number of each matched sample. Rows are joined by name, never by order.

    If `sheet` is a workbook with several tabs, it is switched to the matching tab.
    """
    aliases = _build_sample_aliases(samples, prefix)
    if sheet.workbook:
        tab = _select_matching_tab(sheet.workbook, samples, aliases)
        sheet.name, sheet.table, sheet.row_labels = tab.name, tab.table, tab.row_labels
    lines_by_key = _find_lines(sheet, aliases)
    label = _select_key_column(sheet, lines_by_key)
    if not label:
        raise GpumethError(_format_no_match_error(sheet, samples))
    lines = lines_by_key[label]
    for sample, (first_line, *other_lines) in lines.items():
        if other_lines:
            pair = sheet.table.loc[[first_line, other_lines[0]]]
            raise GpumethError(
                f"Lines {first_line} and {other_lines[0]} of {sheet.name} both describe {sample}, "
                f"and they differ in {format_list(pair.columns[pair.nunique() > 1])}. Keep one."
            )
    matched_lines = pd.Series({sample: first_line for sample, (first_line,) in lines.items()})
    if len(unmatched_lines := sheet.table.index.difference(pd.Index(matched_lines))):
        names = dict(_iter_key_columns(sheet))[label][unmatched_lines]
        log.warning(
            f"{sheet.name} has {format_count(len(unmatched_lines), 'row')} with no sample: "
            f"{format_list(names)}."
        )
    return matched_lines


def _format_no_match_error(sheet: SampleSheet, samples: pd.DataFrame) -> str:
    slide = sheet.find_category_column("slide")
    if slide is not None and slide.str.contains(r"(?i)^\d[.,]\d+E\+?\d+$").any():
        return (
            f"A spreadsheet has rounded the slide numbers in {sheet.name} (to {slide.iloc[0]}), so "
            "it matches no sample. Format that column as text and enter them again."
        )
    return (
        f"{sheet.name} matches no sample. It needs Sentrix_ID and Sentrix_Position, or a column "
        f"named sample_id with ids such as {format_list(samples.index, 3)}. "
        f"Its columns: {format_list(sheet.table.columns)}."
    )
