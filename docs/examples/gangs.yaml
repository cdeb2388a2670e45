# Four cards, two of them held by a sweep of low priority. One gang fits if a sweep pod goes; the other never can.
apiVersion: v1
kind: Node
metadata:
  name: gpu-1
  labels: {nvidia.com/gpu.product: NVIDIA-L40S, nvidia.com/gpu.memory: "46000"}
status:
  allocatable: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "4"}
---
apiVersion: batch/v1
kind: Job
metadata: {name: sweep}
spec:
  parallelism: 2
  template:
    spec:
      nodeName: gpu-1  # stands for pods that already run
      containers:
      - name: main
        resources:
          limits: {nvidia.com/gpu: 1}
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: train}
spec:
  pytorchReplicaSpecs:
    Master:
      template: &urgent
        spec:
          priority: 50
          containers:
          - name: main
            resources:
              limits: {nvidia.com/gpu: 1}
    Worker: {replicas: 2, template: *urgent}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: wide
  annotations: {kai.scheduler/batch-min-member: "2"}
spec:
  parallelism: 2
  template:
    spec:
      priority: 90
      containers:
      - name: main
        resources:
          limits: {nvidia.com/gpu: 3}
