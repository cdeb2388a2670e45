# A pod on any node that uses the cards of a Lupine server.
apiVersion: v1
kind: Pod
metadata: {name: far, namespace: lab}
spec:
  schedulerName: aliquot
  containers:
  - name: torch
    image: lupine-pytorch
    resources:
      limits: {nvidia.com/remote-gpu: 1, nvidia.com/remote-gpu-memory: 16000}
---
# A MIG instance, by its profile.
apiVersion: v1
kind: Pod
metadata: {name: ocr, namespace: lab}
spec:
  schedulerName: aliquot
  containers:
  - name: reader
    image: ocr
    resources:
      limits: {nvidia.com/mig-2g.12gb: 1}
