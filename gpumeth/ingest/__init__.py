"""Drivers that add samples to a store or remove them: import, GEO, merge and removal."""
