"""Finds and reads a model's files, independently of the backend that runs it."""
