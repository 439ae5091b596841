"""A plan in; Kubernetes objects out. No I/O."""
