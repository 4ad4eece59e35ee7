"""Devices, memory budgets, and the execution of partitions in threads or on Dask clusters."""
