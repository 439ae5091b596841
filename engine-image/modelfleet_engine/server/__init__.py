"""Serves the OpenAI API, health and metrics over HTTP."""
