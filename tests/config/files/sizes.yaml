# Gives: small 2048Mi, large 10240Mi, third 3
apiVersion: dra-driver/v1
kind: NodeConfig
profiles:
  - select: {indexes: [0]}
    mode: Pooled
    maxShare: 20Gi
    sizes:
      - {name: small, size: 2Gi}
      - {name: large, size: 10Gi, compute: 50, resourceName: example.com/large}
  - {name: third, count: 3, placement: Spread, keepTogether: 2}
