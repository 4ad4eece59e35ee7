"""The cache that records whether a pipeline's steps are up to date with their inputs."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpumeth.arguments import as_path, as_store
from gpumeth.io.manifest.annotation_cache import list_installed_tables
from gpumeth.options import RESOURCE_OPTIONS
from gpumeth.store.backends import get_report_path
from gpumeth.store.reader import Store
from gpumeth.store.recorded_sex import is_sex_column
from gpumeth.store.schema import DEFAULT_LAYER, SAMPLE
from gpumeth.utils.filesystem import get_file_signature, open_atomic
from gpumeth.version import __version__
from gpumeth.workflow.config import Pipeline, Stage

# Every analysis may read these sample columns, in addition to those that its options name.
_STATUS_COLUMNS = ("sample_id", "import_status", "import_fingerprint", "excluded", "qc_status")
_GROUPING_COLUMNS = ("qc_person", "slide", "plate", "geo_series")
_LAYER_INDEPENDENT_OPTIONS = (*RESOURCE_OPTIONS, "report", "save", "overwrite", "repair")


def _get_non_resource_options(stage: Stage) -> dict[str, Any]:
    return {k: v for k, v in stage.options.items() if k not in RESOURCE_OPTIONS}


def get_store_state(pipeline: Pipeline, stage: Stage) -> Any:
    """Return the metadata of the layers and columns that `stage` reads or writes."""
    store = Store(as_store(pipeline.store))
    options_text = " ".join(map(str, stage.options.values()))
    metadata, reads_entire_store = store.metadata, stage.step.reads_entire_store
    layers = store.get_lineage(stage.options.get("layer", store.default_layer))
    layers = store.layer_names if reads_entire_store else [*layers, stage.output_layer or ""]

    def is_read(name: str) -> bool:
        is_qc_column = stage.name == "qc" and name.startswith("qc_")
        is_standard = name.lower() in _STATUS_COLUMNS + _GROUPING_COLUMNS or is_sex_column(name)
        return reads_entire_store or is_qc_column or is_standard or name in options_text

    return (
        [metadata.layers[name].to_json() for name in layers if name in metadata.layers],
        sorted(
            (vector.name, vector.checksum)
            for vector in metadata.vectors
            if vector.axis != SAMPLE or is_read(vector.name)
        ),
    )


def _get_file_state(pipeline: Pipeline, stage: Stage) -> Any:
    """Return the signatures of the input and output files, so that a deleted result is rebuilt."""
    options = _get_non_resource_options(stage).values()
    value_lists = (value if isinstance(value, list) else [value] for value in options)
    names = [value for values in value_lists for value in values if isinstance(value, str)]
    names += stage.input_paths.get("exclude_probes", [])
    directories = [as_path(name) for name in stage.output_paths if as_path(name).is_dir()]
    state: list[Any] = [
        *map(get_file_signature, names),
        *(sorted(map(str, directory.iterdir())) for directory in directories),
    ]
    if stage.name == "report" and "out" not in stage.options:
        state.append(get_report_path(as_store(pipeline.store)).exists())
    if stage.step.reads_annotation_tables or "exclude_probes" in stage.options:
        state += list_installed_tables().items()  # a table installed later changes the result
    return state


def _get_layer_options(pipeline: Pipeline, stage: Stage) -> list[dict[str, Any]]:
    """Return the options of the step that makes a layer, then of those that make its input."""
    options = [{k: v for k, v in stage.options.items() if k not in _LAYER_INDEPENDENT_OPTIONS}]
    if stage.name == "correct":
        for earlier_stage in pipeline.stages[: pipeline.stages.index(stage)]:
            is_source = earlier_stage.output_layer == stage.options.get("layer", DEFAULT_LAYER)
            options += _get_layer_options(pipeline, earlier_stage) if is_source else []
    return options


class StepCache:
    """The digests of completed steps, stored in a hidden file next to the pipeline file."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._path: Path = pipeline.state_path
        self._digests: dict[str, str] = {}
        with suppress(FileNotFoundError, ValueError):
            self._digests = json.loads(self._path.read_bytes())

    def _get_state_entry(self, stage: Stage, state: Any) -> tuple[str, str]:
        digest_inputs = [
            __version__,
            _get_non_resource_options(stage),
            state,
            _get_file_state(self._pipeline, stage),
        ]
        digest = hashlib.sha256(json.dumps(digest_inputs, sort_keys=True).encode()).hexdigest()
        return " ".join([stage.name, stage.output_layer or "", *stage.output_paths]), digest

    def is_up_to_date(self, stage: Stage, state: Any) -> bool:
        return self._get_state_entry(stage, state) in self._digests.items()

    def record_state(self, stage: Stage, state: Any) -> None:
        self._digests.update([self._get_state_entry(stage, state)])
        self._write_digests()

    def _get_options_entry(self, stage: Stage) -> tuple[str, str]:
        options = json.dumps(_get_layer_options(self._pipeline, stage), sort_keys=True)
        key = f"options of {stage.name} {stage.output_layer} in {self._pipeline.store}"
        return key, hashlib.sha256(options.encode()).hexdigest()

    def is_edited(self, stage: Stage) -> bool:
        """Return whether the options of a step that writes a layer changed since its last run."""
        key, digest = self._get_options_entry(stage)
        return self._digests.get(key, digest) != digest

    def record_options(self, stage: Stage) -> None:
        if (entry := self._get_options_entry(stage)) not in self._digests.items():
            self._digests.update([entry])
            self._write_digests()

    def _write_digests(self) -> None:
        with open_atomic(self._path) as file:
            file.write(json.dumps(self._digests, indent=1).encode())
