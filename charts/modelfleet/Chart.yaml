apiVersion: v2
name: modelfleet
description: A Kubernetes operator that sizes, runs and scales self-hosted language models
type: application
version: 0.1.0
appVersion: "0.1.0"
# Engine pods use the preStop sleep action.
kubeVersion: ">=1.30.0-0"
