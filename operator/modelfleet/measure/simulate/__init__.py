"""Replays a trace against a fleet of simulated engines. It does no I/O."""
