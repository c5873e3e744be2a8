"""Runs policies in envs, and writes what happens to storage."""

from rollstore.collection.collector import Collector
from rollstore.collection.datasets import collect
from rollstore.collection.evaluation import evaluate
from rollstore.collection.intervals import Summary
from rollstore.collection.processes.errors import WorkerError
from rollstore.collection.recorder import Recorder
from rollstore.collection.stats import Stats

__all__ = ["Collector", "Recorder", "Stats", "Summary", "WorkerError", "collect", "evaluate"]
