# A time-slicing config written for NVIDIA's device plugin. 20 pods take turns on each GPU, with no
# limits. Pods go to idle GPUs first, and `nvidia.com/gpu: 2` is a turn on each of two.
#
#   helm upgrade dra-driver deployments/helm/dra-driver -n dra-driver --reset-then-reuse-values \
#     --set-file config=deployments/examples/config/device-plugin-time-slicing.yaml
version: v1
sharing:
  timeSlicing:
    resources:
      - name: nvidia.com/gpu
        replicas: 20
