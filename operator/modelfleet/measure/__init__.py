"""Tools that measure a service: bench, eval, simulate, status and tune."""
