"""Matrices of betas or signals, as text or Parquet."""
