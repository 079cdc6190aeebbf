# On nodes with the label, the first two GPUs are cut into MIG devices as claims arrive.
apiVersion: dra-driver/v1
kind: NodeConfig
profiles:
  - select:
      nodeLabels: {example.com/pool: inference}
      indexes: [0, 1]
    mig: Dynamic
