"""Implements the forward pass's operations as Triton kernels. `plain.py` is the reference for each."""
