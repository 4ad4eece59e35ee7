"""The papers' simulations, run through the public API: `python -m bench.papers`."""
