"""`gpumeth doctor`."""

from typing import Annotated

from gpumeth.commands.declaration import command
from gpumeth.errors import GpumethError, format_list
from gpumeth.options import DataFrame, Option
from gpumeth.registry import Arguments


def _print_checks(table: DataFrame, _: Arguments) -> None:
    for check, status, details, hint in table.itertuples():
        print(f"{status:<9}{check:<15}{details}")
        if hint:
            print(f"{'':<24}{hint}")
    if len(failed_checks := table.index[table["status"] == "problem"]):
        raise GpumethError(f"These checks need attention: {format_list(failed_checks)}.")


@command("doctor", 97, summarize=_print_checks)
def doctor(
    *,
    compile: Annotated[
        bool, Option("Compile the CPU's kernels now, instead of at first use.")
    ] = False,
    portable: Annotated[
        bool, Option("Compile for every processor with this one's vector instructions.")
    ] = False,
) -> DataFrame:
    """Check the GPU, libraries, caches and manifests.

    Returns
    -------
    DataFrame
        A row for each check, with its `status` (ok, absent or problem), `found` and `advice`.
    """
    from gpumeth.diagnostics.environment import run_diagnostics

    if portable and not compile:
        raise GpumethError("--portable only affects compilation. Give --compile as well.")
    if compile:
        from gpumeth.diagnostics.precompile import compile_kernels

        compile_kernels(portable=portable)
    return run_diagnostics()
