# Serves a 32B model that is sized from its traffic.
# Run `modelfleet plan examples/qwen-32b.yaml` to see which GPUs it needs.
apiVersion: modelfleet.dev/v1alpha1
kind: InferenceService
metadata:
  name: chat
spec:
  model: Qwen/Qwen3-32B-AWQ
  runtime: vllm
  traffic:
    concurrency: 60
    promptTokens: 7680
    outputTokens: 512
  hardware:
    gpus: [A100-80GB, H100]
