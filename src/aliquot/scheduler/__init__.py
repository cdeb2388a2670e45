"""The live loop: watch, decide, write."""
