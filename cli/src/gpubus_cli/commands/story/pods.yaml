kind: Deployment
metadata: {name: chat}
spec:
  replicas: 3
  template:
    metadata:
      annotations: {nvidia.com/use-gputype: L4, hami.io/gpu-scheduler-policy: binpack}
    spec:
      containers:
        - name: server
          resources:
            limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 6Gi}
---
kind: Pod
metadata: {name: notebook, annotations: {nvidia.com/use-gputype: L4}}
spec:
  containers:
    - name: notebook
      resources:
        limits: {nvidia.com/gpu: 1}
