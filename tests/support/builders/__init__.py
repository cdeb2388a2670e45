"""Builders for Kubernetes objects, series of usage, and evidence folders."""
