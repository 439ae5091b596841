"""Scores an endpoint on cases, and compares two."""
