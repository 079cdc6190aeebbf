# Refused: profiles[0].sizes[1].size is
apiVersion: dra-driver/v1
kind: NodeConfig
profiles:
  - sizes: [{name: small, size: 2Gi}, {name: large, size: 10}]
