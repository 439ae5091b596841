image:
  # Where `make images push REGISTRY=...` put modelfleet-operator and modelfleet-engine.
  registry: localhost
  # Default: the chart's appVersion.
  tag: ""

# For the operator's own pod. Services name theirs in spec.pod.imagePullSecrets.
imagePullSecrets: []

# The runtime of a service that names none: bundled or vllm.
defaultRuntime: bundled

# When the chart names a newer engine image: `manual` waits for each service's refresh annotation, and
# `rolling` updates one service at a time.
engineUpdates: manual

# The only namespaces to serve, and to have rights in. Default: all.
namespaces: []

runtimes:
  bundled:
    # Default: modelfleet-engine from image.registry.
    image: ""
  vllm:
    image: vllm/vllm-openai:v0.32.0

# docs/sizing.md explains these. `modelfleet plan --values` reads them too.
gpus:
  # Of one GPU for an hour, in any one currency. Without prices, the fewest GPUs win.
  prices: {}
  #   L40S: 1.8
  #   H100: 6.9
  # Cards to add to the catalogue, or to replace in it. Only `memory` is required.
  cards: {}
  #   RTX-A6000:
  #     memory: 49140Mi
  #     gigabytesPerSecond: 768
  #     teraflops: 155
  #     computeCapability: 8.6
  #     products: [NVIDIA-RTX-A6000]
  # Node pools that an autoscaler starts on demand. One that is scaled to zero has no node to read.
  pools: []
  #   - gpu: H100
  #     nodeLabels: {cloud.google.com/gke-nodepool: h100}
  #     gpusPerNode: 8
  #     maxNodes: 2
  #     taints: [{key: team, value: research}]

hub:
  # A mirror of huggingface.co, for the pods that read and download models.
  endpoint: ""

prometheus:
  # Read the engines' load from this Prometheus, such as http://prometheus-operated.monitoring:9090.
  # Default: the operator scrapes the pods itself, which is quicker.
  url: ""

crd:
  # The CRD is a template, so that `helm upgrade` updates it. `helm uninstall` leaves it.
  install: true

operator:
  # One acts, and the others wait for its Lease.
  replicas: 2
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
