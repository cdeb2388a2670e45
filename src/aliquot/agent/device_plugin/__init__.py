"""The device plugin: serves the kubelet, and prepares each container before it starts."""
