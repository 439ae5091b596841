# Serves a small model on the CPU, so it runs on any cluster. `make demo` applies this file.
apiVersion: modelfleet.dev/v1alpha1
kind: InferenceService
metadata:
  name: smollm
spec:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  runtime: bundled
  hardware:
    cpu:
      cores: 0.5
  traffic:
    concurrency: 4
    promptTokens: 200
    outputTokens: 100
  engine:
    maxModelLen: 2048
  autoscaling:
    minReplicas: 1
    maxReplicas: 2
    scaleDownDelay: 1m
