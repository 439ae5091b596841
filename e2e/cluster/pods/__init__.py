"""Programs that run in pods of the local cluster. Each is one file, run on the operator image."""
