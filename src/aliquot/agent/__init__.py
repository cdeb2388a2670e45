"""What runs on each GPU node: inventory, device plugin, limits, usage and metrics."""
