"""Serves every model at one OpenAI endpoint, with API keys, routing, a queue and request metrics."""
