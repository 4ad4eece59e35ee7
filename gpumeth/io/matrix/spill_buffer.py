"""Table values spilled to a scratch file and read by column. Memory use is about one block."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.matrix.dialect import PROBE_ID
from gpumeth.io.virtual_files import ScratchFile, SourceFile
from gpumeth.utils.identifiers import find_duplicates

MAX_ROW_COUNT = 5_000_000

_ROWS_FOR_MEAN = 256  # of each block
_SHORT_RUN_ROWS, _VALUES_PER_COLUMN_BLOCK, _MAX_CACHED_COLUMN_BLOCKS = 1024, 2**18, 8
_NON_PROBE_ID = r"ctl[_-]|#|!|(?i:total|sum|mean|average|median)$"


@dataclass(frozen=True)
class SpilledBlock:
    """A block of values in the scratch file, in column-major order."""

    offset: int
    row_count: int
    summary: np.ndarray  # by column: minimum, maximum, largest upper bound, sum and count


@np.errstate(invalid="ignore")
def spill_block(
    values: np.ndarray, scratch: ScratchFile, is_bound: np.ndarray | None = None
) -> SpilledBlock:
    """Write `values`, of shape (columns, rows). `is_bound` marks cells written like `<1E-16`."""
    bounds = np.full(len(values), np.nan)
    if is_bound is not None:
        bounds = np.fmax.reduce(values, axis=1, initial=np.nan, where=is_bound)
        # Strictly below, so that `<0.01` passes a threshold of 0.01.
        values = np.where(is_bound, np.nextafter(values, np.float32(0)), values)
    values = np.ascontiguousarray(values, np.float32)
    head_values = values[:, :_ROWS_FOR_MEAN]
    extremes = (ufunc.reduce(values, axis=1, initial=np.nan) for ufunc in (np.fmin, np.fmax))
    totals = np.nansum(head_values, 1, np.float64), (~np.isnan(head_values)).sum(axis=1)
    summary = np.stack([*extremes, bounds, *totals])
    return SpilledBlock(
        scratch.append_bytes(values) if values.size else 0, values.shape[1], summary
    )


def find_probe_rows(
    file: SourceFile, ids: pd.Index, values: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask that excludes controls, totals, and the empty rows of padded footers."""
    is_probe = np.array(ids.str.startswith("cg"))
    other_ids = ids[rows := np.flatnonzero(~is_probe)].str
    is_probe[rows] = ~np.asarray(other_ids.match(_NON_PROBE_ID))
    unknown_rows = rows[is_probe[rows] & ~np.asarray(other_ids.match(PROBE_ID.pattern))]
    if len(unknown_rows):
        has_values = (
            ids[unknown_rows] != ""
            if values is None
            else ~np.isnan(values[:, unknown_rows]).all(axis=0)
        )
        is_probe[unknown_rows] = has_values
        if len(unnamed_rows := unknown_rows[has_values & (ids[unknown_rows] == "")]):
            location = f", in the row after {ids[unnamed_rows[0] - 1]}" if unnamed_rows[0] else ""
            raise GpumethError(f"{file} has values with no probe id{location}.")
    return is_probe


def validate_probe_ids(file: SourceFile, ids: pd.Index) -> None:
    if len(ids) > MAX_ROW_COUNT:
        raise GpumethError(f"{file} exceeds the limit of {MAX_ROW_COUNT:,} rows.")
    if len(duplicate_ids := find_duplicates(ids)):
        raise GpumethError(
            f"{file} repeats probe ids: {format_list(duplicate_ids)}. "
            "Keep one row for each, or restore the suffixes (such as _TC11) of replicates."
        )


class TableValues:
    """Spilled blocks, appended in order by either `add_rows` or `add_columns`, never both."""

    def __init__(self, scratch: ScratchFile) -> None:
        self._scratch = scratch
        self.ids: pd.Index[str] = pd.Index([], dtype="str")
        self._runs: list[tuple[int, int, int]] = []  # offset, first row, row count
        self._column_offsets: list[int] = []  # set by `add_columns`
        self._summary = np.empty((5, 0))
        self._column_blocks: dict[int, np.ndarray] = {}

    @np.errstate(invalid="ignore")
    def add_rows(self, block: SpilledBlock) -> None:
        first_row = sum(self._runs[-1][1:]) if self._runs else 0
        old, new = self._summary if self._runs else None, block.summary
        self._runs.append((block.offset, first_row, block.row_count))
        if old is not None:
            new = np.stack([np.fmin(old[0], new[0]), *np.fmax(old, new)[1:3], *(old + new)[3:]])
        self._summary = new

    def add_columns(self, blocks: Iterable[SpilledBlock]) -> None:
        summaries = [self._summary]
        for block in blocks:
            column_count = block.summary.shape[1]
            self._column_offsets += [
                block.offset + 4 * block.row_count * index for index in range(column_count)
            ]
            summaries.append(block.summary)
        self._summary = np.concatenate(summaries, axis=1)

    def get_column_summary(self, index: int) -> tuple[float, float, float]:
        """Return the minimum, maximum and approximate mean of a column, or NaNs if it is empty."""
        minimum, maximum, _, total, count = self._summary[:, index].tolist()
        return minimum, maximum, total / count if count else np.nan

    def get_largest_bound(self, index: int) -> float:
        """Return the largest x of a column's cells `<x`, or NaN if it has none."""
        return float(self._summary[2, index])

    def _read_column_block(self, start: int, width: int) -> np.ndarray:
        """Read `width` adjacent columns, since a wide table's runs are too short to read singly."""
        if (column_block := self._column_blocks.get(start)) is None:
            width = min(width, self._summary.shape[1] - start)
            chunks = [np.empty((width, row_count), np.float32) for _, _, row_count in self._runs]
            for chunk, (offset, _, row_count) in zip(chunks, self._runs, strict=True):
                self._scratch.read_into(chunk, offset + 4 * row_count * start)
            column_block = np.concatenate(chunks, axis=1)
            # A new dict, since other threads are reading the old one.
            recent_blocks = [*self._column_blocks.items()][-_MAX_CACHED_COLUMN_BLOCKS:]
            self._column_blocks = dict(recent_blocks) | {start: column_block}
        return column_block

    def read_column(self, index: int, out: np.ndarray | None = None) -> np.ndarray:
        """Return column `index`, with one value for each of `ids`."""
        values = np.empty(len(self.ids), np.float32) if out is None else out
        if self._column_offsets:
            self._scratch.read_into(values, self._column_offsets[index])
        elif len(self._runs) > 1 and self._runs[0][2] < _SHORT_RUN_ROWS:
            width = max(_VALUES_PER_COLUMN_BLOCK // len(values), 1)
            values[:] = self._read_column_block(index - index % width, width)[index % width]
            return values
        view = values.data
        for offset, first_row, row_count in self._runs:
            self._scratch.read_into(
                view[first_row : first_row + row_count], offset + 4 * row_count * index
            )
        return values
