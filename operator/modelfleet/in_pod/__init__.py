"""Programs that run beside an engine, from the operator's image."""
