# Serves a GGUF model with Ollama. The text after the colon picks the file.
apiVersion: modelfleet.dev/v1alpha1
kind: InferenceService
metadata:
  name: qwen-ollama
spec:
  model: Qwen/Qwen3-8B-GGUF:Q4_K_M
  runtime: ollama
  traffic:
    concurrency: 8
    promptTokens: 1000
    outputTokens: 200
  hardware:
    gpus: [L4, A10G]
