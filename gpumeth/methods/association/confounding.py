"""Detection of confounding between a tested term and slides, plates or GEO series."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd

from gpumeth.errors import GpumethError
from gpumeth.io.delimited import normalize_column_name
from gpumeth.utils.missing_values import find_missing
from gpumeth.utils.type_inference import as_text

# Normalized column names, since in-memory betas may still have the sample sheet's spellings.
_BATCH_COLUMNS = ("slide", "sentrixid", "sentrixbarcode", "plate", "sampleplate", "geoseries")
# A batch column counts as associated if its permutation p-value is at most 0.01.
_PERMUTATION_COUNT, _MAX_EXCEEDANCES = 999, 9
_TOLERANCE = 1e-9
_MISSING_LABEL = "(missing)"


def read_known_batches(table: pd.DataFrame) -> list[pd.Series]:
    """Return each batch column as text. Samples without a value form one more batch."""
    names = (n for n in table if normalize_column_name(str(n)) in _BATCH_COLUMNS)
    columns = (as_text(table[n]).mask(find_missing(table[n]), _MISSING_LABEL) for n in names)
    return [labels for labels in columns if labels.nunique() > 1]


def is_associated(tested: pd.DataFrame, labels: pd.Series) -> bool:
    """Test whether the columns of `tested` differ between batches. Both are indexed by sample id.

    Unlike an F test, permutation is valid for rare cases and for batches of one or two samples.
    """
    codes = pd.factorize(labels, sort=True)[0]
    order, sizes = np.lexsort((labels.index.to_numpy(str), codes)), np.bincount(codes)
    basis = np.linalg.qr((tested - tested.mean()).to_numpy()[order])[0]

    def compute_between_ss(columns: np.ndarray) -> float:
        sums = np.add.reduceat(columns, np.cumsum(sizes) - sizes)
        return float((sums**2 / sizes[:, None]).sum())

    observed = compute_between_ss(basis)
    # Complete confounding counts even with too few batches for a significant p-value.
    if observed > basis.shape[1] - _TOLERANCE and 2 * sizes[sizes > 1].sum() > len(labels):
        return True
    generator, exceedances = np.random.default_rng(0), 0
    for _ in range(_PERMUTATION_COUNT):
        permuted = basis[generator.permutation(len(basis))]
        exceedances += compute_between_ss(permuted) >= observed - _TOLERANCE
        if exceedances > _MAX_EXCEEDANCES:
            return False
    return True


@contextmanager
def explain_confounding(description: str) -> Iterator[None]:
    """Prepend `description`, if any, to a `GpumethError` caused by absorbing the batches."""
    try:
        yield
    except GpumethError as error:
        if not description:
            raise
        cause = str(error).partition(" Samples by batch:")[0]
        raise GpumethError(
            f"{description}\nThese batches cannot be absorbed. {cause} To test without them, "
            "at the risk of reporting batch effects as associations, give --batch none."
        ) from error
