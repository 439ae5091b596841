"""Builds Kubernetes objects: a service's children from its plan, and the CRD."""
