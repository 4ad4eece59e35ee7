"""Environment diagnostics, and smoke tests that compile and compare the kernels."""
