"""Reads the metrics of engines and gateways, directly or through Prometheus."""
