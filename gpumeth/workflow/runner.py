"""Execution of a pipeline's steps in order, as a single job or as a job array."""

import time
from dataclasses import replace
from typing import Any, cast

import pandas as pd

from gpumeth.arguments import (
    as_store,
    create_manifest_resolver,
    make_engine,
    run_import,
    select_resources,
)
from gpumeth.errors import GpumethError
from gpumeth.ingest.job_array import (
    JobArrayPlan,
    build_task_status_table,
    commit_array_tasks,
    run_array_task,
)
from gpumeth.methods.batch_correction import METHODS
from gpumeth.methods.batch_correction.plan_driver import ALL_SAMPLES, SamplesChangedError
from gpumeth.methods.normalization import NormalizationOptions
from gpumeth.methods.normalization.config import NormalizationConfig, parse_normalization_config
from gpumeth.methods.normalization.driver import plan_normalization
from gpumeth.options import RESOURCE_OPTIONS, EngineOptions, ImportOptions
from gpumeth.recorded_arguments import NONE, RESETTABLE_OPTIONS
from gpumeth.registry import get_command
from gpumeth.store.metadata import read_metadata
from gpumeth.store.schema import DEFAULT_LAYER, FAILED
from gpumeth.store.series_log import PARTIAL
from gpumeth.store.staging import StagingStore
from gpumeth.store.writer import StoreWriter, open_writer
from gpumeth.utils.messages import get_logger
from gpumeth.workflow.config import Pipeline, Stage
from gpumeth.workflow.step_cache import StepCache, get_store_state

log = get_logger(__name__)

_NORMALIZATION_OPTIONS = tuple(NormalizationOptions.__annotations__)


def _get_normalization_config(stage: Stage) -> NormalizationConfig:
    return parse_normalization_config(
        **{n: v for n, v in stage.options.items() if n in _NORMALIZATION_OPTIONS}
    ).resolve_config()


def _may_overwrite(pipeline: Pipeline, stage: Stage, step_cache: StepCache) -> bool:
    is_requested = pipeline.overwrite or stage.options.get("overwrite", False)
    return is_requested or step_cache.is_edited(stage)


def _get_normalization_arguments(stage: Stage, *, overwrite: bool) -> dict[str, Any]:
    """Return the options in full, so that deleting one from the file restores its default."""
    arguments = _get_normalization_config(stage).get_effective_options()
    if not overwrite:  # a layer continues with the defaults of the version that made it
        arguments = {k: v for k, v in arguments.items() if k not in ("map", "detection")}
    return arguments | {
        name: stage.options[name] for name in _NORMALIZATION_OPTIONS if name in stage.options
    }


def _get_normalized_layer(pipeline: Pipeline) -> str | None:
    stage = pipeline.get_stage("normalize")
    return stage.options.get("out", DEFAULT_LAYER) if stage else None


def _order_stages(pipeline: Pipeline) -> list[Stage]:
    stages, normalize_stage = list(pipeline.stages), pipeline.get_stage("normalize")
    fits_target = normalize_stage and _get_normalization_config(normalize_stage).between_array_step
    if normalize_stage and fits_target and pipeline.get_stage("qc"):
        index = stages.index(normalize_stage)  # QC first, to exclude failures from the target
        stages[index : index + 2] = stages[index + 1], stages[index]
    return stages


def _run_stage(pipeline: Pipeline, stage: Stage, step_cache: StepCache) -> Any:
    options, normalize_stage = stage.options, pipeline.get_stage("normalize")
    is_ingest = stage.name in ("geo", "import")
    imports_default_layer = is_ingest and _get_normalized_layer(pipeline) == DEFAULT_LAYER
    if normalize_stage and (stage is normalize_stage or imports_default_layer):
        overwrite = _may_overwrite(pipeline, normalize_stage, step_cache)
        normalization = _get_normalization_arguments(normalize_stage, overwrite=overwrite)
        normalization |= {"overwrite": overwrite}
        is_single_pass = not _get_normalization_config(normalize_stage).between_array_step
        is_single_pass &= not {"manifest", "platform"} & normalize_stage.options.keys()
        if stage.name == "import" and is_single_pass:
            options = pipeline.resources | options | normalization
            run = get_command("run").function
            with replace(stage, name="run", options=options).use_toml_spelling():
                return run(store=pipeline.store, qc=False, report=False, **options)
        if stage is normalize_stage:
            options = options | normalization
        elif stage.name == "geo":
            options = normalization | options
    elif stage.name == "geo":
        options = options | {"overwrite": _may_overwrite(pipeline, stage, step_cache)}
    return replace(stage, options=options).run_command(pipeline.store, **pipeline.resources)


def _run_correction(
    pipeline: Pipeline, stage: Stage, *, overwrite: bool, is_up_to_date: bool
) -> bool:
    """Return whether the store changed. New samples get the step's saved model, if it has one."""
    path, options = as_store(pipeline.store), stage.options
    initial_commit = read_metadata(path).commit
    defaults: dict[str, Any] = dict.fromkeys(RESETTABLE_OPTIONS, NONE) | METHODS.defaults
    defaults |= {"reference": NONE, "include_failed": False, "missing_values": []}
    defaults["method"] = "factors" if "factors" in options else METHODS.default_method
    arguments: dict[str, Any] = defaults | pipeline.resources | options | {"overwrite": overwrite}
    arguments["report"] = not is_up_to_date and options.get("report", False)
    try:
        get_command("correct").function(pipeline.store, **arguments)
    except SamplesChangedError as error:
        if "save" not in options:
            raise GpumethError(
                f"[correct] of {pipeline.path}: {error.change} Add overwrite = true to the step "
                "to fit it again whenever the samples change. With ComBat, add "
                'save = "model.npz" instead to keep the earlier values and correct new samples '
                "with that model."
            ) from error
        names = ("out", "layer", "include_failed", "report", *RESOURCE_OPTIONS)
        shared_arguments = {name: arguments[name] for name in names if name in arguments}
        where = options.get("where", ALL_SAMPLES)
        get_command("correct").function(
            pipeline.store, apply=options["save"], where=where, **shared_arguments
        )
    return read_metadata(path).commit != initial_commit


def _record_initial_options(pipeline: Pipeline, step_cache: StepCache) -> None:
    """Record the options before running, so that an edit after a failed first run is detected."""
    for stage in (stage for stage in pipeline.stages if stage.output_layer):
        if not step_cache.is_edited(stage):
            step_cache.record_options(stage)


def run_stages(pipeline: Pipeline) -> pd.DataFrame:
    step_cache, rows = StepCache(pipeline), []
    _record_initial_options(pipeline, step_cache)
    for stage in _order_stages(pipeline):
        start_time, failed_rows = time.monotonic(), pd.DataFrame()
        state = None if stage.step.is_incremental else get_store_state(pipeline, stage)
        is_up_to_date = bool(state) and step_cache.is_up_to_date(stage, state)
        if is_up_to_date and stage.name != "correct":  # `correct` checks for corrupt shards
            log.info(f"[{stage.name}] is unchanged.")
            rows.append((stage.name, "unchanged", 0, 0.0))
            continue
        log.info(f"Running [{stage.name}].")
        if stage.name == "correct":
            overwrite = _may_overwrite(pipeline, stage, step_cache)
            with stage.use_toml_spelling():
                has_changed = _run_correction(
                    pipeline, stage, overwrite=overwrite, is_up_to_date=is_up_to_date
                )
            has_changed |= not is_up_to_date
        else:
            result, has_changed = _run_stage(pipeline, stage, step_cache), True
        if state:
            step_cache.record_state(
                stage, get_store_state(pipeline, stage) if stage.step.writes_store else state
            )
        else:
            failed_rows = result[result["status"].isin([FAILED, PARTIAL])]
            has_changed = bool(result["status"].isin(["ok", PARTIAL]).any())
        if stage.output_layer:
            step_cache.record_options(stage)
        for name, row in failed_rows.iterrows():
            log.warning(f"{name} failed: {row['reason']}")
        status = "done" if has_changed else "unchanged"
        rows.append((stage.name, status, len(failed_rows), round(time.monotonic() - start_time, 2)))
    return pd.DataFrame(rows, columns=["step", "status", "failed", "seconds"]).set_index("step")


def _get_engine_options(pipeline: Pipeline, stage: Stage | None) -> EngineOptions:
    stage_resources = select_resources(stage.options) if stage else {}
    return cast(EngineOptions, pipeline.resources | stage_resources)


def check_job_array_support(pipeline: Pipeline) -> None:
    has_array_step = pipeline.get_stage("import") or pipeline.get_stage("normalize")
    if pipeline.get_stage("geo") or not has_array_step:
        raise GpumethError(
            f"A job array parallelizes [import] and [normalize], so {pipeline.path} needs one of "
            "them, and no [geo]. Run it as one job with `gpumeth run`."
        )


def plan_job_array(pipeline: Pipeline) -> dict[str, int]:
    import_stage, normalize_stage = pipeline.get_stage("import"), pipeline.get_stage("normalize")
    step_cache = StepCache(pipeline)
    _record_initial_options(pipeline, step_cache)

    def plan_layer(writer: StoreWriter) -> None:
        if not normalize_stage:
            return
        options, layer = normalize_stage.options, _get_normalized_layer(pipeline) or DEFAULT_LAYER
        resolver = create_manifest_resolver(options.get("manifest"), options.get("platform"))
        engine = make_engine(_get_engine_options(pipeline, normalize_stage))
        overwrite = _may_overwrite(pipeline, normalize_stage, step_cache)
        arguments = _get_normalization_arguments(normalize_stage, overwrite=overwrite)
        request = parse_normalization_config(**arguments)
        flags = {"overwrite": overwrite, "repair": options.get("repair", False)}
        with normalize_stage.use_toml_spelling():
            plan_normalization(
                writer, layer, request, resolver, engine, for_job_array=True, **flags
            )

    if import_stage:
        options = import_stage.spec.validate(pipeline.resources | import_stage.options)
        run_import(
            options.get("inputs"),
            pipeline.store,
            cast(ImportOptions, options),
            plan_job_array=plan_layer,
        )
    else:
        with open_writer(as_store(pipeline.store)) as writer:
            plan_layer(writer)
            writer.commit()
    store = StagingStore(as_store(pipeline.store))
    partitions = JobArrayPlan(store, _get_normalized_layer(pipeline)).partitions
    return {"samples": sum(map(len, partitions)), "shards": len(partitions)}


def run_pipeline_task(pipeline: Pipeline, task_number: int, task_count: int) -> int:
    stage = pipeline.get_stage("import") or pipeline.get_stage("normalize")
    engine = make_engine(_get_engine_options(pipeline, stage))
    layer = _get_normalized_layer(pipeline)
    return run_array_task(as_store(pipeline.store), layer, task_number, task_count, engine)


def get_job_array_status(pipeline: Pipeline, task_count: int | None) -> pd.DataFrame:
    layer = _get_normalized_layer(pipeline)
    return build_task_status_table(as_store(pipeline.store), layer, task_count)


def finalise_job_array(pipeline: Pipeline) -> pd.DataFrame:
    with open_writer(as_store(pipeline.store)) as writer:
        commit_array_tasks(writer, _get_normalized_layer(pipeline))
    return run_stages(pipeline)
