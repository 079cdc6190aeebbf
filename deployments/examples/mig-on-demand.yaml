# A 1g.10gb MIG device that is created for the pod, with MPS inside it.
# It needs featureGates.DynamicMIG=true, and an H100 or an A100 in MIG mode.
#
#   kubectl logs mig-on-demand
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig-on-demand
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == '1g.10gb'
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: MigDeviceConfig
              sharing:
                strategy: MPS
                mpsConfig:
                  defaultPinnedDeviceMemoryLimit: 2Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: mig-on-demand
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: mig-on-demand
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  containers:
    - name: main
      image: debian:13-slim
      command: [sh, -c, "trap 'exit 0' TERM; nvidia-smi -L; sleep infinity & wait"]
      resources:
        claims:
          - name: gpu
