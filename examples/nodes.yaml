# GPU nodes, each described in a different way.

# By Aliquot's annotation.
apiVersion: v1
kind: Node
metadata:
  name: a100
  annotations:
    aliquot.io/cards: >-
      {"version": 1, "cards": [
      {"uuid": "GPU-a0", "index": 0, "model": "NVIDIA A100-SXM4-80GB", "memory_mib": 81000},
      {"uuid": "GPU-a1", "index": 1, "model": "NVIDIA A100-SXM4-80GB", "memory_mib": 81000},
      {"uuid": "GPU-a2", "index": 2, "model": "NVIDIA A100-SXM4-80GB", "memory_mib": 81000}]}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110", nvidia.com/gpu: "96", aliquot.io/slot: "96"}
---
# By HAMi's.
apiVersion: v1
kind: Node
metadata:
  name: l40s
  annotations:
    hami.io/node-nvidia-register: >-
      [{"id": "GPU-l0", "count": 10, "devmem": 46068, "devcore": 100, "type": "NVIDIA L40S", "health": true}]
status:
  allocatable: {cpu: "32", memory: 256Gi, pods: "110", nvidia.com/gpu: "10"}
---
# By NVIDIA's labels.
apiVersion: v1
kind: Node
metadata:
  name: t4
  labels: {nvidia.com/gpu.count: "2", nvidia.com/gpu.product: Tesla-T4, nvidia.com/gpu.memory: "15360"}
status:
  allocatable: {cpu: "16", memory: 64Gi, pods: "110", nvidia.com/gpu: "2"}
---
# By a DRA driver.
apiVersion: v1
kind: Node
metadata: {name: h100}
status:
  allocatable: {cpu: "64", memory: 512Gi, pods: "110"}
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata: {name: h100}
spec:
  driver: gpu.nvidia.com
  nodeName: h100
  pool: {name: h100, generation: 1, resourceSliceCount: 1}
  devices:
  - name: gpu-0
    attributes: {type: {string: gpu}, uuid: {string: GPU-h0}, productName: {string: NVIDIA H100 80GB HBM3}}
    capacity: {memory: {value: 80Gi}}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: gpu.nvidia.com}
spec:
  selectors:
  - cel: {expression: "device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'"}
