"""Measures what each container uses, for how long it has been idle, and who pays for it."""
