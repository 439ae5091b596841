# Holds a pod's namespaces open, in place of the image that Kubernetes would pull.
ARG BASE
FROM ${BASE}
USER 65535
ENTRYPOINT ["/bin/sleep", "infinity"]
