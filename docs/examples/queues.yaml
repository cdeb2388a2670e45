# Four cards. Speech has borrowed vision's two, and vision now wants them back.
apiVersion: v1
kind: Node
metadata:
  name: gpu-1
  labels: {nvidia.com/gpu.product: NVIDIA-L40S, nvidia.com/gpu.memory: "46000"}
status:
  allocatable: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "4"}
---
apiVersion: aliquot.io/v1alpha1
kind: Queue
metadata: {name: speech}
spec:
  gpu: {quota: 2}
---
apiVersion: aliquot.io/v1alpha1
kind: Queue
metadata: {name: vision}
spec:
  gpu: {quota: 2, limit: 2}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: asr
  labels: {aliquot.io/queue: speech}
spec:
  replicas: 4
  template:
    spec:
      nodeName: gpu-1  # stands for pods that already run
      containers:
      - name: main
        resources:
          limits: {nvidia.com/gpu: 1}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: detect
  labels: {aliquot.io/queue: vision}
spec:
  replicas: 5
  template:
    spec:
      containers:
      - name: main
        resources:
          limits: {nvidia.com/gpumem-percentage: 50}
