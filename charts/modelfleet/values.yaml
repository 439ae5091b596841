image:
  # Where `make images push REGISTRY=...` put modelfleet-operator and modelfleet-engine.
  registry: localhost
  # Default: the chart's appVersion.
  tag: ""

# For the operator's own pod. Services name theirs in spec.pod.imagePullSecrets.
imagePullSecrets: []

# The runtime of a service that names none: bundled or vllm.
defaultRuntime: bundled

runtimes:
  bundled:
    # Default: modelfleet-engine from image.registry.
    image: ""
  vllm:
    image: vllm/vllm-openai:v0.32.0

hub:
  # A mirror of huggingface.co, for the pods that read and download models.
  endpoint: ""

crd:
  # The CRD is a template, so that `helm upgrade` updates it. `helm uninstall` leaves it.
  install: true

operator:
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
