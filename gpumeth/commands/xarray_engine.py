"""`xarray.open_dataset(store, engine="gpumeth")`.

xarray loads every engine when it first opens any file, so the store's modules load only on use.
"""

from collections.abc import Iterable
from typing import Any

from xarray import Dataset
from xarray.backends import BackendEntrypoint

from gpumeth.arguments import as_list, as_store


class StoreEntrypoint(BackendEntrypoint):
    description = "Open a gpumeth store, with checksums verified and removed samples hidden"

    def open_dataset(
        self, filename_or_obj: Any, *, drop_variables: str | Iterable[str] | None = None
    ) -> Dataset:
        from gpumeth.store.reader import Store
        from gpumeth.store.xarray_backend import create_lazy_dataset

        dataset = create_lazy_dataset(Store(as_store(filename_or_obj).absolute()))
        return dataset.drop_vars(as_list(drop_variables), errors="ignore")
