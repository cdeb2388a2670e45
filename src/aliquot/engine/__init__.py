"""Decides where pods go. It has no I/O, reads no clock and knows no dialect of manifest."""
