# Refused: keepTogether needs MPS
apiVersion: dra-driver/v1
kind: NodeConfig
profiles:
  - {name: turn, count: 4, mode: TimeSliced, keepTogether: 2}
