"""Conversion of workbook sheets to tab-separated text.

Calamine loads a complete sheet and aborts if memory runs out, so it runs in a child process.
"""

import csv
import io
import resource
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from gpumeth.errors import GpumethError

MAX_MEMORY_BYTES = 8 * 2**30
_SHEET_MARKER = b"\0"


def iter_sheets(content: bytes, label: object) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yield each sheet's name and lines. Exhaust the lines before advancing to the next sheet."""
    pipe = subprocess.PIPE
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child:
        assert child.stdin and child.stdout
        threading.Thread(target=_write_to_pipe, args=(child.stdin, content), daemon=True).start()
        line = child.stdout.readline()

        def iter_lines(output: IO[bytes]) -> Iterator[bytes]:
            nonlocal line
            while (line := output.readline()) and not line.startswith(_SHEET_MARKER):
                yield line

        while line:
            yield line[1:].decode().strip(), iter_lines(child.stdout)
    if child.returncode:
        raise GpumethError(
            f"{label} is a corrupt or encrypted workbook, or needs over "
            f"{MAX_MEMORY_BYTES >> 30} GiB of memory. Copy it again, or save the table as CSV."
        )


def _write_to_pipe(pipe: IO[bytes], content: bytes) -> None:
    with suppress(OSError, ValueError), pipe:  # the child's exit status reports any failure
        pipe.write(content)


def _format_cell(cell: object) -> object:
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < 1e15 else cell
    return " ".join(cell.replace("\0", "").splitlines()) if isinstance(cell, str) else cell


def _convert_workbook() -> None:
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    with suppress(ValueError):  # the existing hard limit is lower
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(sys.stdin.buffer.read()))
    with io.TextIOWrapper(sys.stdout.buffer, "utf-8", newline="") as output:
        writer = csv.writer(output, delimiter="\t", lineterminator="\n")
        for metadata in workbook.sheets_metadata:
            if metadata.typ == SheetTypeEnum.WorkSheet:
                sheet = workbook.get_sheet_by_name(metadata.name)
                if sheet.height:
                    output.write(f"{_SHEET_MARKER.decode()}{_format_cell(metadata.name)}\n")
                    writer.writerows(map(_format_cell, row) for row in sheet.iter_rows())


if __name__ == "__main__":
    _convert_workbook()
