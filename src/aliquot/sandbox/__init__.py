"""A real control plane with stand-in GPU nodes, for trying Aliquot and for its tests."""
