"""The six numbers of each service."""
