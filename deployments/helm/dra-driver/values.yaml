# Values keep the names they have in NVIDIA's chart. Those of its values that mean nothing here are
# accepted, and listed as ignored in the notes that Helm prints.
# `make generate` copies the comment above each value into docs/reference/values.md.

# Where the NVIDIA driver is installed on the node, such as /run/nvidia/driver for the GPU Operator.
# Empty: flags.nvidiaDriverRoot of a device plugin's config, or else /.
nvidiaDriverRoot: ""
# More directories with the driver's libraries and programs, as absolute paths in its root.
driverSearchPath: []
# The optional nvidia-cdi-hook on the node. Empty: the image's or the node's, if there is one.
nvidiaCDIHookPath: ""
# For kind nodes with some of a machine's GPUs: keeps the plugin's NVML from making device nodes for
# the others. Needs sh, sed and mount in the image.
maskNvidiaDriverParams: false

# The config file, as a mapping or a string (--set-file config=FILE). See docs/sharing.md.
config: null
# Lets claims ask for any amount of a GPU: memory, unlimited, or a number of claims per GPU.
consumableShares: ""
# Which limits get MIG devices, as for the device plugin: none, single (nvidia.com/gpu) or mixed
# (nvidia.com/mig-1g.10gb). Empty: the migStrategy in config, or else none.
migStrategy: ""
# Profiles for mixed beside those in files/mig-profiles.yaml, such as 1g.31gb+me.
migProfiles: []

budgets:
  # What happens to a claim that goes over its share: Report, Enforce or Burst. The last two end
  # processes. See docs/budgets.md.
  mode: Report
  # The part of a GPU's memory that Burst keeps free for claims below their share.
  marginPercent: 10

controller:
  # A Deployment that evicts pods which can never start on their node. See docs/controller.md.
  enabled: false
  # It also evicts pods of lower priority for a pod that is Pending for want of a GPU or a share.
  preemption: false
  # How long a pod must be unable to start before it is evicted.
  healAfterSeconds: 30
  # The most such evictions, after the first three.
  healsPerMinute: 6
  # One leads, and the others stand by.
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 128Mi}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

admission:
  # What `kubectl apply` does with a claim, template or class that has a mistake or is over maxShare:
  # Warn, Deny or Off. See docs/admission.md.
  action: Warn
  # The most GPU memory that one claim may ask for in shares, such as 8Gi. Empty: no cap.
  maxShare: ""

mps:
  # Starts a trial MPS server during prepare, so that a server that cannot run fails the pod with
  # the reason.
  preflight: true
  # Shows containers the daemon's whole pipe directory. Root in a pod can then raise its own limits.
  exposePipeDirectory: false
  # The cgroup of the node's MPS daemons and servers.
  cgroupParent: dra-mps
  # The label of each daemon's pipe directory and /dev/shm, with SELinux.
  selinuxContext: system_u:object_r:container_file_t:s0

monitoring:
  serviceMonitor:
    # A Service and a ServiceMonitor, for the Prometheus Operator.
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    # files/alerts.yaml as a PrometheusRule.
    enabled: false
    labels: {}
  dashboard:
    # files/dashboard.json as a ConfigMap, for Grafana's sidecar.
    enabled: false
    labels: {grafana_dashboard: "1"}

# 5 or more adds debug lines.
logVerbosity: "4"
# json or text.
logFormat: json
# DynamicMIG: true creates MIG devices on demand: see docs/mig.md. NVIDIA's other gates are
# logged as ignored, as no other feature needs one.
featureGates: {}

image:
  repository: localhost/dra-driver
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Also changes the label app.kubernetes.io/name.
nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
selectorLabelsOverride: {}

serviceAccount:
  create: true
  # Empty: the DaemonSet's name. Required when create is false.
  name: ""
  annotations: {}

resources:
  gpus:
    # false installs nothing.
    enabled: true

kubeletPlugin:
  kubeletRegistrarDirectoryPath: /var/lib/kubelet/plugins_registry
  kubeletPluginsDirectoryPath: /var/lib/kubelet/plugins
  # Where the container runtime looks for CDI files.
  cdiRoot: /var/run/cdi
  # Omits devices that the kubelet already has from a repeated prepare's reply, as some kubelets
  # would list them twice: true, false, or auto (by the kubelet's version).
  omitKnownDevices: auto

  priorityClassName: system-node-critical
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      # The new pod registers with the kubelet before the old one stops.
      maxSurge: 1
      # Any other value turns that overlap off.
      maxUnavailable: 0
  podAnnotations: {}
  podSecurityContext: {}
  networkPolicy:
    # Allows only scrapes, and calls to ports 443 and 6443 (the API server).
    enabled: false
  metrics:
    enabled: true
    gpuHttpEndpoint: ":8080"
    metricsPath: /metrics

  containers:
    gpus:
      # An entry replaces the chart's own of the same name.
      env: []
      # The port of the gRPC probes. Negative: no probes, and a new pod must stay up for 10 s before
      # the old one stops.
      healthcheckPort: 51516
      # MPS daemons and servers do not count against these.
      resources:
        requests:
          # Its share of a busy node. With less, a burst of pods starves its probes.
          cpu: 100m
          memory: 96Mi
      # Must stay privileged.
      securityContext:
        privileged: true
        readOnlyRootFilesystem: true

  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # Nodes that Node Feature Discovery or the GPU Operator labelled as having an NVIDIA GPU. Set it to
  # null to use only nodeSelector.
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
          - matchExpressions:
              - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
          - matchExpressions:
              - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
          - matchExpressions:
              - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
          - matchExpressions:
              - {key: feature.node.kubernetes.io/cpu-model.vendor_id, operator: In, values: [NVIDIA]}
