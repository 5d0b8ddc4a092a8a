"""Intervals, sets and acceptance, with guarantees from held-out examples."""
