"""Loading a store's layer, or betas in memory, as a `BetaMatrix`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from gpumeth.cohort.matrix import BetaMatrix, Indexer, MatrixReader
from gpumeth.cohort.store_reader import StoreReader
from gpumeth.engine.checkpoint import get_step_checkpoint
from gpumeth.engine.executor import Engine
from gpumeth.errors import GpumethError, format_count, format_list
from gpumeth.io.manifest.annotation import find_provided_columns
from gpumeth.io.manifest.gene_annotation import add_gene_annotation
from gpumeth.io.masks.exclusion import ProbeExclusion
from gpumeth.io.masks.flags import FlagLoader, ProbeFlags
from gpumeth.io.masks.store_flags import create_flag_loader, join_annotation
from gpumeth.io.matrix.validation import BETA_RANGE
from gpumeth.io.sample_sheet.reader import SampleSheet, match_sheet_rows
from gpumeth.store.query import evaluate_condition
from gpumeth.store.reader import Store
from gpumeth.store.result_status import describe_inputs
from gpumeth.store.sample_filters import omit_unusable_samples
from gpumeth.store.schema import CATEGORY_COLUMNS, IMPORTED_LAYERS, PROBE, SAMPLE
from gpumeth.store.selection import build_sample_view, select_probes, select_samples
from gpumeth.utils.identifiers import as_slice, find_duplicates, is_in
from gpumeth.utils.messages import get_logger
from gpumeth.utils.type_inference import infer_column_dtype
from gpumeth_kernels.arrays import Array, get_namespace, is_on_host, to_host

log = get_logger(__name__)

_MIN_CHECKPOINT_VALUES = 10**9
_RANGE_CHECK_VALUES = 2**15
_BYTES_PER_LAZY_VALUE = 16


@dataclass(frozen=True)
class CohortSelection:
    layer: str | None = None
    where: str | None = None
    probes: Sequence[str] | None = None
    annotation: pd.DataFrame | None = None
    include_failed: bool = False
    exclusion: ProbeExclusion | None = None

    def describe_inputs(
        self, store: Store, layers: Sequence[str], columns: Collection[str] = ()
    ) -> dict[str, Any]:
        """Return the sidecar entries that detect when a result of this selection is stale."""
        selection = {"where": self.where, "include_failed": self.include_failed}
        return describe_inputs(store, layers, columns, selection)

    def select_columns(self, store: Store, layer: str) -> np.ndarray:
        return select_samples(store, layer, self.where, include_failed=self.include_failed)


def resolve_beta_layer(store: Store, name: str | None) -> str:
    name = name or store.default_layer
    store.get_valid_layer(name)
    if name in IMPORTED_LAYERS and name != "beta_raw":
        raise GpumethError(f"Layer {name} does not hold betas.")
    log.info(f"Reading layer {name} of {store.path}.")
    return name


def select_probe_rows(store: Store, selection: CohortSelection) -> np.ndarray:
    """Return the sorted rows of the probes that are selected and not excluded."""
    rows = np.flatnonzero(np.bincount(select_probes(store, PROBE, selection.probes).rows))
    if selection.exclusion is None:
        return rows
    ids = store.read_axis(PROBE, []).index[as_slice(rows)]
    load_flags = create_flag_loader(store, rows, selection.annotation)
    return rows[~selection.exclusion.find_probes(ids, load_flags)]


def _add_genes(probes: pd.DataFrame, store: Store, selection: CohortSelection) -> pd.DataFrame:
    provided = () if selection.annotation is None else find_provided_columns(selection.annotation)
    return add_gene_annotation(
        probes, store.metadata.genome, download=True, provided_columns=provided
    )


def load_store_matrix(
    store: Store,
    name: str,
    selection: CohortSelection,
    engine: Engine,
    columns: np.ndarray | None = None,
    *,
    include_all_probes: bool = False,
    required_columns: str = "",
    probe_columns: Sequence[str] = ("probe_chromosome", "probe_design", "probe_cpg_count"),
) -> BetaMatrix:
    """Return layer `name`. With `include_all_probes`, unselected probes are included as NaN.

    Phenotypes in `required_columns` become columns, however rare they are. If `probe_columns` has
    `probe_gene`, genes and islands that are not in the store come from the genome's tables.
    """
    columns = selection.select_columns(store, name) if columns is None else columns
    selected_rows = select_probe_rows(store, selection)
    rows = np.arange(store.n_probes) if include_all_probes else selected_rows
    engine.choose_device(len(columns), len(selected_rows))
    is_filtered = selection.probes is not None or selection.exclusion is not None
    is_unselected = ~np.isin(rows, selected_rows) & is_filtered
    reader = StoreReader(store, name, columns, rows, is_unselected)
    probes = store.read_axis(PROBE, probe_columns)
    load_flags = create_flag_loader(store, rows, selection.annotation, probes)
    if "probe_gene" in probe_columns:
        probes = _add_genes(probes, store, selection)
    probes = join_annotation(probes.iloc[as_slice(rows)], selection.annotation)
    samples = build_sample_view(store, column_subset=columns, required_columns=required_columns)
    probe_alignment = store.metadata.layers[name].chunk_height
    matrix = BetaMatrix(probes, samples, reader, engine, probe_alignment, flag_loader=load_flags)
    if len(columns) * len(rows) >= _MIN_CHECKPOINT_VALUES:
        # These determine the partitions, and which passes a method makes.
        sizes = engine.memory_budget, engine.task_memory, engine.task_device_memory
        matrix.checkpoint_log = get_step_checkpoint(
            store.path, (store.metadata.to_bytes(), engine.device.name, sizes, bool(engine.cluster))
        )
    return matrix


def _align_sample_table(
    samples: pd.DataFrame | SampleSheet, ids: pd.Index | None, sample_count: int
) -> pd.DataFrame:
    if isinstance(samples, pd.DataFrame) and ids is None:
        if len(samples) != sample_count:
            raise GpumethError(
                f"The betas have {sample_count} columns, and `samples` {len(samples)} rows."
            )
        return samples.set_axis(samples.index.astype("str"))
    if ids is None:
        raise GpumethError(
            "An array has no sample ids. Pass `samples` as a DataFrame, in its column order."
        )
    if isinstance(samples, pd.DataFrame):
        id_columns = (name for name in ("sample_id", "sample") if name in samples)
        keys = [samples.index, *(pd.Index(samples[name]) for name in id_columns)]
        key = max((key.astype("str") for key in keys), key=lambda key: is_in(ids, key).sum())
        if key.has_duplicates:
            duplicate_ids = key[key.duplicated()].unique()
            raise GpumethError(f"`samples` repeats ids: {format_list(duplicate_ids)}.")
        table = samples.set_axis(key)
    else:
        sheet_rows = match_sheet_rows(samples, pd.DataFrame(index=ids))
        sheet_values = samples.table.loc[sheet_rows.to_numpy()].set_axis(sheet_rows.index)
        table = sheet_values.apply(
            lambda column: (
                column
                if column.name in CATEGORY_COLUMNS
                else infer_column_dtype(column, f"Column {column.name}")
            )
        )
    if len(missing_ids := ids[~is_in(ids, table.index)]):
        raise GpumethError(
            f"`samples` has no row for {format_count(len(missing_ids), 'sample')}: "
            f"{format_list(missing_ids)}."
        )
    return table.loc[ids]


def _read_coordinates(source: Any, axis: str) -> pd.DataFrame:
    """Return xarray's coordinates along `axis`. A sample's empty string is a missing value."""
    columns = {n: c.to_numpy() for n, c in source.coords.items() if c.dims == (axis,) and n != axis}
    table = pd.DataFrame(columns, source[axis].to_index().astype("str"))
    return table.mask(table.isin([""])) if axis == SAMPLE else table


def _parse_matrix_source(
    source: Any,
) -> tuple[Any, pd.DataFrame, pd.Index | None, pd.DataFrame | None]:
    """Return the values, the probe table, the sample ids and the sample table of `source`.

    The values are an array of samples by probes, or an `xarray.Variable` if they are lazy.
    """
    if isinstance(source, pd.DataFrame):
        dtypes = set(source.dtypes.unique())
        if any(dtype.kind not in "fiu" for dtype in dtypes):
            names = [name for name, dtype in source.dtypes.items() if dtype.kind not in "fiu"]
            raise GpumethError(f"These columns do not hold numbers: {format_list(names)}.")
        values = source.to_numpy(None if dtypes == {np.dtype(np.float32)} else float)
        probes = pd.DataFrame(index=source.index.astype("str"))
        return values.T, probes, source.columns.astype("str"), None
    if set(getattr(source, "dims", ())) == {"probe", "sample"}:
        from gpumeth.cohort.lazy_arrays import is_lazy  # xarray is slow to import

        probes, samples = (_read_coordinates(source, axis) for axis in (PROBE, SAMPLE))
        values = source.variable
        values = values if is_lazy(values) else values.transpose(SAMPLE, PROBE).data
        return values, probes, samples.index, samples
    if getattr(source, "ndim", 0) == 2 and not hasattr(source, "dims"):
        return source.T, pd.DataFrame(index=pd.RangeIndex(len(source)).astype("str")), None, None
    raise GpumethError(
        "Pass a store's path, a Dataset, an AnnData, or betas as probes by samples: a DataFrame, a "
        "DataArray with the dimensions probe and sample, or a NumPy or CuPy array."
    )


def _read_submatrix(values: Array, probes: Indexer, samples: Indexer = slice(None)) -> Array:
    if not isinstance(samples, slice):
        return _read_submatrix(values, probes)[samples]
    rows = values[samples]
    if isinstance(probes, slice) or not rows.flags.c_contiguous:
        return rows[:, probes]
    return rows.take(get_namespace(rows).asarray(probes), axis=1)  # indexing is column-major


def _create_reader(values: Any, engine: Engine) -> tuple[MatrixReader, int]:
    """Return a reader of an array or a lazy variable, and its `BetaMatrix.probe_alignment`."""
    if not hasattr(values, "encoding"):
        return partial(_read_submatrix, values), 1
    from gpumeth.cohort.lazy_arrays import read_block
    from gpumeth.store.xarray_backend import CHUNK_HEIGHT

    preferred = values.encoding.get("preferred_chunks", {}).get(PROBE, 1)
    height = int(np.max(values.encoding.get(CHUNK_HEIGHT, preferred)))
    max_height = engine.memory_budget // (_BYTES_PER_LAZY_VALUE * values.sizes[SAMPLE])
    return partial(read_block, values), max(min(height, max_height), 1)


def _check_beta_range(
    read: MatrixReader, sample_count: int, probe_count: int, alignment: int
) -> None:
    checked_count = min(max(_RANGE_CHECK_VALUES // sample_count, 8), 200)  # probes of all samples
    probes = np.arange(0, probe_count, max(probe_count // checked_count, 1))
    # A file is read in chunks of `alignment` probes, so the probes come from only a few chunks.
    if alignment > 1:
        starts = np.linspace(0, max(probe_count - checked_count, 0), 4, dtype=int)
        probes = np.unique(starts[:, None] + np.arange(min(checked_count // 4, probe_count)))
    values = to_host(read(probes))
    if (values < BETA_RANGE[0]).any() or (values > BETA_RANGE[1]).any():
        raise GpumethError(
            f"These values run from {np.nanmin(values):g} to {np.nanmax(values):g}, so they are "
            "not betas. Convert M-values with 1 / (1 + 2 ** -m)."
        )


def _create_source_flag_loader(
    store: Store, matrix: BetaMatrix, annotation: pd.DataFrame | None
) -> FlagLoader:
    """Return a loader of the masks of `store`, or of `matrix` if its probes were renamed."""

    def load_flags(required: Collection[str] | None) -> ProbeFlags:
        rows = store.read_axis(PROBE, []).index.get_indexer(matrix.probes.index)
        if (rows < 0).any():
            return matrix.load_flags(required)
        return create_flag_loader(store, rows, annotation)(required)

    return load_flags


def load_memory_matrix(
    source: Any,
    samples: pd.DataFrame | SampleSheet | None,
    selection: CohortSelection,
    engine: Engine,
    probe_ids: pd.Index | None = None,
    store: Store | None = None,
    *,
    with_genes: bool = False,
) -> BetaMatrix:
    """Return `source` as a `BetaMatrix`. `probe_ids` name the rows of an array without ids.

    `store` is the store that `source` was read from. It provides the masks and the genome build.
    """
    values, probes, ids, source_samples = _parse_matrix_source(source)
    sample_count = len(values if ids is None else ids)
    if probe_ids is not None:
        if len(probe_ids) != len(probes) or len(find_duplicates(probe_ids)):
            raise GpumethError(f"`probe_ids` must name each of the {len(probes)} rows once.")
        probes = pd.DataFrame(index=probe_ids)
    if selection.layer and not (hasattr(source, "dims") and source.name == selection.layer):
        raise GpumethError("`layer` needs a store, a Dataset or an AnnData.")
    for axis in (probes.index, ids):
        if axis is not None and len(duplicate_ids := find_duplicates(axis)):
            raise GpumethError(f"The betas repeat ids: {format_list(duplicate_ids)}.")
    if 0 in values.shape:
        raise GpumethError("The betas are empty.")
    read, probe_alignment = _create_reader(values, engine)
    is_on_gpu = not is_on_host(read(slice(1), slice(1)))
    engine.choose_device(sample_count, len(probes), is_on_gpu=is_on_gpu)
    if is_on_gpu and engine.device.xp is np:
        raise GpumethError('These betas are on the GPU, so pass device="gpu".')
    _check_beta_range(read, sample_count, len(probes), probe_alignment)
    if samples is not None:
        table = _align_sample_table(samples, ids, sample_count)
    elif source_samples is not None:
        table = source_samples
    else:
        table = pd.DataFrame(
            index=pd.RangeIndex(sample_count).astype("str") if ids is None else ids
        )
    probes = _add_genes(probes, store, selection) if store and with_genes else probes
    probes = join_annotation(probes, selection.annotation)
    matrix = BetaMatrix(probes, table.rename_axis("sample_id"), read, engine, probe_alignment)
    if store:
        load_flags = _create_source_flag_loader(store, matrix, selection.annotation)
        matrix = replace(matrix, flag_loader=load_flags)
        if selection.probes is None and "probe_imported" in probes:
            matrix = matrix.filter_probes(probes["probe_imported"].to_numpy(bool))
    layer = getattr(source, "attrs", {}).get("layer")
    tables = [frame.set_axis(table.index) for frame in (source_samples, table) if frame is not None]
    matrix = _subset_matrix(matrix, selection, tables, layer)
    if selection.exclusion is None:
        return matrix
    is_excluded = selection.exclusion.find_probes(matrix.probes.index, matrix.load_flags)
    return matrix.filter_probes(~is_excluded)


def _find_usable_samples(
    samples: pd.DataFrame,
    selection: CohortSelection,
    tables: Sequence[pd.DataFrame],
    layer: str | None,
) -> np.ndarray:
    """Return a mask of `samples`, filtered by the status columns for `layer` in `tables`."""
    is_selected = np.ones(len(samples), bool)
    if selection.where is not None:
        is_selected &= evaluate_condition(samples, selection.where)
        if not is_selected.any():
            raise GpumethError(f"No sample meets where={selection.where!r}.")
    for table in tables:
        is_selected = omit_unusable_samples(
            table, is_selected, layer, include_failed=selection.include_failed
        )
    return is_selected


def select_usable_samples(dataset: Any, selection: CohortSelection) -> Any:
    """Return the samples of an xarray Dataset that `selection` would take from its store."""
    table = _read_coordinates(dataset, SAMPLE)
    is_selected = _find_usable_samples(table, selection, [table], None)
    return dataset.isel({SAMPLE: as_slice(np.flatnonzero(is_selected))})


def _subset_matrix(
    matrix: BetaMatrix,
    selection: CohortSelection,
    tables: Sequence[pd.DataFrame],
    layer: str | None,
) -> BetaMatrix:
    is_selected = _find_usable_samples(matrix.samples, selection, tables, layer)
    if is_selected.all() and selection.probes is None:
        return matrix
    probe_indices = np.arange(len(matrix.probes))
    if selection.probes is not None:
        probe_indices = probe_indices[matrix.match_probes(selection.probes)]
    return matrix.take_subset(probe_indices, np.flatnonzero(is_selected))


def convert_to_source_type(source: Any, matrix: BetaMatrix, values: Array) -> Any:
    """Return `values`, of shape (samples, probes), as probes by samples in the type of `source`."""
    if isinstance(source, pd.DataFrame):
        has_same_shape = source.shape == values.T.shape
        axes = source.axes if has_same_shape else [matrix.probes.index, matrix.samples.index]
        return pd.DataFrame(values.T, axes[0], axes[1], copy=False)
    if hasattr(source, "dims"):
        masks = {
            axis: is_in(source[axis].to_index().astype("str"), table.index)
            for axis, table in (("probe", matrix.probes), ("sample", matrix.samples))
        }
        source = source.isel({axis: mask for axis, mask in masks.items() if not mask.all()})
        from gpumeth.cohort.containers import replace_variable

        variable = type(source.variable)((PROBE, SAMPLE), values.T, encoding=source.encoding)
        return replace_variable(source, variable)
    return values.T
