"""False positives and power of each standard error, with random phenotypes on real betas.

Run it with `python -m bench.null_phenotypes`.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import gpumeth
from gpumeth.engine.progress import suppress_logging

MATRIX_DIRECTORY = Path(__file__).parents[2] / "shared/data/matrices"
PHENOTYPES = ("50:50", "a tenth", "3 cases", "log-normal")
CALIBRATION_COHORTS = ("blood, 100", "colon, 24", "placenta, 36", "placenta, 12")
HELD_OUT_COHORTS = ("cord blood, 34", "27K blood")
_FDR, _EFFECT_FRACTION, _EFFECT_STANDARD_ERRORS = 0.05, 0.01, 7
_TESTS_PER_PASS = 20


def _read_matrix(name: str) -> pd.DataFrame:
    return pd.read_csv(MATRIX_DIRECTORY / f"{name}.csv.gz", index_col=0)


def load_cohorts() -> dict[str, pd.DataFrame]:
    methylated, unmethylated, samples = (
        _read_matrix(f"funtoonorm_HM450/{name}")
        for name in ("methylated", "unmethylated", "samples")
    )
    betas = methylated / (methylated + unmethylated + 100)
    placenta = betas[samples.index[samples["tissue"] == "placenta"]]
    tables = [
        *(
            _read_matrix(f"{name}/betas")
            for name in ("GSE42861_RA_HM450", "GSE199057_colon_EPICv1")
        ),
        *(placenta, placenta.iloc[:, ::3], betas.drop(columns=placenta.columns)),
        _read_matrix("HNSCC_blood_HM27/betas"),
    ]
    names = (*CALIBRATION_COHORTS, *HELD_OUT_COHORTS)
    return {name: table.astype(np.float32) for name, table in zip(names, tables, strict=True)}


def simulate_phenotypes(
    ids: pd.Index, phenotype: str, phenotype_count: int, generator: np.random.Generator
) -> pd.DataFrame:
    """Return `phenotype_count` random phenotypes, and the covariates `age` and `smoker`."""
    sample_count = len(ids)
    case_count = {
        "50:50": sample_count // 2,
        "a tenth": max(sample_count // 10, 4),
        "3 cases": 3,
    }.get(phenotype)
    columns = {
        "age": generator.normal(size=sample_count),
        "smoker": generator.permutation(sample_count) % 2,
    }
    while len(columns) < phenotype_count + 2:
        if case_count:
            values = (generator.permutation(sample_count) < case_count).astype(float)
        else:
            values = generator.lognormal(size=sample_count)
        if abs(np.corrcoef(values, columns["smoker"])[0, 1]) < 0.99:
            columns[f"y{len(columns)}"] = values
    return pd.DataFrame(columns, ids)


def measure_false_positives(
    betas: pd.DataFrame, phenotype: str, run_count: int, seed: int, **options: object
) -> tuple[float, float]:
    """Return the fraction of null studies with a hit, and their median lambda."""
    generator, has_hit, lambdas = np.random.default_rng(seed), [], []
    for start in range(0, run_count, _TESTS_PER_PASS):
        phenotype_count = max(min(_TESTS_PER_PASS, run_count - start), 2)
        samples = simulate_phenotypes(betas.columns, phenotype, phenotype_count, generator)
        table = gpumeth.ewas(betas, samples=samples, test=list(samples.columns[2:]), **options)
        has_hit += list((table["fdr"] <= _FDR).to_numpy().reshape(phenotype_count, -1).any(axis=1))
        lambdas += [test["lambda"] for test in table.attrs["tests"].values()]
    return float(np.mean(has_hit)), float(np.median(lambdas))


def measure_power(
    betas: pd.DataFrame,
    phenotype: str,
    run_count: int,
    seed: int,
    standard_errors: Sequence[str],
    model: str | None,
) -> list[float]:
    """Return the fraction of simulated effects that each of `standard_errors` detects."""
    generator, powers = np.random.default_rng(seed), []
    clipped = betas.astype(float).clip(1e-3, 1 - 1e-3)
    m_values = np.log2(clipped / (1 - clipped))
    for _ in range(run_count):
        samples = simulate_phenotypes(betas.columns, phenotype, 1, generator)
        options = {"samples": samples, "test": "y2", "model": model}
        errors = gpumeth.ewas(betas, standard_error="model", **options)["se"].dropna()
        errors = errors.sample(frac=_EFFECT_FRACTION, random_state=generator)
        # Towards the middle of the scale, so that no beta reaches its bounds.
        effects = -np.sign(m_values.loc[errors.index].mean(axis=1)) * errors
        shifted_m = m_values.copy()
        shifted_m.loc[errors.index] += _EFFECT_STANDARD_ERRORS * np.outer(effects, samples["y2"])
        tables = (
            gpumeth.ewas(1 / (1 + 2**-shifted_m), standard_error=name, **options)
            for name in standard_errors
        )
        powers.append([(table["fdr"][errors.index] <= _FDR).mean() for table in tables])
    return np.mean(powers, axis=0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=2)
    arguments, rows = parser.parse_args(), {}
    for cohort, betas in load_cohorts().items():
        for model in (None, "age + smoker"):
            for phenotype in PHENOTYPES:
                row, seed = {}, arguments.seed + len(rows)
                with suppress_logging():
                    for name in ("model", "auto"):
                        row[f"false {name}"], row[f"lambda {name}"] = measure_false_positives(
                            betas, phenotype, arguments.runs, seed, standard_error=name, model=model
                        )
                    power = measure_power(
                        betas, phenotype, 8, seed, ("model", "auto", "hc3"), model
                    )
                row["power model"] = power[0]
                row |= {"ratio auto": power[1] / power[0], "ratio hc3": power[2] / power[0]}
                rows[cohort in HELD_OUT_COHORTS, bool(model), cohort, phenotype] = row
    table = pd.DataFrame(rows).T.rename_axis(["held out", "covariates", "cohort", "phenotype"])
    print(table.sort_index(level=[0, 1], sort_remaining=False).round(3).to_string(), end="\n\n")
    print(table.groupby(level=[0, 1]).agg(["min", "mean", "max"]).T.round(3).to_string())


if __name__ == "__main__":
    main()
