"""The kubelet's interfaces: the device-plugin API, the PodResources API, and the checkpoint file."""
