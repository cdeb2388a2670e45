"""Random inputs for property tests, and the naive checker that they are compared with."""
