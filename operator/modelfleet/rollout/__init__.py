"""Revisions and their pods in; the next step out. No I/O."""
