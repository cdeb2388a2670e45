"""Installs and runs other projects' programs: Helm, Prometheus, Kueue, autoscalers, and Kubernetes' own."""
