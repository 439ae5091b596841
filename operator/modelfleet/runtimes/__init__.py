"""One file a runtime: its image, arguments and metric names. No I/O."""
