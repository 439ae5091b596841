"""Finds and reads a model, whichever backend runs it."""
