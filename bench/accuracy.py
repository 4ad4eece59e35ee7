"""The fraction of a simulated slide effect that normalization removes."""

import gpumeth
from bench.timing import BenchmarkContext, print_row
from gpumeth.simulation.scoring import compute_slide_shift


def benchmark_slide_correction(context: BenchmarkContext) -> None:
    store = context.work_directory / "shift.zarr"
    slides = gpumeth.simulate(samples=240, probes=100_000, store=store)["Sentrix_ID"]
    gpumeth.normalize(store, method="gmqn", out="beta_gmqn")
    gpumeth.normalize(store)
    data = gpumeth.open(store)
    for design, layers in (("I", ["beta_gmqn"]), ("II", ["beta_gmqn", "beta"])):
        subset = data.sel(probe=data["probe_design"] == design)
        raw_shift = compute_slide_shift(
            subset["beta_raw"].where(subset["beta"].notnull()).to_pandas(), slides
        )
        for layer in layers:
            corrected_shift = compute_slide_shift(subset[layer].to_pandas(), slides)
            label = f"Slide effect on type {design} betas, 20 slides, {subset[layer].method}"
            print_row(
                label,
                f"{corrected_shift:.4f} ({1 - corrected_shift / raw_shift:.0%} removed)",
                f"raw {raw_shift:.4f}",
            )
