"""Utilities that are independent of methylation data."""
