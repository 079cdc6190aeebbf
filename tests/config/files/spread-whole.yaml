# Refused: placement is for slices
apiVersion: dra-driver/v1
kind: NodeConfig
profiles:
  - {placement: Spread}
