"""The OpenAI API, health and metrics."""
