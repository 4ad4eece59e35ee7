"""A Parquet file as a table of probes by samples, read a few columns at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from gpumeth.errors import GpumethError, format_list
from gpumeth.io.archives import ensure_seekable
from gpumeth.io.matrix.dialect import (
    PROBE_ID,
    NotATableError,
    find_sample_id_column,
    is_annotation_header,
)
from gpumeth.io.matrix.spill_buffer import MAX_ROW_COUNT, TableValues, find_probe_rows, spill_block
from gpumeth.io.virtual_files import ScratchFile, SourceFile

_VALUES_PER_READ = 2**22


class ParquetTable:
    def __init__(self, file: SourceFile, scratch: ScratchFile) -> None:
        from pyarrow import parquet

        self._file, self._scratch = file, scratch
        with self._translate_errors():
            source = scratch.enter_context(ensure_seekable(file, scratch).open("rb"))
            self._reader = parquet.ParquetFile(source)
        self._row_count, schema = self._reader.metadata.num_rows, self._reader.schema_arrow
        if self._row_count > MAX_ROW_COUNT:
            raise GpumethError(f"{file} exceeds the limit of {MAX_ROW_COUNT:,} rows.")
        self._names: list[str] = schema.names
        if len(set(self._names)) < len(self._names):
            raise GpumethError(f"{file} has more than one column of the same name. Rename one.")
        types = pa.types
        numeric_flags = [
            types.is_floating(data_type) or types.is_integer(data_type)
            for data_type in schema.types
        ]
        probe_indices = [index for index, name in enumerate(self._names) if PROBE_ID.match(name)]
        self.is_transposed = len(probe_indices) > max(1, len(numeric_flags) // 2)
        if self.is_transposed:
            self.value_indices = [
                index for index in probe_indices if not self._names[index].startswith("ctl")
            ]
            other_indices = sorted(set(range(len(numeric_flags))) - set(probe_indices))
        else:
            other_indices = [
                index for index, is_numeric in enumerate(numeric_flags) if not is_numeric
            ]
            self.value_indices = [
                index
                for index, name in enumerate(self._names)
                if numeric_flags[index]
                and not is_annotation_header(name)
                and not name.startswith("__index")
            ]
        if not (other_indices and self.value_indices and self._row_count):
            raise NotATableError(
                f"{file} is not a table of probes by samples: it needs a column of ids and columns "
                f"of numbers. Its columns: {format_list(self._names)}."
            )
        text_columns = [self._read_text_column(index) for index in other_indices]
        if self.is_transposed:
            header = [self._names[index] for index in other_indices]
            rows = [list(row) for row in zip(*(text[:200] for text in text_columns), strict=True)]
            id_index = find_sample_id_column(header, rows, list(range(len(other_indices)))) or 0
        else:
            id_index = int(
                np.argmax([text.str.match(PROBE_ID.pattern).mean() for text in text_columns])
            )
        self.row_names = text_columns[id_index]
        used_indices = {*self.value_indices, other_indices[id_index]}
        self.skipped_names = [
            name for index, name in enumerate(self._names) if index not in used_indices
        ]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise GpumethError(f"{self._file} is a truncated or corrupt Parquet file.") from error

    def _read_columns(self, indices: Sequence[int]) -> Any:
        with self._translate_errors():
            return self._reader.read([self._names[index] for index in indices], use_threads=False)

    def _read_text_column(self, index: int) -> pd.Index:
        return pd.Index(self._read_columns([index]).column(0).to_pandas().astype("str").fillna(""))

    def _iter_batches(self, indices: Sequence[int]) -> Iterator[np.ndarray]:
        step = max(_VALUES_PER_READ // self._row_count, 1)
        for start in range(0, len(indices), step):
            with self._translate_errors():
                columns = self._read_columns(indices[start : start + step]).columns
                yield np.stack([c.cast(pa.float32(), safe=False).to_numpy() for c in columns])

    def read_values(self) -> tuple[TableValues, list[str]]:
        """Return the values and their column names."""
        values = TableValues(self._scratch)
        if self.is_transposed:
            values.ids = pd.Index([self._names[index] for index in self.value_indices], dtype="str")
            for batch in self._iter_batches(self.value_indices):
                values.add_rows(spill_block(batch.T, self._scratch))
            names = list(self.row_names)
        else:
            is_probe = find_probe_rows(self._file, self.row_names)
            values.ids = self.row_names[is_probe]
            batches = (
                b if is_probe.all() else b[:, is_probe]
                for b in self._iter_batches(self.value_indices)
            )
            values.add_columns(spill_block(batch, self._scratch) for batch in batches)
            names = [self._names[index] for index in self.value_indices]
        return values, names
