"""The modelfleet command."""
