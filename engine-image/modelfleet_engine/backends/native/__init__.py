"""The CPU backend: C kernels, with no torch."""
