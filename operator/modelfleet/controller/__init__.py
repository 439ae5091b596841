"""Runs the operator: watches fill a cache, a queue orders reconciles, and a writer applies them."""
