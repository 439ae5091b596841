"""Reads a model from the hub or a folder, without downloading its weights."""
