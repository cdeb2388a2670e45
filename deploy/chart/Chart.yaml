apiVersion: v2
name: aliquot
description: GPU sharing for Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
