# The operator's config for placing slices. It cuts six GPUs of each node, and needs the feature gate
# DRAPartitionableDevices for the first four. docs/sharing.md explains it.
#
#   helm upgrade dra-driver deployments/helm/dra-driver -n dra-driver --reset-then-reuse-values \
#     --set budgets.mode=Enforce --set-file config=deployments/examples/config/placement.yaml
apiVersion: dra-driver/v1
kind: NodeConfig
profiles:
  # Any mix of these sizes, as claims arrive.
  - select: {indexes: [0, 1]}
    sizes:
      - {name: gpu-4gb, size: 4Gi}
      - {name: gpu-10gb, size: 10Gi}
      - {name: gpu-20gb, size: 20Gi, compute: 50}
  # `nvidia.com/pooled-4gb: 5` is 20Gi of one GPU.
  - name: pooled-4gb
    select: {indexes: [2, 3]}
    size: 4Gi
    mode: Pooled
    keepTogether: 5
  # A GPU gets its second pod only once each has one.
  - name: gpu-quarter
    select: {indexes: [4, 5]}
    count: 4
    placement: Spread
