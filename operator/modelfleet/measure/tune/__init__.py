"""Sweeps the batch limits on a scratch copy of a service."""
