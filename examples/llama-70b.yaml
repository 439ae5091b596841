# Serves a 70B model on two cards. It needs a ReadWriteMany claim named `models`, of 80Gi or more,
# to which the weights are downloaded once.
apiVersion: modelfleet.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama-70b
spec:
  model: RedHatAI/Llama-3.3-70B-Instruct-FP8-dynamic
  runtime: vllm
  traffic:
    concurrency: 32
    promptTokens: 2000
    outputTokens: 400
  hardware:
    gpus: [H100]
    gpusPerReplica: 2
  modelCache: {claimName: models}
