"""The Zarr store: its layout, commit protocol, sample table and provenance."""
