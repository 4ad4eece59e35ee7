"""The largest eigenpairs of a symmetric matrix, by LAPACK, without holding the GIL."""

import ctypes

import numpy as np
from numba.extending import get_cython_function_address

# SciPy's Python wrapper holds the GIL, and NumPy's computes every eigenvector, in twice the time.
_call_dsyevr = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 21)(
    get_cython_function_address("scipy.linalg.cython_lapack", "dsyevr")
)
_WORK_PER_ROW, _INTEGER_WORK_PER_ROW = 72, 10  # for LAPACK's blocked reduction


def compute_largest_eigenpairs(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` largest eigenvalues in ascending order, and their vectors as columns."""
    size = len(matrix)
    if 4 * count >= size:
        eigenvalues, vectors = np.linalg.eigh(matrix)
        return eigenvalues[-count:], vectors[:, -count:]
    eigenvalues, vectors = np.empty(size), np.empty((size, count), order="F")
    work, integer_work = np.empty(_WORK_PER_ROW * size), np.empty(_INTEGER_WORK_PER_ROW * size, "i")
    order, found_count, status = (np.array(value, np.intc) for value in (size, 0, 0))
    zero = np.zeros(1)
    arguments = [
        *(np.array(option) for option in (b"V", b"I", b"L")),
        *(order, np.array(matrix, np.float64, order="F"), order, zero, zero),
        *(np.array(size - count + 1, np.intc), order, zero, found_count, eigenvalues, vectors),
        *(order, np.empty(2 * size, np.intc), work, np.array(len(work), np.intc)),
        *(integer_work, np.array(len(integer_work), np.intc), status),
    ]
    _call_dsyevr(*(argument.ctypes.data for argument in arguments))
    if status or found_count != count:
        raise np.linalg.LinAlgError(f"dsyevr found {found_count} of {count} eigenvalues.")
    return eigenvalues[:count], vectors
