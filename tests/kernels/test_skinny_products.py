"""Products with a few vectors, compared with float64 matrix products."""

import numpy as np
import pytest

from gpumeth_kernels.skinny_products import combine_rows, dot_rows


@pytest.mark.parametrize("vector_count", [1, 2, 8, 11, 16, 17])
@pytest.mark.parametrize("shape", [(128, 1), (129, 23), (130, 24), (144, 101), (5, 48)])
def test_products_match_matmul(shape, vector_count):
    rng = np.random.default_rng(0)
    matrix = rng.random(shape, np.float32)
    left, right = (rng.random((size, vector_count), np.float32).T for size in shape)
    np.testing.assert_allclose(combine_rows(left, matrix), left @ matrix.astype(float), rtol=2e-6)
    np.testing.assert_allclose(dot_rows(right, matrix), right @ matrix.astype(float).T, rtol=2e-6)
