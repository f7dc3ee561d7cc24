kind: PriorityClass
metadata: {name: urgent}
value: 1000
---
kind: Pod
metadata: {name: batch, annotations: {nvidia.com/use-gputype: H100}}
spec:
  containers:
    - name: worker
      resources:
        limits: {nvidia.com/gpu: 1}
---
kind: Job
metadata: {name: train}
spec:
  parallelism: 2
  template:
    metadata:
      labels: {gpubus.dev/gang: train}
      annotations: {gpubus.dev/gang-size: "2", nvidia.com/use-gputype: H100}
    spec:
      containers:
        - name: trainer
          resources:
            limits: {nvidia.com/gpu: 2}
---
kind: Job
metadata: {name: urgent}
spec:
  parallelism: 2
  template:
    metadata:
      labels: {gpubus.dev/gang: urgent}
      annotations: {gpubus.dev/gang-size: "2", nvidia.com/use-gputype: H100}
    spec:
      priorityClassName: urgent
      containers:
        - name: trainer
          resources:
            limits: {nvidia.com/gpu: 2}
