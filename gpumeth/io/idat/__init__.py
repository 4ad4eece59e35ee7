"""IDAT files: the binary format, and pairing of green and red files."""
