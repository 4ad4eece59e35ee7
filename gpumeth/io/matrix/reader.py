"""Matrix tables of any format, and the samples in their columns."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError, format_count, format_list, validate_choice
from gpumeth.io.compression import FileType
from gpumeth.io.manifest.model import Manifest
from gpumeth.io.matrix import column_roles as roles
from gpumeth.io.matrix.column_roles import MatrixColumn, assign_roles
from gpumeth.io.matrix.dialect import NotATableError, detect_table_layout
from gpumeth.io.matrix.parquet import ParquetTable
from gpumeth.io.matrix.signal_swap import detect_signal_swap, format_swap_message
from gpumeth.io.matrix.spill_buffer import TableValues, validate_probe_ids
from gpumeth.io.matrix.text import read_text_values
from gpumeth.io.sample_source import SampleSource
from gpumeth.io.virtual_files import ScratchFile, SourceFile
from gpumeth.store.schema import LOW_BEAD_COUNT, MIN_BEAD_COUNT
from gpumeth.utils.messages import get_logger
from gpumeth_kernels.lookup import take_columns

log = get_logger(__name__)

SCALE_BETAS, SCALE_M_VALUES, SCALE_PERCENT = "betas", "m-values", "percent"
ON_SWAP_STOP, ON_SWAP_EXCHANGE, ON_SWAP_KEEP = "stop", "exchange", "keep"
_FILE_EXTENSIONS = re.compile(r"(?i)(\.(txt|csv|tsv|tab|xlsx?|parquet|gz|bz2))+$")


@dataclass(frozen=True)
class ParserConfig:
    """User options for tables whose format cannot be inferred."""

    scale: str = ""
    column_order: tuple[str, ...] = ()
    on_swap: str = ON_SWAP_STOP
    sheet_name: str | None = None


def parse_table_options(values: str | None, columns: str | None, on_swap: str) -> ParserConfig:
    names = columns.split(",") if columns else []
    role_names = roles.ROLES_BY_OPTION_VALUE
    order = [role_names[validate_choice("--columns", name.strip(), role_names)] for name in names]
    scales = (SCALE_BETAS, SCALE_M_VALUES, SCALE_PERCENT)
    scale = validate_choice("--values", values, scales) if values else ""
    swap_actions = (ON_SWAP_STOP, ON_SWAP_EXCHANGE, ON_SWAP_KEEP)
    return ParserConfig(scale, tuple(order), validate_choice("--on-swap", on_swap, swap_actions))


@dataclass
class TableContext:
    """State shared by the tables of one command."""

    scratch: ScratchFile
    options: ParserConfig
    thread_count: int
    allow_custom_ids: bool = True
    last_ids: pd.Index | None = None


class MatrixTable:
    """A table of probes by samples. A text table's values are read lazily, unless transposed."""

    def __init__(self, file: SourceFile, file_type: FileType, context: TableContext) -> None:
        self.file, self.file_type = file, file_type
        self.options, self._context = context.options, context
        self.stem = _FILE_EXTENSIONS.sub("", file.name)
        self._row_index_cache: dict[Manifest, tuple[np.ndarray, np.ndarray | None]] = {}
        self._subset_index_cache: dict[Manifest, np.ndarray] = {}
        self._preloaded_values: TableValues | None = None
        if file_type is FileType.PARQUET:
            parquet = ParquetTable(file, context.scratch)
            self._preloaded_values, names = parquet.read_values()
            skipped_names, self.has_infinium_ids = parquet.skipped_names, True
        else:
            self._layout = layout = detect_table_layout(
                file,
                allow_custom_ids=context.allow_custom_ids,
                role_count=len(self.options.column_order),
            )
            self.has_infinium_ids = layout.has_infinium_ids
            all_columns, skipped_names = layout.columns, layout.skipped_names
            if layout.is_transposed:
                indices = [c.column_index for c in all_columns if not c.name.startswith("ctl")]
                self._preloaded_values, names = self._parse_columns(indices)
        if values := self._preloaded_values:
            all_columns = [
                MatrixColumn(i, name, "", roles.VALUES, values.get_column_summary(i)[1])
                for i, name in enumerate(names)
            ]
        self.columns, unused_names = _select_usable_columns(
            assign_roles(file, all_columns, self.stem, self.options.column_order)
        )
        self.skipped_names = [*skipped_names, *unused_names]
        if not self.columns:
            names = [column.name for column in all_columns]
            raise NotATableError(
                f"{file} holds no signals or betas. Its columns: {format_list(names)}."
            )
        self._value_indices = {
            c: c.column_index if values else i for i, c in enumerate(self.columns)
        }

    def _parse_columns(self, indices: list[int]) -> tuple[TableValues, list[str]]:
        context = self._context
        return read_text_values(
            self._layout, self.file_type, indices, context.scratch, context.thread_count
        )

    @cached_property
    def values(self) -> TableValues:
        log.info(f"Reading {self.file}")
        if self.skipped_names:
            names = format_list(self.skipped_names)
            log.warning(f"{self.file}: skipping columns that are not samples: {names}.")
        values = (
            self._preloaded_values
            or self._parse_columns([column.column_index for column in self.columns])[0]
        )
        # Share the index, so that many single-sample files hold one copy of the probe ids.
        if (last_ids := self._context.last_ids) is not None and last_ids.equals(values.ids):
            values.ids = last_ids
        else:
            validate_probe_ids(self.file, values.ids)
            self._context.last_ids = values.ids = values.ids.rename("probe_id")
        return values

    def get_column_summary(self, column: MatrixColumn) -> tuple[float, float, float]:
        return self.values.get_column_summary(self._value_indices[column])

    def get_largest_bound(self, column: MatrixColumn) -> float:
        return self.values.get_largest_bound(self._value_indices[column])

    def read_probe_subset(self, column: MatrixColumn, manifest: Manifest) -> np.ndarray:
        """Return `column` at the probes of a small `manifest`, with NaN for absent probes."""
        if manifest not in self._subset_index_cache:
            self._subset_index_cache[manifest] = self.values.ids.get_indexer(manifest.probes.index)
        values = np.append(self.values.read_column(self._value_indices[column]), np.nan)
        return values[self._subset_index_cache[manifest]]

    def get_manifest_rows(self, manifest: Manifest) -> np.ndarray:
        """Return the index in `manifest` of each probe of the table, or -1 if it is absent."""
        if manifest not in self._row_index_cache:
            ids = self.values.ids
            rows = manifest.find_probe_indices(ids)
            self._row_index_cache[manifest] = rows, manifest.invert_indices(rows)
            if (rows < 0).any():
                log.warning(
                    f"{self.file} has {format_count(int((rows < 0).sum()), 'probe')} not in "
                    f"{manifest.format_label()}. Skipping: {format_list(ids[rows < 0], 4)}."
                )
        return self._row_index_cache[manifest][0]

    def read_column(self, column: MatrixColumn, manifest: Manifest, out: np.ndarray) -> np.ndarray:
        """Fill `out` with the column's values, in the order of the manifest's probes."""
        self.get_manifest_rows(manifest)
        order = self._row_index_cache[manifest][1]
        if order is None:
            return self.values.read_column(self._value_indices[column], out)
        values = np.empty(len(self.values.ids) + 1, np.float32)
        self.values.read_column(self._value_indices[column], values[:-1])
        values[-1] = np.nan
        take_columns(order, values[None], out=out[None])
        return out


def _select_usable_columns(columns: list[MatrixColumn]) -> tuple[list[MatrixColumn], list[str]]:
    """Return the best-ranked columns of each sample, and the names of the non-sample columns."""
    ranks = {roles.METH: 0, roles.UNMETH: 0, roles.BETA: 1, roles.M_VALUE: 2, roles.VALUES: 3}
    best_ranks: dict[str, int] = {}
    for column in (column for column in columns if column.role in ranks):
        best_ranks[column.sample] = min(best_ranks.get(column.sample, 3), ranks[column.role])
    unlabelled_columns = [column for column in columns if column.role == roles.VALUES]
    # If other columns have roles, one without is a sample only if it is named like known samples.
    patterns = {
        re.sub(r"\d+", "0", column.name)
        for column in unlabelled_columns
        if best_ranks[column.sample] < 3
    }
    are_all_unlabelled = min(best_ranks.values(), default=3) == 3
    non_sample_columns = {
        column: column.name
        for column in columns
        if column.role == roles.STATISTIC
        or (
            column.role == roles.VALUES
            and not are_all_unlabelled
            and re.sub(r"\d+", "0", column.name) not in patterns
        )
    }
    selected_columns = [
        column
        for column in columns
        if column.role != roles.UNUSED
        and column not in non_sample_columns
        and ranks.get(column.role) in (None, best_ranks.get(column.sample))
    ]
    return selected_columns, list(non_sample_columns.values())


@dataclass(eq=False, kw_only=True)
class TableSample(SampleSource):
    role_columns: dict[str, tuple[MatrixTable, MatrixColumn]]  # signals or betas first

    @property
    def table(self) -> MatrixTable:
        return next(iter(self.role_columns.values()))[0]

    @property
    def scale(self) -> str:
        """The scale of the sample's `BETA` column, or an empty string if it is not specified."""
        table, column = self.role_columns[roles.BETA]
        return SCALE_M_VALUES if column.role == roles.M_VALUE else table.options.scale

    def get_layer_names(self, manifest: Manifest) -> list[str]:
        names = (
            "flags" if role in (roles.BEADS, roles.BEADS_B) else role for role in self.role_columns
        )
        return list(dict.fromkeys(names))

    def get_probe_indices(self, manifest: Manifest) -> np.ndarray:
        rows = self.table.get_manifest_rows(manifest)
        return rows[rows >= 0]

    def read_signals(self, manifest: Manifest) -> list[np.ndarray]:
        signal_columns = (self.role_columns[role] for role in roles.SIGNAL_ROLES)
        return [
            t.read_column(c, manifest, np.empty(len(manifest.probes), np.float32))
            for t, c in signal_columns
        ]

    def read_sample(self, manifest: Manifest, rows: dict[str, np.ndarray]) -> dict[str, str]:
        if "flags" in self.get_layer_names(manifest):
            rows["flags"][:] = 0
        for role, (table, column) in self.role_columns.items():
            if role in (roles.BEADS, roles.BEADS_B):
                bead_counts = table.read_column(
                    column, manifest, np.empty(len(manifest.probes), np.float32)
                )
                rows["flags"][bead_counts < MIN_BEAD_COUNT] = LOW_BEAD_COUNT
            else:
                table.read_column(column, manifest, rows[role])
        if roles.BETA in self.role_columns:
            beta = rows[roles.BETA]
            if self.scale == SCALE_M_VALUES:
                with np.errstate(over="ignore"):
                    beta[:] = 1 / (1 + np.exp2(-beta.astype(np.float64)))
            elif self.scale == SCALE_PERCENT:
                beta /= 100
        elif self.table.options.on_swap != ON_SWAP_KEEP:
            evidence = detect_signal_swap(manifest, [(rows["meth"], rows["unmeth"])])
            if evidence:
                raise GpumethError(
                    format_swap_message(f"{self.sample_id} in {self.file}", evidence)
                )
        return {}
