"""Holds the backends, which compute the steps that the scheduler plans."""
