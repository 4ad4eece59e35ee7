"""Search, download and import of GEO series."""
