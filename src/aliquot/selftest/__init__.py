"""Checks the limits and the usage figures on a GPU, with real processes under the shim."""
