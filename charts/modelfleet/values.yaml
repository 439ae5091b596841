image:
  # Where `make images push REGISTRY=...` put modelfleet-operator, -engine and -engine-cuda.
  registry: localhost
  # Default: the chart's appVersion.
  tag: ""

# For the operator's own pod. Services name theirs in spec.pod.imagePullSecrets.
imagePullSecrets: []

# The runtime of a service that names none: one of those under `runtimes` below.
# The bundled engine's GPU path has not yet passed `make gpu-check` on a real card. Until it has on
# yours, `defaultRuntime: vllm` is the safer choice for GPUs.
defaultRuntime: bundled

# When the chart names a newer engine image: `manual` waits for each service's refresh annotation, and
# `rolling` updates one service at a time.
engineUpdates: manual

# The only namespaces to serve, and to have rights in. Default: all.
namespaces: []

networkPolicy:
  # Admit to each engine only the gateway, the operator, its quality gate's Job and the peers below.
  enabled: false
  # NetworkPolicy peers that select Prometheus's pods.
  prometheus: []

# Each runtime's image, and its cpuImage for services with hardware.cpu. An empty cpuImage means `image`.
# With both empty, the bundled engine uses modelfleet-engine-cuda or modelfleet-engine from image.registry.
# `make crds` writes these defaults from the operator's registry of runtimes.
runtimes:
  bundled:
    image: ''
    cpuImage: ''
  vllm:
    image: vllm/vllm-openai:v0.32.0
    cpuImage: vllm/vllm-openai-cpu:v0.32.0
  sglang:
    image: lmsysorg/sglang:v1.0.1
  llamacpp:
    image: ghcr.io/ggml-org/llama.cpp:server-cuda-b9282
    cpuImage: ghcr.io/ggml-org/llama.cpp:server-b9282
  ollama:
    image: ollama/ollama:0.24.0
  tensorrt-llm:
    image: nvcr.io/nvidia/tensorrt-llm/release:1.4.0rc4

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
  # For those pods, such as http://proxy.example:3128. It shows in their specs, so it should hold no password.
  proxy: ""
  # Hosts to reach without the proxy, separated by commas. The cluster's own always are.
  noProxy: ""
  # The PEM certificates of a private CA, trusted beside the public ones: --set-file hub.caBundle=ca.pem
  caBundle: ""

prometheus:
  # Read the engines' load from this Prometheus, such as http://prometheus-operated.monitoring:9090.
  # Default: the operator scrapes the pods itself, which is quicker.
  url: ""

# docs/monitoring.md explains these.
monitoring:
  # For the engines, the gateway and the operator. They need the Prometheus Operator's CRDs.
  podMonitors:
    enabled: false
    interval: 15s
    # What your Prometheus selects by, such as {release: kube-prometheus-stack}.
    labels: {}
  # A PrometheusRule, likewise.
  alerts:
    enabled: false
    labels: {}
    # Names of alerts to leave out.
    disabled: []
  # A ConfigMap, for the sidecar of Grafana's chart.
  dashboard:
    enabled: true
    labels: {grafana_dashboard: "1"}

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

gateway:
  replicas: 2
  # The address in status.url. Default: the Ingress's or the HTTPRoute's host, or else the Service.
  url: ""
  # A Secret of API keys in the release's namespace. With none, whoever reaches the gateway may call any model.
  keysSecret: ""
  queue:
    # Requests that each gateway pod holds for one service.
    size: 1024
    # The wait for room while every replica is full.
    timeout: 60s
    # The wait for a first ready replica. It must outlast a cold start.
    wakeTimeout: 10m
  # How long an answer may stand still. One that is not streamed stands still until it is complete.
  silenceTimeout: 10m
  maxBodySize: 16Mi
  # How long a stopping pod goes on with the requests that it has.
  drainSeconds: 600
  service:
    type: ClusterIP
    port: 80
    # For the types NodePort and LoadBalancer. Default: any free one.
    nodePort: null
    annotations: {}
  ingress:
    enabled: false
    className: ""
    host: ""
    tlsSecret: ""
    annotations: {}
  httpRoute:
    enabled: false
    parentRefs: []
    hostnames: []
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
