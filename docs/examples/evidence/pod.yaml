# A made-up incident: aliquot diagnose ml/chat --evidence docs/examples/evidence
apiVersion: v1
kind: Pod
metadata:
  name: chat
  namespace: ml
  uid: 5d1c0c1e-7a52-4b0e-9c11-0f6f3f1f7a10
  annotations:
    hami.io/vgpu-devices-allocated: "GPU-4dc1da48-7c1e-4f0a-9b55-2f6f0e3a81c7,NVIDIA,16384,0:;"
spec:
  nodeName: gpu-1
  containers:
    - name: server
      image: chat
      resources:
        limits: {memory: 32Gi, nvidia.com/gpu: "1", nvidia.com/gpumem: "16384"}
status:
  containerStatuses:
    - name: server
      restartCount: 1
      state:
        waiting: {reason: CrashLoopBackOff}
      lastState:
        terminated:
          reason: Error
          exitCode: 1
          startedAt: "2026-03-02T10:00:00Z"
          finishedAt: "2026-03-02T10:08:04Z"
