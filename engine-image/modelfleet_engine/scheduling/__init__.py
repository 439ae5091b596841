"""Decides what each step computes. No tensors, clock or I/O, so a simulator can run it."""
