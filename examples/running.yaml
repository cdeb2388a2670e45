# Pods that other schedulers have placed. They count in the same ledger.

# By HAMi.
apiVersion: v1
kind: Pod
metadata:
  name: whisper
  namespace: ml
  annotations: {hami.io/vgpu-devices-allocated: "GPU-l0,NVIDIA,12000,25:;"}
spec:
  nodeName: l40s
  containers:
  - name: server
    image: whisper
    resources:
      limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 12000, nvidia.com/gpucores: 25}
---
# By kube-scheduler.
apiVersion: v1
kind: Pod
metadata: {name: render, namespace: lab}
spec:
  nodeName: t4
  containers:
  - name: blender
    image: blender
    resources:
      limits: {nvidia.com/gpu: 1}
