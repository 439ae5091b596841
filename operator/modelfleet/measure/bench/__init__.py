"""Drives a load at an endpoint, and records what its users would feel."""
