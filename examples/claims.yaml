# A DRA claim for a large card, shared by two pods and charged once.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: roomy, namespace: lab}
spec:
  devices:
    requests:
    - name: card
      exactly:
        deviceClassName: gpu.nvidia.com
        selectors:
        - cel: {expression: "device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('48Gi'))"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: embed, namespace: lab}
spec:
  replicas: 2
  selector:
    matchLabels: {app: embed}
  template:
    metadata:
      labels: {app: embed}
    spec:
      schedulerName: aliquot
      resourceClaims:
      - {name: gpu, resourceClaimName: roomy}
      containers:
      - name: server
        image: embedder
        resources:
          claims: [{name: gpu}]
