"""Emulation of the GPU, for tests on machines without one."""
