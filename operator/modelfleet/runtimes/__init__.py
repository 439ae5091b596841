"""One module for each runtime, with its image, flags, probes, metric names and memory profile."""
