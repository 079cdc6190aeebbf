# Refused: sizes replaces name, count, size and compute
apiVersion: dra-driver/v1
kind: NodeConfig
profiles:
  - {size: 4Gi, sizes: [{name: small, size: 2Gi}]}
