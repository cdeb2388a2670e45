"""A fixed set of objects, as `plan` and `why` take it: completed as the controllers would, checked and edited."""
