"""Runs policies in envs, and writes what happens to storage.

Imports go one way: the entry points here, then `workers`, `loop` and `envs`.
"""

from rollstore.collection.intervals import Summary

__all__ = ["Summary"]
