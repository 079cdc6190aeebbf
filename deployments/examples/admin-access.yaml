# A monitoring pod that sees every GPU of a node, whoever uses them, and changes nothing.
# For GPUs that are cut into slices, add a request with the class of their profile.
# Do not use it on nodes with dynamic MIG: see the limits in docs/mig.md.
# Kubernetes allows this only in a namespace with a label:
#
#   kubectl label namespace default resource.kubernetes.io/admin-access=true
#   kubectl logs admin-access
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: admin-access
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            allocationMode: All
            adminAccess: true
---
apiVersion: v1
kind: Pod
metadata:
  name: admin-access
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: admin-access
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: main
      image: debian:13-slim
      command: [sh, -c, "trap 'exit 0' TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
