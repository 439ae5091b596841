"""The Kubernetes client: login, paging, watches and the Lease."""
