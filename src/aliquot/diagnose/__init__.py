"""Explains an out-of-memory failure from evidence. docs/diagnose.md has the rules."""
