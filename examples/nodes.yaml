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
---
# A card that is divided into MIG instances.
apiVersion: v1
kind: Node
metadata:
  name: mig
  annotations:
    aliquot.io/cards: >-
      {"version": 1, "cards": [{"uuid": "GPU-m0", "index": 0, "model": "NVIDIA A30", "memory_mib": 24000, "instances": [
      {"uuid": "MIG-m1", "profile": "2g.12gb", "memory_mib": 12000},
      {"uuid": "MIG-m2", "profile": "2g.12gb", "memory_mib": 12000}]}]}
status:
  allocatable: {cpu: "16", memory: 64Gi, pods: "110", aliquot.io/slot: "2", nvidia.com/gpu: "2", nvidia.com/mig-2g.12gb: "2"}
---
# A Lupine server, whose cards are used over the network.
apiVersion: v1
kind: Node
metadata:
  name: lupine
  labels: {hami.io/lupine-server: ""}
  annotations:
    aliquot.io/cards: '{"version": 1, "cards": [{"uuid": "GPU-s0", "index": 0, "model": "NVIDIA L4", "memory_mib": 22500}]}'
status:
  addresses: [{type: InternalIP, address: 192.0.2.10}]
  allocatable: {cpu: "16", memory: 64Gi, pods: "110"}
