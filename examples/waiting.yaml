# New work, asking in three dialects.

# HAMi slices, behind a service mesh's proxy.
apiVersion: apps/v1
kind: Deployment
metadata: {name: chat, namespace: ml}
spec:
  replicas: 3
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
    spec:
      schedulerName: aliquot
      containers:
      - {name: linkerd-proxy, image: linkerd-proxy}
      - name: llamacpp
        image: llama.cpp
        resources:
          limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 26000, nvidia.com/gpucores: 30}
---
# A KAI fraction, on a chosen model.
apiVersion: v1
kind: Pod
metadata:
  name: notebook
  namespace: lab
  annotations: {gpu-fraction: "0.5", nvidia.com/use-gputype: T4}
spec:
  schedulerName: aliquot
  containers:
  - name: jupyter
    image: jupyter
    resources:
      limits: {aliquot.io/slot: 1}
---
# Whole cards.
apiVersion: batch/v1
kind: Job
metadata: {name: train, namespace: ml}
spec:
  template:
    spec:
      schedulerName: aliquot
      restartPolicy: Never
      containers:
      - name: torch
        image: pytorch
        resources:
          limits: {nvidia.com/gpu: 2}
---
# Too large for what is left.
apiVersion: v1
kind: Pod
metadata: {name: tune, namespace: ml}
spec:
  schedulerName: aliquot
  containers:
  - name: lora
    image: pytorch
    resources:
      limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 60Gi}
