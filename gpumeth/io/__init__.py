"""Readers and writers for IDAT files, manifests, tables and sample sheets."""
