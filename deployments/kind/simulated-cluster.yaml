# The cluster of `hack/kind up simulated`, which copies a simulated driver into the node.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
# The gates of the end-to-end tests. Whole GPUs, MPS and slices need none of them.
featureGates:
  DRAConsumableCapacity: true
  DRADeviceTaints: true
  DRAExtendedResource: true
  DRAPartitionableDevices: true
  MutatingAdmissionPolicy: true
  ResourceHealthStatus: true
runtimeConfig:
  admissionregistration.k8s.io/v1beta1: "true"
  # With DRADeviceTaints, the scheduler places no pod until it can list DeviceTaintRules.
  resource.k8s.io/v1alpha3: "true"
containerdConfigPatches:
  - |
    [plugins."io.containerd.grpc.v1.cri"]
      enable_cdi = true
nodes:
  - role: control-plane
    image: kindest/node:v1.34.3@sha256:08497ee19eace7b4b5348db5c6a1591d7752b164530a36f855cb0f2bdcbadd48
    labels:
      nvidia.com/gpu.present: "true"
