"""Runs policies in envs, and writes what happens to storage.

Imports go one way: the entry points here, then `workers`, `loop` and `envs`.
"""

from rollstore.collection.collecting import collect
from rollstore.collection.collector import Collector
from rollstore.collection.evaluation import evaluate
from rollstore.collection.intervals import Summary
from rollstore.collection.recorder import Recorder
from rollstore.collection.stats import Stats
from rollstore.collection.workers.errors import WorkerError

__all__ = ["Collector", "Recorder", "Stats", "Summary", "WorkerError", "collect", "evaluate"]
