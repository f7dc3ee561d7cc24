nodes:
  - name: l4
    devices:
      - {uuid: GPU-l4-a, model: NVIDIA L4, memory: 24576, replicas: 4}
      - {uuid: GPU-l4-b, model: NVIDIA L4, memory: 24576, replicas: 4}
  - name: a100
    devices:
      - uuid: GPU-a100
        model: NVIDIA A100-SXM4-80GB
        memory: 81920
        mig:
          - {uuid: MIG-gi0-ci0, profile: 1c.3g.40gb, gi: 0, ci: 0, memory: 40960}
          - {uuid: MIG-gi0-ci1, profile: 2c.3g.40gb, gi: 0, ci: 1, memory: 40960}
          - {uuid: MIG-gi1-ci0, profile: 3g.40gb, gi: 1, ci: 0, memory: 40960}
  - name: h100
    count: 2
    devices:
      - {model: NVIDIA H100, memory: 81920, count: 2, nvlink: a}
