"""Measures the gateway's figures for docs/contributing/gateway.md."""
