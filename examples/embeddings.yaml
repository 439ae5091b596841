# Serves an embedding model at /v1/embeddings. It needs no KV cache, and scales on its queue.
apiVersion: modelfleet.dev/v1alpha1
kind: InferenceService
metadata:
  name: embeddings
spec:
  model: sentence-transformers/all-MiniLM-L6-v2
  runtime: vllm
  traffic:
    qps: 50
    promptTokens: 128
  hardware:
    gpus: [T4, L4]
