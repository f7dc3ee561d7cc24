kind: Deployment
metadata: {name: chat}
spec:
  replicas: 3
  template:
    metadata:
      annotations: {nvidia.com/use-gputype: L4}
    spec:
      containers:
        - name: server
          resources:
            limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 6Gi}
---
kind: Pod
metadata: {name: train}
spec:
  containers:
    - name: trainer
      resources:
        limits: {nvidia.com/gpu: 1}
