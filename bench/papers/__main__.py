"""Repeat the papers' simulations, compare the results with the published ones, and plot them."""

import argparse
import logging
import time
from pathlib import Path

import pandas as pd

from bench.papers import batches, ewasher, factors, filters, gmqn, six_tests

PAPERS = {
    "filters": filters,
    "batches": batches,
    "factors": factors,
    "six-tests": six_tests,
    "ewasher": ewasher,
    "gmqn": gmqn,
}
SHARED_DATA = Path(__file__).parents[3] / "shared/data"
PAPERS_REQUIRING_DATA = {"filters", "ewasher", "gmqn"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.papers", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(PAPERS)}; default: all")
    parser.add_argument("--repeats", type=int, help="data sets for each setting")
    parser.add_argument("--data", type=Path, default=SHARED_DATA, help="the reference data")
    parser.add_argument(
        "--out", type=Path, default=Path("dist/papers"), help="for scores and plots"
    )
    parser.add_argument("--reuse", action="store_true", help="report the scores saved in --out")
    options = parser.parse_args()
    names = options.names or list(PAPERS)
    if unknown_names := set(names) - set(PAPERS):
        parser.error(f"no such paper: {', '.join(unknown_names)}")
    if options.repeats is not None and options.repeats < 2:
        parser.error("--repeats must be 2 or more")
    if (
        not options.reuse
        and PAPERS_REQUIRING_DATA & set(names)
        and not (options.data / "matrices").is_dir()
    ):
        parser.error(f"{options.data} does not contain the reference data; give --data")
    logging.getLogger("gpumeth").setLevel(logging.ERROR)
    options.out.mkdir(parents=True, exist_ok=True)
    for name in names:
        paper, scores_path = PAPERS[name], options.out / f"{name}.parquet"
        print(f"# {paper.__doc__}\n", flush=True)
        if not options.reuse:
            start, repeat_count = time.process_time(), options.repeats or paper.REPEATS
            paper.run_simulations(repeat_count, options.data).to_parquet(scores_path)
            minutes = (time.process_time() - start) / 60
            print(f"{repeat_count} data sets for each setting, in {minutes:.1f} CPU minutes.\n")
        elif not scores_path.is_file():
            parser.error(f"there is no {scores_path} to reuse")
        paper.report_results(pd.read_parquet(scores_path), options.out)


main()
