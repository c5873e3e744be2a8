"""Stands in for the collector of Qlib's order-execution example."""

from rollstore.compat.qlib.collector import Collector

__all__ = ["Collector"]
