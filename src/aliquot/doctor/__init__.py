"""Checks an installation from outside, with reads and dry runs."""
