"""Containers under the shim on the stand-in driver, with no cluster."""
