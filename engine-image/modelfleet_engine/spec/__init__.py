"""Model configs and memory arithmetic, with no tensors. The operator's planner imports these too."""
