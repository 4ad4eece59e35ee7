"""GEO accessions and their directories."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from gpumeth.errors import GpumethError
from gpumeth.io.delimited import read_rows
from gpumeth.io.manifest.platforms import PLATFORM_NAMES, find_platform

_ACCESSION_PATTERN = re.compile(r"(?i)(GSE|GSM|GPL)0*([1-9]\d{0,9})")
_DIRECTORY_BY_PREFIX = {"GSE": "series", "GSM": "samples"}


def get_accession_directory(accession: str) -> str:
    """Return the directory of `accession`, such as series/GSE158nnn/GSE158089."""
    prefix = accession[:3]
    return f"{_DIRECTORY_BY_PREFIX[prefix]}/{prefix}{accession[3:-3]}nnn/{accession}"


def get_accession_number(accession: str) -> int:
    return int(accession[3:])


def _normalize_accession(text: str) -> str | None:
    match = _ACCESSION_PATTERN.fullmatch(text)
    return f"{match[1].upper()}{match[2]}" if match else None


def _read_accession_file(path: Path) -> list[str]:
    """Return the first accession of each row, or all accessions if there is only one row."""
    numbered_rows = read_rows(path, "\t;,|", is_id=_normalize_accession)
    rows = [row for _, row in numbered_rows if not row[0].startswith("#")]
    accessions_by_row = [
        [accession for value in row if (accession := _normalize_accession(value))] for row in rows
    ]
    if not any(accessions_by_row):
        raise GpumethError(f"{path} lists no accession. Write one per line, such as GSE42861.")
    start = next(index for index, accessions in enumerate(accessions_by_row) if accessions)
    for row, accessions in zip(rows[start:], accessions_by_row[start:], strict=True):
        if not accessions and re.match(r"(?i)G[SP][EML]", row[0]):
            raise GpumethError(f"{path} lists {row[0]!r}, which is not an accession like GSE42861.")
    if len(accessions_by_row) == 1:
        return accessions_by_row[0]
    return [accessions[0] for accessions in accessions_by_row if accessions]


def parse_accessions(arguments: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Return the unique accessions in `arguments`: each is a comma-separated list or a file."""
    accessions = []
    for argument in map(str, arguments):
        parsed_accessions = [
            _normalize_accession(token) for token in re.split(r"[\s,]+", argument.strip())
        ]
        if all(parsed_accessions):
            accessions += [accession for accession in parsed_accessions if accession]
        elif os.path.isfile(argument):  # noqa: PTH113 - Path.is_file raises for a very long list
            accessions += _read_accession_file(Path(argument))
        else:
            raise GpumethError(f"{argument!r} is not a file, nor an accession such as GSE42861.")
    return list(dict.fromkeys(accessions))


def parse_platform_accessions(arguments: Iterable[str]) -> list[str]:
    """Return the GPL accessions in `arguments`, expanding each platform name to all of its GPLs."""
    accessions: list[str] = []
    for name in (token.strip() for argument in arguments for token in argument.split(",")):
        platform, accession = find_platform(name), _normalize_accession(name) or ""
        if not platform and not accession.startswith("GPL"):
            raise GpumethError(
                f"--platform cannot be {name!r}. Give an accession such as GPL13534, or one of "
                f"{PLATFORM_NAMES}."
            )
        accessions += platform.geo_accessions if platform else [accession]
    return list(dict.fromkeys(accessions))
