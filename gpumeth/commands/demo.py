"""`gpumeth demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Unpack

from gpumeth.arguments import as_path
from gpumeth.commands.declaration import command
from gpumeth.commands.export import export
from gpumeth.commands.open import open
from gpumeth.commands.run import run
from gpumeth.commands.samples import samples
from gpumeth.commands.simulate import simulate
from gpumeth.errors import GpumethError
from gpumeth.options import EngineOptions, Option
from gpumeth.registry import Arguments
from gpumeth.utils.filesystem import PathLike

if TYPE_CHECKING:
    from pandas import Series


def _print_outputs(shift: "Series", arguments: Arguments) -> None:
    directory = Path(arguments["folder"])
    print(
        f"Slide effect on beta (RMS): {shift['beta_raw']:.4f} raw, {shift['beta']:.4f} normalized."
    )
    print(f"In {directory}: idat/ (the inputs), study.zarr (the store), betas.csv.gz, samples.csv.")
    print(f"Open {directory / 'study.report.html'} to see the report.")


@command("demo", 96, summarize=_print_outputs)
def demo(
    folder: Annotated[PathLike, Option("A new or empty directory.")] = "gpumeth-demo",
    **options: Unpack[EngineOptions],
) -> "Series":
    """Process simulated IDAT files into betas and a report, offline.

    Returns
    -------
    Series
        The slide effect on beta, before and after normalization.
    """
    import pandas as pd

    from gpumeth.simulation.scoring import compute_slide_shift

    directory = as_path(folder)
    idat_directory, store = directory / "idat", directory / "study.zarr"
    is_previous_demo = (idat_directory / "simulation.json").exists()
    if not is_previous_demo and directory.is_dir() and any(directory.iterdir()):
        raise GpumethError(
            f"{directory} already holds other files. Choose a new or empty directory."
        )
    simulate(samples=48, probes=60_000, idat=idat_directory, **options)
    run(
        idat_directory,
        store=store,
        samples=idat_directory / "samples.csv",
        manifest=idat_directory / "manifest.csv",
        **options,
    )
    export(store, directory / "betas.csv.gz", **options)
    export(store, directory / "samples.csv", layer="samples", **options)
    dataset, slides = open(store), samples(store)["slide"]
    is_present = dataset["beta"].notnull()
    layers = {name: dataset[name].where(is_present).to_pandas() for name in ("beta_raw", "beta")}
    return pd.Series(
        {name: compute_slide_shift(pd.DataFrame(beta), slides) for name, beta in layers.items()}
    )
