# Refused: sizes has a name twice
apiVersion: dra-driver/v1
kind: NodeConfig
profiles:
  - sizes: [{name: small, size: 2Gi}, {name: small, size: 4Gi}]
