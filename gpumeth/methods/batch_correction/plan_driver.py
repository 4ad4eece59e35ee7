"""The decision of `correct` to reuse, repair, extend or replace a layer, or to raise an error.

A corrected layer records its sample groups: the samples of the first call, then those of each
`--apply`. Repeating the calls group by group gives the same values again.
"""

import hashlib
import shlex
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpumeth.cohort.loading import CohortSelection, resolve_beta_layer, select_probe_rows
from gpumeth.engine.executor import Engine
from gpumeth.engine.progress import suppress_logging
from gpumeth.errors import GpumethError, format_count
from gpumeth.methods.batch_correction import PER_SAMPLE_METHODS
from gpumeth.methods.batch_correction.dispatch import BatchCorrection, CorrectionFit
from gpumeth.methods.batch_correction.driver import CorrectionWriter, get_sample_groups
from gpumeth.methods.batch_correction.saved_model import SavedModel, is_model_file
from gpumeth.store.derived_layers import check_layer_name
from gpumeth.store.repair import find_corrupt_columns, reset_columns
from gpumeth.store.schema import OK, PENDING, REMOVED, SKIPPED, STAGED_PREFIX
from gpumeth.store.selection import build_sample_view
from gpumeth.store.writer import StoreWriter

# With any --where, --apply also corrects samples that the layer has skipped.
ALL_SAMPLES = "sample_id is not None"
_OVERWRITE_HINT = "Give --overwrite to replace it, or another --out to keep both."


class SamplesChangedError(GpumethError):
    """The layer is up to date and has these options, but was fitted to other samples."""

    def __init__(self, change: str, hint: str) -> None:
        super().__init__(f"{change} {hint}")
        self.change = change


@dataclass(frozen=True)
class CorrectionRequest:
    correction: BatchCorrection
    selection: CohortSelection
    format_commands: Callable[[str], dict[str, str]]  # from the input layer to provenance entries


def _compute_digest(content: pd.DataFrame | np.ndarray) -> str:
    if isinstance(content, pd.DataFrame):
        content = pd.util.hash_pandas_object(content.sort_index()).to_numpy()
    return hashlib.sha256(content.tobytes()).hexdigest()[:16]


def _get_recorded_options(writer: StoreWriter, request: CorrectionRequest) -> dict[str, Any]:
    """Return the options, with a digest for each table or list that affects the values."""
    correction, selection = request.correction, request.selection
    options = correction.options.to_json()
    if correction.protected_probes is not None:
        encoded_ids = "\n".join(sorted(correction.protected_probes)).encode()
        options["listed"] = hashlib.sha256(encoded_ids).hexdigest()
    if correction.factors:
        options["factors"] = _compute_digest(correction.factors.table)
    if selection.annotation is not None:
        options["annotation"] = _compute_digest(selection.annotation)
    if selection.probes is not None or selection.exclusion is not None:
        options["probes"] = _compute_digest(select_probe_rows(writer, selection))
    return options


@dataclass
class CorrectionPlan:
    """One call of `correct` on a store."""

    writer: StoreWriter
    engine: Engine
    name: str
    request: CorrectionRequest
    load_recorded_request: Callable[[], CorrectionRequest]  # that of the layer's first group
    model_path: Path | None
    overwrite: bool
    repair: bool
    requires_report: bool

    def execute_plan(self) -> CorrectionFit | None:
        """Return the fit, or None if nothing had to be fitted."""
        writer, name = self.writer, self.name
        self._source = resolve_beta_layer(writer, self.request.selection.layer)
        check_layer_name(writer, name, corrected=True)
        if name in writer.get_lineage(self._source):
            raise GpumethError(f"--out {name} is an input of the correction. Choose another name.")
        if self.request.correction.factors:
            self.request.correction.factors.check_up_to_date(writer)
        if STAGED_PREFIX + name in writer.metadata.layers:
            writer.drop_layer(STAGED_PREFIX + name)
            writer.commit()
            writer.delete_orphaned_chunks()
        self._select_columns()
        self._options = _get_recorded_options(writer, self.request)
        if name not in writer.metadata.layers:
            return self._build_layer([self._columns])
        if differences := self._find_differences():
            self._require_overwrite(f"was made with {differences}")
            return self._build_layer([self._columns])
        layer = writer.metadata.layers[name]
        if writer.compute_input_hash(layer) != layer.input_hash:
            return self._rebuild_stale_layer()
        return self._extend_layer() if self.request.correction.saved_model else self._reuse_layer()

    def _select_columns(self) -> None:
        """Select the samples to fit, and the new unlabelled ones that need a saved model."""
        writer, correction = self.writer, self.request.correction
        selected_columns = self.request.selection.select_columns(writer, self._source)
        required_columns = f"{correction.options.keep} {correction.options.batch}"
        can_apply = self.model_path and self.name in writer.metadata.layers and not self.overwrite
        with suppress_logging() if can_apply else nullcontext():
            samples = build_sample_view(
                writer, column_subset=selected_columns, required_columns=required_columns
            )
            rows = correction.select_rows(samples)
        self._columns = selected_columns[rows]
        incomplete_columns = np.delete(selected_columns, rows)
        self._unlabelled_columns = incomplete_columns[:0]
        if can_apply:
            status = writer.samples[f"{self.name}_status"].to_numpy()
            self._unlabelled_columns = incomplete_columns[status[incomplete_columns] == PENDING]

    @property
    def _provenance(self) -> dict[str, Any]:
        return self.writer.metadata.layers[self.name].provenance

    @property
    def _is_fitted_in_store(self) -> bool:
        return "--apply" not in shlex.split(self._provenance["command"])

    def _get_groups(self) -> list[np.ndarray]:
        """Return the layer's groups without the samples that have been removed."""
        is_present = (self.writer.samples["import_status"] != REMOVED).to_numpy()
        return [group[is_present[group]] for group in get_sample_groups(self.writer, self.name)]

    def _require_overwrite(self, cause: str, hint: str = _OVERWRITE_HINT) -> None:
        if not self.overwrite:
            raise GpumethError(f"Layer {self.name} of {self.writer.path} {cause}. {hint}")

    def _find_differences(self) -> str:
        """Describe the layer's recorded options that differ from this call's, if there are any."""
        provenance, correction = self._provenance, self.request.correction
        if provenance["inputs"]["layers"] != [self._source]:
            return f"--layer {provenance['inputs']['layers'][0]}, not {self._source}"
        if correction.saved_model:
            is_same = provenance["correction"].get("model") == correction.saved_model.digest
            is_same &= correction.saved_model.options.items() <= provenance["options"].items()
            return "" if is_same else "another model"
        if not self._is_fitted_in_store:
            return "--apply"
        if provenance["method"] != correction.options.method:
            return f"--method {provenance['method']}"
        recorded_options = provenance["options"]
        names = [
            n
            for n in recorded_options | self._options
            if recorded_options.get(n) != self._options.get(n)
        ]
        return " and ".join(
            f"other {'protected probes' if name == 'listed' else name}"
            if name not in correction.options.to_json()
            else f"{name} = {recorded_options[name]!r}"
            for name in names
        )

    def _create_writer(self, request: CorrectionRequest) -> CorrectionWriter:
        return CorrectionWriter(self.writer, self.engine, self._source, request.selection)

    def _build_layer(self, groups: list[np.ndarray]) -> CorrectionFit | None:
        """Build the layer from scratch. Later `groups` use the model of the first."""
        writer, correction = self.writer, self.request.correction
        layer_writer = self._create_writer(self.request)
        first_group = layer_writer.fit_group(correction, groups[0])
        fit = first_group.fit
        model = fit.model if fit else None
        if model and self.model_path:
            model.check_replaceable(self.model_path, overwrite=self.overwrite)
        action_counts = fit.report["action"].value_counts() if fit else pd.Series(dtype=int)
        provenance = {
            "method": correction.options.method,
            "options": self._options,
            "correction": {
                "probes": action_counts[action_counts > 0].to_dict(),
                **(fit.details if fit else {}),
            },
            "inputs": {"layers": [self._source], "columns": fit.columns if fit else []},
        } | self.request.format_commands(self._source)
        layer = layer_writer.start_layer(self.name, provenance)
        layer_writer.add_group(layer, first_group)
        for columns in filter(len, groups[1:]):
            assert fit
            layer_writer.add_group(
                layer, layer_writer.fit_group(correction.with_fitted_model(fit), columns)
            )
        if layer != self.name:
            writer.promote_layer(layer)
        self._append_history(sum(map(len, groups)), first_group.matrix.pass_count)
        self._save_model(model)
        return fit

    def _save_model(self, model: SavedModel | None) -> None:
        if model and self.model_path:
            model.write_file(self.model_path, overwrite=self.overwrite)

    def _append_history(self, sample_count: int, pass_count: int) -> None:
        options = self.request.correction.options
        details = {"method": options.method, "options": options.to_json(), "passes": pass_count}
        self.writer.append_history("correct", layer=self.name, samples=sample_count, **details)
        self.writer.commit()

    def _rebuild_stale_layer(self) -> CorrectionFit | None:
        """Rebuild the layer. Samples that were corrected by `--apply` are not fitted."""
        writer, groups = self.writer, self._get_groups()
        if self.request.correction.saved_model:
            command = writer.format_rebuild_command(self.name)
            self._require_overwrite("is stale", f"Rebuild it with `{command}`.")
            return self._build_layer([self._columns])
        is_applied = np.isin(self._columns, np.concatenate([[], *groups[1:]]))
        if not np.array_equal(self._columns[~is_applied], groups[0]):
            self._require_overwrite("is stale, and was fitted to other samples")
        if len(groups) == 1:
            return self._build_layer([self._columns])
        return self._build_layer(self._get_usable_groups())

    def _get_usable_groups(self) -> list[np.ndarray]:
        first_group, *applied_groups = self._get_groups()
        has_input = self.writer.get_coverage(self._source)
        added_columns = np.setdiff1d(self._columns, np.concatenate([first_group, *applied_groups]))
        return [
            np.intersect1d(first_group, self._columns),
            *(g[has_input[g]] for g in applied_groups),
            added_columns,
        ]

    def _repair_layer(self, *, requires_fit: bool = False) -> tuple[CorrectionFit | None, bool]:
        """Rebuild corrupt shards. Return the first group's fit, if any, and whether it succeeded.

        It fails if the fit has changed, since the shards would be inconsistent with the others.
        """
        writer, name, groups = self.writer, self.name, self._get_groups()
        corrupt_columns = find_corrupt_columns(writer, name, self.engine, verify_all=self.repair)
        is_missing = ~writer.get_coverage(name)
        is_missing[corrupt_columns] = True
        incomplete_groups = [group for group in groups if is_missing[group].any()]
        if not (incomplete_groups or requires_fit):
            return None, True
        request, first_group = self.request, None
        correction = request.correction
        if correction.saved_model and self._is_fitted_in_store and is_missing[groups[0]].any():
            request = self.load_recorded_request()
        layer_writer = self._create_writer(request)
        if not request.correction.saved_model:
            first_group = layer_writer.fit_group(request.correction, groups[0])
            model_digest = first_group.fit.details.get("model") if first_group.fit else None
            is_same = model_digest == self._provenance["correction"].get("model")
            if not is_same or len(groups[0]) < len(get_sample_groups(writer, name)[0]):
                return first_group.fit, not incomplete_groups
        reset_columns(writer, name, corrupt_columns)
        writer.commit()
        for group in incomplete_groups:
            if first_group and group is groups[0]:
                fitted_group = first_group
            else:
                group_correction = (
                    correction.with_fitted_model(first_group.fit)
                    if first_group and first_group.fit
                    else correction
                )
                fitted_group = layer_writer.fit_group(group_correction, group)
            layer_writer.write_group(name, fitted_group, group[is_missing[group]])
        if incomplete_groups:
            self._append_history(
                int(is_missing[np.concatenate(groups)].sum()), fitted_group.matrix.pass_count
            )
        return (first_group.fit if first_group else None), True

    def _require_rebuild(self, cause: str) -> None:
        self._require_overwrite(
            f"{cause}, and its fit cannot be repeated because its samples, their columns, the "
            "device or the version of gpumeth have changed",
            f"`{self.writer.format_rebuild_command(self.name)}` rebuilds the entire layer.",
        )

    def _extend_layer(self) -> CorrectionFit | None:
        """Add the selected samples that are missing from the layer, using its saved model."""
        writer, name, selection = self.writer, self.name, self.request.selection
        if not self._repair_layer()[1]:
            self._require_rebuild("has corrupt shards")
            return self._build_layer([self._columns])
        self._save_model(self.request.correction.saved_model)
        # Skipped samples are added only if --where or --include-failed requests them.
        is_new = writer.samples[f"{name}_status"].to_numpy() != SKIPPED
        is_new |= selection.where is not None or selection.include_failed
        columns = self._columns[(is_new & ~writer.get_coverage(name))[self._columns]]
        if not len(columns):
            return None
        layer_writer = self._create_writer(self.request)
        fitted_group = layer_writer.fit_group(self.request.correction, columns)
        layer_writer.add_group(name, fitted_group)
        self._append_history(len(columns), fitted_group.matrix.pass_count)
        return fitted_group.fit

    def _reuse_layer(self) -> CorrectionFit | None:
        """Reuse a layer with the same options, unless `overwrite` is set and the samples differ."""
        writer, groups = self.writer, self._get_groups()
        fitted_columns = get_sample_groups(writer, self.name)[0]
        if self.overwrite and not np.array_equal(self._columns, fitted_columns):
            return self._build_layer([self._columns])
        selected_columns = np.union1d(self._columns, self._unlabelled_columns)
        added_columns = np.setdiff1d(selected_columns, np.concatenate(groups))
        dropped_columns = np.setdiff1d(groups[0], self._columns)
        is_unchanged = not len(added_columns) and not len(dropped_columns)
        digest = self._provenance["correction"].get("model")
        options = self.request.correction.options.to_json()
        requires_model = bool(
            self.model_path and not is_model_file(self.model_path, digest, options)
        )
        requires_report = (
            self.requires_report
            and is_unchanged
            and self._provenance["method"] not in PER_SAMPLE_METHODS
        )
        fit, is_intact = self._repair_layer(requires_fit=requires_model or requires_report)
        if not is_intact or (requires_model and fit and fit.details["model"] != digest):
            self._require_rebuild("has no saved model" if is_intact else "has corrupt shards")
            return self._build_layer([self._columns])
        if fit and requires_model:
            self._save_model(fit.model)
        commands = self.request.format_commands(self._source)
        # A new --where or --include-failed that selects the same samples replaces the recorded one.
        recorded_arguments = set(shlex.split(self._provenance["command"]))
        new_arguments = set(shlex.split(commands["command"])) - recorded_arguments
        has_new_flags = bool(new_arguments - {"--overwrite"})
        keeps_model = self.model_path or "--save" not in recorded_arguments
        if (fit and requires_model) or (is_unchanged and has_new_flags and keeps_model):
            provenance = self._provenance | commands
            writer.set_layer(
                self.name, replace(writer.get_valid_layer(self.name), provenance=provenance)
            )
        self._skip_unselected(selected_columns)
        if not is_unchanged:
            raise self._create_samples_error(len(added_columns), len(dropped_columns))
        return fit

    def _skip_unselected(self, selected_columns: np.ndarray) -> None:
        """Mark pending, unselected samples as skipped, so that the layer counts as complete."""
        writer, table = self.writer, self.writer.samples
        is_pending = (table[f"{self.name}_status"] == PENDING) & (table["import_status"] == OK)
        columns = np.setdiff1d(np.flatnonzero(is_pending), selected_columns)
        self._create_writer(self.request).skip_samples(self.name, columns)
        writer.commit()

    def _create_samples_error(self, added_count: int, dropped_count: int) -> SamplesChangedError:
        changes = (
            [f"is missing {format_count(added_count, 'selected sample')}"] if added_count else []
        )
        if dropped_count:
            changes.append(
                f"was fitted to {format_count(dropped_count, 'sample')} not selected now"
            )
        hint = _OVERWRITE_HINT
        if added_count and self.model_path:
            where = self.request.selection.where or ALL_SAMPLES
            flags = ["--apply", str(self.model_path), "--out", self.name, "--where", where]
            command = shlex.join(["gpumeth", "correct", str(self.writer.path), *flags])
            hint += f" `{command}` adds the new samples and keeps the earlier values."
        elif added_count and self._provenance["method"] == "combat":
            hint += " To keep the earlier values, add --save FILE, then use --apply FILE."
        return SamplesChangedError(
            f"Layer {self.name} of {self.writer.path} {' and '.join(changes)}. Fitting it again "
            "would change the values of every sample.",
            hint,
        )
