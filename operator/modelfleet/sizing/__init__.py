"""Turns a model's facts, its traffic and the available GPUs into a plan."""
