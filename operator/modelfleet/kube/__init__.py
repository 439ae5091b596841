"""The Kubernetes client: login, paging, watches, port-forwards and the Lease."""
