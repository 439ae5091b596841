"""Model facts, traffic and GPUs in; a plan out. No I/O."""
