"""`gpumeth merge`."""

from typing import Annotated, Unpack

from gpumeth.arguments import as_list, as_store, make_engine, parse_storage_options
from gpumeth.commands.declaration import command
from gpumeth.commands.summaries import print_sample_statuses
from gpumeth.options import DataFrame, NewStoreOptions, Option, Paths, TargetStore


@command("merge", 13, summarize=print_sample_statuses)
def merge(
    stores: Annotated[Paths, Option("Two or more stores.")],
    *,
    store: TargetStore,
    **options: Unpack[NewStoreOptions],
) -> DataFrame:
    """Merge stores on their common probes.

    Across platforms, replicate probes are averaged under their id without the suffix. A rerun adds
    only new samples.

    Returns
    -------
    DataFrame
        A row for each sample, with its `status` ("ok", "failed", or "present" if already
        merged), the `reason` for a failure, and its `store`. A failed sample raises no error.
    """
    from gpumeth.ingest.merge import merge_stores

    paths, storage_options = list(map(as_store, as_list(stores))), parse_storage_options(options)
    return merge_stores(paths, as_store(store), make_engine(options), storage_options)
