"""GPU sharing for Kubernetes. Every module is private; the public surface is listed in docs/commands.md."""
