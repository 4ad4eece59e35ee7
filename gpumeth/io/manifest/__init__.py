"""Manifests and probe annotation: parsing, resolving and caching them."""
