"""GEO series and sample metadata, parsed from a series matrix, SOFT or MINiML file."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from urllib.parse import unquote
from xml.etree import ElementTree

from gpumeth.errors import GpumethError
from gpumeth.io.compression import FileType, open_input, open_utf8
from gpumeth.io.decoding import decode_text
from gpumeth.io.delimited import (
    MAX_LINE_BYTES,
    MISSING_VALUE_TOKENS,
    create_line_length_error,
    iter_file_lines,
    normalize_column_name,
)
from gpumeth.io.sample_source import parse_sentrix_id
from gpumeth.io.virtual_files import ScratchFile, SourceFile, VirtualFile, iter_chunks

METADATA_FILE_TYPES = (FileType.MATRIX, FileType.SOFT, FileType.MINIML)
_DEFAULT_KEY = "characteristics"
_SLIDE_KEYS = ("slide", "sentrixid", "sentrixbarcode", "slideid", "chip", "chipid", "beadchip")
_POSITION_KEYS = ("position", "sentrixposition", "array", "arrayposition", "chipposition")
_SOFT_METADATA_LINE = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?[!^#].*\n")


def _get_file_name(url: str) -> str:
    """Return the last component of `url`. It is resolved in GEO's directory, never followed."""
    return unquote(url).rpartition("/")[2]


@dataclass
class GeoSample:
    accession: str = ""
    title: str = ""
    source: str = ""
    organism: str = ""
    platform: str = ""
    descriptions: list[str] = field(default_factory=list)
    characteristics: list[tuple[str, str]] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    has_table: bool = True
    table_file: str = ""  # in MINiML, where the table file has no header row
    table_header: list[str] = field(default_factory=list)

    def add_entry(self, key: str, value: str) -> None:
        """Record one `!Sample_<key>` entry."""
        key = re.sub(r"(_ch1|_\d+)$", "", key.lower())
        attribute_names = {
            "geo_accession": "accession",
            "title": "title",
            "source_name": "source",
            "organism": "organism",
            "platform_id": "platform",
        }
        if not value:
            return
        if key in attribute_names:
            setattr(self, attribute_names[key], value)
        elif key == "description":
            self.descriptions.append(value)
        elif key == "supplementary_file" and value.upper() != "NONE":
            self.files.append(_get_file_name(value))
        elif key == "data_row_count":
            self.has_table = value != "0"
        elif key == "characteristics":
            # Older records have several characteristics in one cell.
            parts = [part for part in value.split(";") if part.strip()]
            for part in parts if all(": " in part for part in parts) else [value]:
                name, colon, text = part.partition(": " if ": " in part else ":")
                has_key = colon and name.strip()
                self.characteristics.append((name.strip(), text.strip()) if has_key else ("", part))

    def get_phenotypes(self) -> dict[str, str]:
        """Return the characteristics by key. Duplicate keys are numbered, so no value is lost."""
        key_counts: Counter[str] = Counter()
        phenotypes = {}
        for key, value in self.characteristics:
            key_counts[key := key or _DEFAULT_KEY] += 1
            phenotypes[key if key_counts[key] == 1 else f"{key} ({key_counts[key]})"] = value
        phenotypes |= {
            "geo_organism": self.organism,
            "geo_description": "; ".join(self.descriptions),
        }
        return {
            key: value for key, value in phenotypes.items() if value not in MISSING_VALUE_TOKENS
        }

    def find_sentrix_id(self) -> tuple[str, str]:
        """Return the slide and position, or empty strings if they are absent or conflicting."""
        values_by_key = {normalize_column_name(key): value for key, value in self.characteristics}
        joined_ids = [
            f"{values_by_key.get(a)}_{values_by_key.get(b)}"
            for a in _SLIDE_KEYS
            for b in _POSITION_KEYS
        ]
        characteristics = [*values_by_key.values(), *joined_ids]
        for texts in (self.files, [self.title, *self.descriptions], characteristics):
            if matches := set(map(parse_sentrix_id, texts)) - {("", "")}:
                return matches.pop() if len(matches) == 1 else ("", "")
        return "", ""


@dataclass
class GeoSeries:
    accession: str = ""
    samples: list[GeoSample] = field(default_factory=list)
    subseries: list[str] = field(default_factory=list)  # of a SuperSeries
    files: list[str] = field(default_factory=list)
    tables: list[VirtualFile] = field(default_factory=list)  # copied out of a SOFT file

    def add_entry(self, key: str, value: str) -> None:
        if key == "geo_accession":
            self.accession = value
        elif key == "supplementary_file" and value:
            self.files.append(_get_file_name(value))
        elif key == "relation" and (match := re.match(r"SuperSeries of: *(GSE\d+)", value)):
            self.subseries.append(match[1])


def _decode_line(line: bytes) -> str:
    """Decode and strip `line`. GEO keeps submitters' bytes, so the encoding can vary by line."""
    return decode_text(line, "replace").strip(" \t\r\n")


def _split_matrix_line(line: str, separator: str) -> list[str]:
    if separator == "\t":  # GEO does not escape the quotes inside its cells
        cells = (cell.strip() for cell in line.split("\t"))
        return [re.sub('^"(.*)"$', r"\1", cell).replace('""', '"').strip() for cell in cells]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]


def _read_series_matrix(file: SourceFile) -> GeoSeries:
    series, samples_by_index = GeoSeries(), defaultdict[int, GeoSample](GeoSample)
    with closing(iter_file_lines(file)) as lines:
        for line in (_decode_line(line.encode(errors="surrogateescape")) for line in lines):
            if line.lstrip('" ').startswith("!series_matrix_table_begin"):
                header, first_row = next(lines, ""), next(lines, "")
                is_empty = "!series_matrix_table_end" in header + first_row[:40]
                break
            if match := re.match(r'(?i)"? *!(Series|Sample)_([^\t,;"]+)"? *([\t,;])', line):
                for index, cell in enumerate(_split_matrix_line(line[match.end() :], match[3])):
                    record = series if match[1].lower() == "series" else samples_by_index[index]
                    record.add_entry(match[2].strip().lower(), cell)
        else:
            raise GpumethError(f"{file} is truncated: it has no table. Download it again.")
    series.samples = [sample for sample in samples_by_index.values() if sample.accession]
    for sample in series.samples:
        sample.has_table &= not is_empty
    return series


def _iter_soft_chunks(file: SourceFile) -> Iterator[tuple[str, bytes]]:
    """Yield (line, b"") for each metadata line, and ("", rows) for each block of table rows."""
    remainder = b""
    with open_utf8(file) as stream:
        for chunk in chain(iter_chunks(stream), [b"\n"]):
            text, _, remainder = (remainder + chunk).rpartition(b"\n")
            if len(remainder) > MAX_LINE_BYTES:
                raise create_line_length_error(file)
            text, offset = text + b"\n", 0
            has_metadata = b"!" in text or b"^" in text or b"#" in text
            for match in _SOFT_METADATA_LINE.finditer(text) if has_metadata else ():
                yield "", text[offset : match.start()]
                yield _decode_line(match[0]), b""
                offset = match.end()
            yield "", text[offset:]


def _read_soft(file: SourceFile, scratch: ScratchFile | None) -> GeoSeries:
    series = GeoSeries()
    record: GeoSeries | GeoSample | None = None
    chunks = _iter_soft_chunks(file)

    def iter_table_rows() -> Iterator[bytes]:
        for line, rows in chunks:
            if line.lower().startswith("!sample_table_end"):
                return
            yield rows
        raise GpumethError(f"{file} is truncated inside a table. Download it again.")

    for line, _ in chunks:
        key, _, value = (part.strip() for part in line.partition("="))
        if key.upper() == "^SAMPLE":
            series.samples.append(record := GeoSample(value, has_table=False))
        elif key.startswith("^"):
            record = series if key.upper() == "^SERIES" else None
            series.accession = value if record else series.accession
        elif key.lower() == "!sample_table_begin" and isinstance(record, GeoSample):
            record.has_table = True
            if scratch:
                label = f"{file}/{record.accession}"
                series.tables.append(scratch.add_virtual_file(label, file, iter_table_rows()))
        elif record and key.startswith("!"):
            record.add_entry(key.partition("_")[2], value)
    return series


def _parse_miniml_sample(element: ElementTree.Element) -> GeoSample:
    def find_texts(path: str) -> list[str]:
        return [(child.text or "").strip() for child in element.iterfind(path)]

    sample = GeoSample(element.get("iid", ""))
    for key, path in (
        ("geo_accession", "{*}Accession"),
        ("title", "{*}Title"),
        ("source_name", "{*}Channel/{*}Source"),
        ("organism", "{*}Channel/{*}Organism"),
        ("description", "{*}Description"),
        ("supplementary_file", "{*}Supplementary-Data"),
    ):
        for line in (line for text in find_texts(path) for line in text.splitlines()):
            sample.add_entry(key, line.strip())
    for child in element.iterfind("{*}Channel/{*}Characteristics"):
        if tag := child.get("tag", "").strip():
            sample.characteristics.append((tag, (child.text or "").strip()))
        else:
            sample.add_entry("characteristics", (child.text or "").strip())
    for child in element.iterfind("{*}Platform-Ref"):
        sample.platform = child.get("ref", "")
    sample.table_file = "".join(find_texts("{*}Data-Table/{*}External-Data"))
    sample.table_header = find_texts("{*}Data-Table/{*}Column/{*}Name")
    sample.has_table = bool(sample.table_file)
    return sample


def _read_miniml(file: SourceFile) -> GeoSeries:
    series = GeoSeries()
    parser: ElementTree.XMLPullParser[ElementTree.Element] = ElementTree.XMLPullParser()
    try:
        with open_input(file) as stream:
            for chunk in iter_chunks(stream):
                if b"<!ENTITY" in chunk:
                    raise ElementTree.ParseError("it defines entities, which MINiML never does")
                parser.feed(chunk)
                for _, element in parser.read_events():  # type: ignore[misc]
                    assert isinstance(element, ElementTree.Element)
                    name = element.tag.rpartition("}")[2]
                    if name == "Sample":
                        series.samples.append(_parse_miniml_sample(element))
                        element.clear()
                    elif name == "Series":
                        series.accession = element.get("iid", "")
                        for relation in element.iterfind("{*}Relation"):
                            series.add_entry(
                                "relation", f"{relation.get('type')}: {relation.get('target')}"
                            )
            parser.close()
    except ElementTree.ParseError as error:
        raise GpumethError(f"{file} is truncated or corrupt XML: {error}.") from error
    return series


def read_geo_series(
    file: SourceFile, file_type: FileType, scratch: ScratchFile | None = None
) -> GeoSeries:
    """Parse a GEO metadata file. The sample tables of a SOFT file are copied to `scratch`."""
    if file_type is FileType.MATRIX:
        series = _read_series_matrix(file)
    elif file_type is FileType.SOFT:
        series = _read_soft(file, scratch)
    elif file_type is FileType.MINIML:
        series = _read_miniml(file)
    else:
        raise GpumethError(f"{file} is not a series matrix, SOFT or MINiML file.")
    if not series.samples and not series.subseries:
        raise GpumethError(f"{file} describes no sample.")
    for sample in series.samples:
        if not re.fullmatch(r"GSM\d+", sample.accession):
            raise GpumethError(f"{file} is corrupt: {sample.accession!r} is not a GSM accession.")
    return series


def build_geo_column_values(series_accession: str, sample: GeoSample) -> dict[str, str]:
    """Return the values of the sample table's GEO, slide and position columns."""
    column_values = {
        "geo_series": series_accession,
        "geo_platform": sample.platform,
        "geo_title": sample.title,
        "geo_source": sample.source,
    }
    slide, position = sample.find_sentrix_id()
    return column_values | {"slide": slide, "position": position} if slide else column_values
