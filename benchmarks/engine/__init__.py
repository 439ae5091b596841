"""Compares the bundled engine with llama.cpp on this machine, for `make bench`."""
