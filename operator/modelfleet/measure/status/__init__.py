"""Reads each service's latency, prefix hits, KV and GPU use, queue and cost."""
