"""Parses model configs and computes memory sizes, without tensors. The operator's planner imports it."""
