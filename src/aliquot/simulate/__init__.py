"""Replays a trace of pods through the engine."""
