"""The operator with 100 and 1,000 services, on a real API server."""
