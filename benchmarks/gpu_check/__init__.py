"""Checks that the torch backend is correct on this GPU and measures its speed, for `make gpu-check`."""
