# Refused: maxShare is less than size
apiVersion: dra-driver/v1
kind: NodeConfig
profiles:
  - {maxShare: 3Gi, sizes: [{name: small, size: 2Gi}, {name: large, size: 4Gi}]}
