# docs/install.md explains the choices. Under `settings` go a command's flags, without the dashes
# in front: `gpubus allocator --help` lists them.

image:
  # Required: where you pushed the image that the Dockerfile builds.
  repository: ""
  tag: "" # the chart's appVersion when empty
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The names by which pods ask for NVIDIA cards.
resourceNames:
  gpu: nvidia.com/gpu
  memory: nvidia.com/gpumem
  memoryPercentage: nvidia.com/gpumem-percentage
  cores: nvidia.com/gpucores

ascend:
  superpod: true # Hand out 910C chips in pairs.
  chips: [] # further models: {model, chip_name, memory_mib, capacity_mib, templates}

# What keeps a pod to its part of a card.
enforcement:
  mode: hami-core # or mps, or none
  hamiCore:
    image: docker.io/projecthami/hami:v2.10.0
    library: /k8s-vgpu/lib/nvidia/libvgpu.so.v2.10.0 # in that image
  mps: # the folders of the control daemon that you run on each node
    pipeDir: /tmp/nvidia-mps
    shmDir: /run/nvidia/mps/shm # what the daemon has as /dev/shm

simulation:
  # If set, no hardware is read and every node has these devices, written as in a fleet file.
  devices: []

agent:
  delivery: device-plugin # or dra
  # When empty, the agent runs on nodes that have any one of acceleratorLabels.
  nodeSelector: {}
  acceleratorLabels:
    gpubus.dev/agent: "true"
    nvidia.com/gpu.present: "true" # the GPU Operator's
    feature.node.kubernetes.io/pci-10de.present: "true" # Node Feature Discovery's
    feature.node.kubernetes.io/pci-0302_10de.present: "true"
    feature.node.kubernetes.io/pci-0300_10de.present: "true"
    gpu: "on" # HAMi's
    ascend: "on"
  tolerations: [{operator: Exists}]
  kubeletDir: /var/lib/kubelet
  stateDir: /var/lib/gpubus # the journal, and HAMi-core's library
  runtimeSocket: "" # Those of containerd, CRI-O and k3s are found.
  gpuOperatorToolkitDir: /usr/local/nvidia/toolkit # Empty: never generate the driver's CDI spec.
  nvidiaPlugin: # time-slicing, MPS and the MIG strategy, as NVIDIA's device plugin was given them
    configMap: "" # a copy of that plugin's ConfigMap, in this namespace
    default: "" # its key for nodes without the label nvidia.com/device-plugin.config
  nodeOverrides: [] # like {name: "a100-*", replicas: 4}
  settings: {}
  env: []
  resources:
    requests: {cpu: 50m, memory: 192Mi}

health:
  replicas: 2
  settings: {}
  env: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}

allocator:
  replicas: 2
  settings: {}
  env: []
  resources:
    requests: {cpu: 200m, memory: 256Mi}

scheduler:
  replicas: 2
  repository: registry.k8s.io/kube-scheduler
  tag: "" # the cluster's own version when empty
  resources:
    requests: {cpu: 100m, memory: 128Mi}

# Pods that show shares to autoscalers and other schedulers, as whole cards: docs/integrations.md.
standIns:
  enabled: true

kueue:
  # What your ClusterQueues count: cards or memory. What Kueue would miscount is then refused.
  counts: ""

# A pod that serves the dashboard and has the operator's login for `kubectl exec`.
console:
  enabled: true
  resources:
    requests: {cpu: 10m, memory: 128Mi}

nats:
  servers: 1 # or 3; with externalUrl, the copies to keep of each stream
  externalUrl: "" # your own NATS with JetStream, in place of the chart's
  image: docker.io/library/nats:2.10.27-alpine
  persistence:
    # Without a volume, agents restore faults and holds to a new pod, and only history is lost.
    enabled: false
    size: 10Gi
    storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# Where everything but the agent runs.
control:
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical

# The Secrets that you supply: any of logins, nats-tls and allocator-tls.
ownSecrets: []

admission:
  namespaces: [] # If set, only pods of these namespaces reach the webhook.
  # Users that may still write HAMi's and Huawei's assignment annotations.
  otherAssigners: []
  # Keeps NVIDIA's and Huawei's runtimes from giving devices to containers that ask for none.
  hideDevices:
    enabled: true
    exceptNamespaces: [kube-system, gpu-operator, nvidia-gpu-operator, nvidia-device-plugin]

networkPolicy:
  enabled: true
  busClients: # NetworkPolicy peers that may connect to NATS, besides gpubus
    - namespaceSelector: {}
      podSelector:
        matchLabels: {gpubus.dev/bus-client: "true"}
  metricsClients:
    - namespaceSelector: {}

monitoring:
  # A PodMonitor and a PrometheusRule, if the cluster knows those kinds, and Grafana's dashboard.
  enabled: true
  labels: {} # those that your Prometheus selects by
