"""What the GPUs are: cards, nodes, and how many of each are free."""
