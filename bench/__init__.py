"""Benchmarks that time gpumeth and its baselines in the same run: `make bench`."""
