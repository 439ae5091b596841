"""The programs that run in users' pods: inspection, the download and the sidecar."""
