apiVersion: v2
name: inference-service
description: InferenceServices for modelfleet, declared from values
type: application
version: 0.1.0
