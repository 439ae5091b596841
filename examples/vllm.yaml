# Serves a gated model with vLLM. First put your Hugging Face token in a Secret:
#   kubectl create secret generic hf --from-literal=token=hf_...
apiVersion: modelfleet.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama
spec:
  model: meta-llama/Llama-3.1-8B-Instruct
  tokenSecretRef: {name: hf}
  runtime: vllm
  traffic:
    qps: 2
    promptTokens: 1000
    outputTokens: 200
  hardware:
    gpus: [L40S, H100]
