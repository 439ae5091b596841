"""Runs the model on the CPU with C kernels, without torch."""
