"""Benchmarks, each run as `python -m bench.NAME`. What they time in this process runs as it would in a command."""

from aliquot.cli.main import tune_python

tune_python()
