"""`gpumeth normalize`."""

from typing import Annotated, Any, Unpack

from gpumeth.arguments import (
    as_store,
    create_manifest_resolver,
    is_path,
    make_engine,
    parse_normalization_options,
)
from gpumeth.commands.declaration import command
from gpumeth.commands.summaries import print_sample_statuses
from gpumeth.methods.normalization import NormalizationOptions
from gpumeth.options import (
    EngineOptions,
    Manifests,
    Option,
    Overwrite,
    Platform,
    ProbeIds,
    Repair,
    Source,
)
from gpumeth.registry import PipelineStep


class NormalizeOptions(EngineOptions, NormalizationOptions, total=False):
    pass


@command(
    "normalize",
    20,
    summarize=print_sample_statuses,
    pipeline_step=PipelineStep(
        is_repeatable=False,
        is_incremental=True,
        get_output_layer=lambda options: options.get("out", "beta"),
    ),
    store_options=("out", "overwrite", "refit", "repair"),
    memory_options=("probes",),
)
def normalize(
    source: Source,
    *,
    out: Annotated[str, Option("The layer to write.")] = "beta",
    overwrite: Overwrite = False,
    refit: Annotated[
        bool, Option("Refit a between-array method's target, and renormalize all samples.")
    ] = False,
    repair: Repair = False,
    manifest: Manifests = None,
    platform: Platform = None,
    probes: ProbeIds = None,
    **options: Unpack[NormalizeOptions],
) -> Any:
    """Normalize signals to betas (GMQN, BMIQ, noob and others).

    Only samples that are missing from the layer are processed. illumina, dasen, quantile and
    funnorm first fit a target to all arrays, which the store keeps for later arrays. The other
    steps are single-sample. An existing layer keeps each option that is not given, and its missing
    or corrupt shards are rebuilt.

    Returns
    -------
    DataFrame or Dataset
        For a store, a table like that of `import_arrays`. For data in memory, a Dataset with
        `beta`. That data is (meth, unmeth), a mapping or Dataset of layers, or one matrix of betas.
        A matrix is a DataFrame, a DataArray, or a NumPy or CuPy array with `probes`.
    """
    request = parse_normalization_options(options)
    engine, resolver = make_engine(options), create_manifest_resolver(manifest, platform)
    if is_path(source):
        from gpumeth.methods.normalization.driver import normalize_store, plan_normalization
        from gpumeth.store.writer import open_writer

        with open_writer(as_store(source)) as writer:
            flags = {"refit": refit, "overwrite": overwrite, "repair": repair}
            plan = plan_normalization(writer, out, request, resolver, engine, **flags)
            return normalize_store(writer, plan, engine)
    from gpumeth.methods.normalization.memory_driver import normalize_in_memory, to_in_memory_layers

    config = request.resolve_config()
    layers = to_in_memory_layers(source, probes, resolver, config)
    return normalize_in_memory(layers, config, engine.local)
