"""A Kubernetes operator that sizes, runs and scales self-hosted language models."""
