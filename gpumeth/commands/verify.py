"""`gpumeth verify`."""

from typing import Unpack

from gpumeth.arguments import as_store, make_engine
from gpumeth.commands.declaration import command
from gpumeth.errors import GpumethError
from gpumeth.options import DataFrame, EngineOptions, StorePath
from gpumeth.registry import Arguments


def _report_integrity_errors(errors: DataFrame, arguments: Arguments) -> None:
    if len(errors):
        heading = f"{arguments['store']} failed verification."
        raise GpumethError("\n".join([heading, *errors["problem"]]))
    print(f"{arguments['store']} passed verification.")


@command("verify", 84, summarize=_report_integrity_errors)
def verify(store: StorePath, **options: Unpack[EngineOptions]) -> DataFrame:
    """Check every file of a store for corruption.

    Returns
    -------
    DataFrame
        A row for each integrity error. It is empty if the store is intact.
    """
    from gpumeth.store.inspection import verify_store
    from gpumeth.store.reader import Store

    return verify_store(Store(as_store(store)), make_engine(options))
