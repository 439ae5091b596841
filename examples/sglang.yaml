# Serves Qwen3 with SGLang. The operator picks the tool-call and reasoning parsers that match the model.
apiVersion: modelfleet.dev/v1alpha1
kind: InferenceService
metadata:
  name: qwen-sglang
spec:
  model: Qwen/Qwen3-8B
  runtime: sglang
  traffic:
    qps: 2
    promptTokens: 1000
    outputTokens: 200
  hardware:
    gpus: [L40S, H100]
