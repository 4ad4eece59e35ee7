"""gpumeth's default analyses, in the hardest scenarios of Wang (2015), chapter III"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd
import xarray as xr

import gpumeth
from bench.papers.batches import print_scores, score_scenarios
from bench.papers.scores import SINGLE_CORE

REPEATS = 100
SCENARIOS = [(name, True) for name in ("0", "1", "2", "1c", "1e", "1f")]


def run_analyses(study: xr.Dataset) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield analyses that, unlike the thesis, use continuous exposure, a covariate and M-values."""
    betas = study["beta_raw"]
    options = {"model": "exposure + covariate", "test": "exposure", **SINGLE_CORE}
    limma = partial(gpumeth.ewas, standard_error="model")
    yield "batch term", limma(betas, batch="batch", **options)
    for name, method in (("SVA", "sva"), ("ISVA", "isva"), ("RUV-4", "ruv4")):
        factors = gpumeth.factors(betas, method=method, **options)
        yield name, limma(betas, factors=factors, **options)
    batch_options = options | {"model": "exposure + covariate + batch"}
    factors = gpumeth.factors(betas, **batch_options)
    yield "batch term and SVA", limma(betas, factors=factors, **batch_options)


def run_simulations(repeat_count: int, data_directory: Path) -> pd.DataFrame:
    return score_scenarios(SCENARIOS, repeat_count, run_analyses)


def report_results(scores: pd.DataFrame, output_directory: Path) -> None:
    print_scores(scores)
