"""`gpumeth reference fit`."""

from typing import Annotated, Unpack

from gpumeth.arguments import as_path, as_store, create_manifest_resolver, is_path, make_engine
from gpumeth.commands.declaration import command
from gpumeth.errors import GpumethError
from gpumeth.options import (
    EngineOptions,
    IncludeFailed,
    Option,
    OutputFile,
    Overwrite,
    Paths,
    ProbeIds,
    Reference,
    Source,
    Where,
)
from gpumeth.registry import Arguments
from gpumeth.utils.filesystem import PathLike


def _print_path(_: Reference, arguments: Arguments) -> None:
    print(f"Wrote the reference to {arguments['out']}.")


@command(
    "reference fit",
    21,
    summarize=_print_path,
    store_options=("where", "include_failed"),
    memory_options=("manifest", "platform", "probes"),
)
def fit_reference(
    source: Source,
    *,
    out: Annotated[
        PathLike | None, Option("The JSON file to write.", is_required_by_cli=True), OutputFile()
    ] = None,
    overwrite: Overwrite = False,
    statistic: Annotated[str, Option("median, or mean as in the GMQN R package.")] = "median",
    where: Where = None,
    include_failed: IncludeFailed = False,
    manifest: Annotated[
        Paths | None, Option("The manifest of signals in memory.", is_python_only=True)
    ] = None,
    platform: Annotated[
        str | None, Option("The array platform, for signals in memory.", is_python_only=True)
    ] = None,
    probes: ProbeIds = None,
    **options: Unpack[EngineOptions],
) -> Reference:
    """Fit a GMQN reference to each probe's median or mean signals.

    Returns
    -------
    Reference
        The fitted reference, which can be passed as `reference` instead of the file.
    """
    from gpumeth.methods.normalization import reference_driver
    from gpumeth.store.reader import Store

    engine = make_engine(options)
    if is_path(source):
        store = Store(as_store(source))
        signals = reference_driver.create_store_signal_source(store, where, include_failed)
    else:
        from gpumeth.cohort.containers import convert_anndata_layers
        from gpumeth.cohort.loading import CohortSelection, select_usable_samples
        from gpumeth.methods.normalization.memory_driver import (
            create_memory_signal_source,
            to_in_memory_layers,
        )

        if "sample" in getattr(source := convert_anndata_layers(source), "dims", ()):
            selection = CohortSelection(where=where, include_failed=include_failed)
            source = select_usable_samples(source, selection)
        elif where is not None:
            raise GpumethError("`where` needs a store. Select the samples before passing them.")
        engine = engine.local
        layers = to_in_memory_layers(source, probes, create_manifest_resolver(manifest, platform))
        signals = create_memory_signal_source(layers, engine)
    reference = reference_driver.fit_reference(signals, statistic, engine)
    if out is not None and not reference.is_saved_in(path := as_path(out)):
        if path.exists() and not overwrite:
            raise GpumethError(
                f"{path} exists, and does not contain the reference of these samples and options. "
                "Give --overwrite to replace it, or another --out."
            )
        reference.save(path, {"samples": signals.sample_count, "statistic": statistic})
    return reference
