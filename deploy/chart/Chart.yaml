apiVersion: v2
name: aliquot
description: GPU sharing for Kubernetes
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
