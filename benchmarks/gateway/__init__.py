"""Measures the gateway's figures for docs/gateway.md."""
