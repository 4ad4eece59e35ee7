"""Association tests between each factor and each sample column."""

import numpy as np
import pandas as pd

from gpumeth.cohort.phenotypes import is_label_name
from gpumeth.stats.multiple_testing import compute_f_test_p
from gpumeth.utils.missing_values import find_missing
from gpumeth.utils.type_inference import as_text


def compute_factor_associations(factors: pd.DataFrame, samples: pd.DataFrame) -> pd.DataFrame:
    """Test each factor by regression on numeric columns, and by ANOVA on categorical ones."""
    rows = []
    for name, column in samples.items():
        is_present = ~find_missing(column)
        values = as_text(column)[is_present]
        is_numeric = pd.api.types.is_numeric_dtype(column) and not is_label_name(str(name))
        df = 1 if is_numeric else values.nunique() - 1
        if values.nunique() < 2 or len(values) - df < 2:
            continue
        centred = factors[is_present] - factors[is_present].mean()
        if is_numeric:
            x = column[is_present].to_numpy(float) - column[is_present].mean()
            explained_ss = (x @ centred.to_numpy()) ** 2 / (x @ x)
        else:
            explained_ss = (centred.groupby(values).transform("mean") ** 2).sum().to_numpy()
        total_ss = (centred**2).sum().to_numpy()
        p = compute_f_test_p(total_ss, total_ss - explained_ss, df, len(values) - df - 1)
        r_squared = explained_ss / np.maximum(total_ss, 1e-300)
        adjusted_r_squared = 1 - (1 - r_squared) * (len(values) - 1) / (len(values) - df - 1)
        factor_rows = zip(factors, r_squared, p, adjusted_r_squared, strict=True)
        rows += [(factor, name, len(values), *statistics) for factor, *statistics in factor_rows]
    table = pd.DataFrame(
        rows, columns=["factor", "column", "n", "r_squared", "p", "adjusted_r_squared"]
    )
    order = table["factor"].map({name: index for index, name in enumerate(factors)})
    return table.iloc[np.lexsort([table["p"], order])].set_index("factor")
