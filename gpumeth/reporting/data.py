"""The report's input: a store's sample table and a size-limited subset of its values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gpumeth.cohort.loading import resolve_beta_layer
from gpumeth.cohort.matrix import BetaMatrix, hash_ids
from gpumeth.engine.executor import Engine
from gpumeth.engine.progress import suppress_logging
from gpumeth.errors import GpumethError
from gpumeth.io.delimited import normalize_column_name
from gpumeth.io.manifest.model import is_genotype
from gpumeth.io.sample_sheet.reader import CATEGORY_HEADERS
from gpumeth.methods.batch_correction.audit import compute_probe_changes
from gpumeth.methods.batch_correction.batch_design import MIN_BATCH_SIZE
from gpumeth.methods.batch_correction.dispatch import BatchCorrection, CorrectionOptions
from gpumeth.methods.batch_correction.driver import correct_in_memory
from gpumeth.methods.batch_correction.protection import is_on_sex_chromosome
from gpumeth.methods.clustering.features import FeatureMatrix
from gpumeth.store.qc_status import has_qc_results, is_qc_column
from gpumeth.store.reader import Store
from gpumeth.store.schema import CATEGORY_COLUMNS, OK, PROBE, RESERVED_COLUMNS
from gpumeth.store.selection import build_sample_view, select_probes
from gpumeth.utils.type_inference import as_text
from gpumeth_kernels.moments import compute_moments

MAX_PLOTTED_SAMPLES = 2000
_MAX_VALUES = 4_000_000
_PCA_PROBE_COUNT, _COMPONENT_COUNT = 1000, 8
_MAX_CORRECTED_VALUES = 1_000_000
_BATCH_COLUMN_ALIASES = {name for names in CATEGORY_HEADERS.values() for name in names} - {"array"}
_MAX_VARIABLES, _MAX_REQUESTED_PROBES = 30, 12


@dataclass(frozen=True)
class CorrectionEffect:
    """Betas of a subset of probes, before and after a stored or trial correction."""

    title: str
    batches: pd.Series  # by sample
    before: pd.DataFrame  # samples by probes
    after: pd.DataFrame
    is_trial: bool

    @cached_property
    def probe_metrics(self) -> pd.DataFrame:
        metrics = compute_probe_changes(self.before.to_numpy(), self.after.to_numpy())
        return metrics.set_axis(self.before.columns).dropna()


class ReportData:
    def __init__(
        self, store: Store, engine: Engine, layer: str | None = None, probe_ids: Sequence[str] = ()
    ) -> None:
        """`probe_ids` are always included in the subset of probes that is read."""
        self.store, self._engine = store, engine
        if len(probe_ids) > _MAX_REQUESTED_PROBES:
            raise GpumethError(
                f"Choose up to {_MAX_REQUESTED_PROBES} probes, not {len(probe_ids):,}."
            )
        self._requested_rows = (
            select_probes(store, PROBE, probe_ids).rows if probe_ids else np.arange(0)
        )
        self.layer_errors: list[str] = []
        self.layers = [name for name in store.layer_names if self._check_layer(name)]
        self.layer = layer or (
            store.default_layer if store.default_layer in self.layers else "beta_raw"
        )
        if not store.get_coverage(self.layer).any() and not layer:
            self.layer = "beta_raw"
        resolve_beta_layer(store, self.layer)
        self.samples = build_sample_view(store)
        if not has_qc_results(self.samples):  # qc_ columns then come from the sample sheet
            self.samples = self.samples.rename(
                columns=lambda name: f"sheet_{name}" if is_qc_column(name) else name
            )
        self._values_cache: dict[str, np.ndarray] = {}

    def _check_layer(self, name: str) -> bool:
        try:
            self.store.get_valid_layer(name)
        except GpumethError as error:
            self.layer_errors.append(str(error))
            return False
        return True

    @cached_property
    def columns(self) -> np.ndarray:
        """Store indices of the plotted samples. A large cohort is subsampled by slide."""
        table = self.store.samples
        candidates = np.flatnonzero(
            self.store.get_coverage(self.layer) & ~table["excluded"].to_numpy()
        )
        slides = as_text(table["slide"]) if "slide" in table else pd.Series("", table.index)
        groups = pd.Index(slides.where(slides != "", table.index.to_series()))[candidates]
        order = np.lexsort((hash_ids(table.index[candidates], 1), hash_ids(groups, 1)))
        return np.sort(candidates[order[:MAX_PLOTTED_SAMPLES]])

    @cached_property
    def plotted_samples(self) -> pd.DataFrame:
        return self.samples.loc[self.store.samples.index[self.columns]]

    @cached_property
    def probes(self) -> pd.DataFrame:
        """The plotted probes: evenly spaced, complete chunks, as a partial read costs the same."""
        table = self.store.read_axis(PROBE, ["probe_code", "probe_chromosome"])
        is_usable = self.store.read_imported_probe_mask() & ~is_genotype(table.index)
        is_autosomal = is_usable & ~is_on_sex_chromosome(table)
        rows = np.flatnonzero(is_autosomal if is_autosomal.any() else is_usable)
        max_probes = _MAX_VALUES // max(len(self.columns), 1)
        if len(rows) > max_probes:
            chunk_height = self.store.metadata.layers[self.layer].chunk_height
            chunk_count = max(max_probes // chunk_height, 2)
            midpoints = (np.arange(chunk_count) * 2 + 1) * len(rows) // (2 * chunk_count)
            rows = rows[np.isin(rows // chunk_height, rows[midpoints] // chunk_height)]
            rows = rows[:: -(-len(rows) // max_probes)]
        rows = np.union1d(rows, self._requested_rows)
        return table.iloc[rows].assign(row=rows)

    @property
    def requested_probes(self) -> pd.Index:
        return self.probes.index[np.isin(self.probes["row"], self._requested_rows)]

    def read_values(self, layer: str) -> np.ndarray:
        """Return the values of `layer` as plotted samples by `probes`."""
        if layer not in self._values_cache:
            self._values_cache[layer] = self.store.read_layer(
                layer, self.columns, self.probes["row"].to_numpy()
            )
        return self._values_cache[layer]

    @cached_property
    def variables(self) -> pd.DataFrame:
        """User columns of the plotted samples that vary and are not ids, batch columns first."""
        layer_columns = {
            c for layer in self.store.metadata.layers.values() for c in layer.sample_columns
        }
        table = self.plotted_samples.loc[
            :, [c not in layer_columns and c not in RESERVED_COLUMNS for c in self.plotted_samples]
        ]
        names = sorted(table.columns, key=lambda name: name not in CATEGORY_COLUMNS)
        unique_counts = table.nunique()
        selected_names = [
            name
            for name in names
            if not is_qc_column(name)
            and (
                name in CATEGORY_COLUMNS or normalize_column_name(name) not in _BATCH_COLUMN_ALIASES
            )
            and unique_counts[name] > 1
            and (table[name].dtype.kind == "f" or unique_counts[name] < 0.9 * table[name].count())
        ]
        return table[selected_names[:_MAX_VARIABLES]]

    @cached_property
    def components(self) -> pd.DataFrame | None:
        betas = self.read_values(self.layer)
        statistics = compute_moments(np.ascontiguousarray(betas.T))
        usable_indices = np.flatnonzero((statistics.variance > 0) & (2 * statistics.n > len(betas)))
        if len(betas) < 3 or len(usable_indices) < 2:
            return None
        top_indices = usable_indices[np.argsort(-statistics.variance[usable_indices])]
        top_indices, sample_ids = top_indices[:_PCA_PROBE_COUNT], self.plotted_samples.index
        features = FeatureMatrix(betas[:, top_indices], sample_ids, self.probes.index[top_indices])
        scores, variance_ratios = features.compute_components(_COMPONENT_COUNT)
        table = pd.DataFrame(scores, sample_ids).rename(columns=lambda n: f"pc{n + 1}")
        table.attrs["variance_explained"] = variance_ratios.tolist()
        return table

    def _read_probe_subset(self, layer: str) -> pd.DataFrame:
        is_selected = np.isin(self.probes["row"], self._requested_rows)
        is_selected[:: max(-(-self.read_values(layer).size // _MAX_CORRECTED_VALUES), 1)] = True
        return pd.DataFrame(
            self.read_values(layer)[:, is_selected],
            self.plotted_samples.index,
            self.probes.index[is_selected],
        )

    def _run_trial_correction(self) -> CorrectionEffect | None:
        samples = self.plotted_samples
        slides = as_text(samples["slide"]) if "slide" in samples else pd.Series(dtype="str")
        slides = slides[(slides != "") & (slides.map(slides.value_counts()) >= MIN_BATCH_SIZE)]
        if slides.nunique() < 2:
            return None
        before = self._read_probe_subset(self.layer).loc[slides.index]
        values, probes = before.to_numpy(), pd.DataFrame(index=before.columns)
        matrix = BetaMatrix(
            probes, slides.to_frame(), lambda p, s=slice(None): values[s][:, p], self._engine.local
        )
        with suppress_logging():
            options = CorrectionOptions.resolve(
                {"batch": "slide", "keep": "none", "protect": False}
            )
            after = correct_in_memory(matrix, BatchCorrection(options))[0]
        title = f"a trial of ComBat by slide on {self.layer}, with no covariates"
        return CorrectionEffect(
            title, slides, before, pd.DataFrame(after, before.index, before.columns), True
        )

    @cached_property
    def correction(self) -> CorrectionEffect | None:
        """The effect of `layer` if corrected, else of the last corrected layer, else of a trial."""
        layers = self.store.metadata.layers
        corrected_layers = [name for name in self.layers if layers[name].is_corrected]
        if not corrected_layers:
            return self._run_trial_correction()
        name = self.layer if self.layer in corrected_layers else corrected_layers[-1]
        provenance = layers[name].provenance
        is_covered = self.store.get_coverage(name)[self.columns]
        source = provenance["inputs"]["layers"][0]
        batch = provenance["options"].get("batch") or "slide"
        batch = batch if batch in self.plotted_samples else "slide"
        batches = (
            as_text(self.plotted_samples[batch])
            if batch in self.plotted_samples
            else pd.Series("all", self.plotted_samples.index, name="batch")
        )
        if is_covered.sum() < 2:
            return None
        before, after = (self._read_probe_subset(layer)[is_covered] for layer in (source, name))
        return CorrectionEffect(f"{source} to {name}", batches[is_covered], before, after, False)

    @property
    def imported_samples(self) -> pd.DataFrame:
        return self.samples[self.samples["import_status"] == OK]
