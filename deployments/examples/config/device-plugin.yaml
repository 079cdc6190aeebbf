# A config written for NVIDIA's device plugin. `nvidia.com/gpu: 1` then means a tenth of a GPU.
#
#   helm upgrade dra-driver deployments/helm/dra-driver -n dra-driver --reset-then-reuse-values \
#     --set budgets.mode=Enforce --set-file config=deployments/examples/config/device-plugin.yaml
version: v1
flags:
  migStrategy: none  # With single or mixed, limits reach MIG devices too.
sharing:
  mps:
    resources:
      - name: nvidia.com/gpu
        replicas: 10
