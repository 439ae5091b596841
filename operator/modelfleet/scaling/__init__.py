"""Load samples in; replicas and a reason out. No I/O."""
