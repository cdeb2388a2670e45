"""The node's cards as the driver reports them: NVML, the inventory, and faults."""
