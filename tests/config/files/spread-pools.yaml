# Gives: small 2048Mi
# Warns: a limit of 2 or more spans pools
apiVersion: dra-driver/v1
kind: NodeConfig
profiles:
  - {name: small, size: 2Gi, mode: Pooled, placement: Spread}
