"""`gpumeth.open`, which has no subcommand."""

from typing import TYPE_CHECKING, Any

from gpumeth.utils.filesystem import PathLike

if TYPE_CHECKING:
    from xarray import Dataset


def open(store: PathLike, *, chunks: int | str | dict[str, Any] | None = None) -> "Dataset":
    """Open the current state of a store as a lazy xarray Dataset.

    Reading from a missing or corrupt file raises `GpumethError`.

    Parameters
    ----------
    store : path
        The store's directory or s3:// URL.
    chunks : int or str or dict, optional
        If given, the layers are Dask arrays, as in `xarray.open_dataset`. {} gives one chunk per
        shard, "auto" joins shards up to Dask's chunk size, and a dict gives sizes by dimension.

    Returns
    -------
    Dataset
        One variable per layer, with the dimensions `probe` and `sample`.
    """
    from gpumeth.commands.xarray_engine import StoreEntrypoint
    from gpumeth.store.xarray_backend import chunk_layers

    dataset = StoreEntrypoint().open_dataset(store)
    return dataset if chunks is None else chunk_layers(dataset, chunks)
