"""Dynamic Resource Allocation: slices, classes and claims, to and from the model."""
