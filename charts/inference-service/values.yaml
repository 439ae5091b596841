# Each key names an InferenceService, and its value is the spec. `metadata` may add labels and annotations.
#
# models:
#   chat:
#     model: Qwen/Qwen3-8B
#     traffic: {qps: 2}
#     metadata:
#       annotations: {modelfleet.dev/refresh: "1"}
models: {}

# Fields for every model. A model's own field wins, and a list is replaced whole.
defaults: {}
