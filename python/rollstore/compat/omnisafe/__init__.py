"""Stands in for `omnisafe.common.offline`'s data collector and datasets."""

from rollstore.compat.omnisafe.collector import OfflineDataCollector
from rollstore.compat.omnisafe.dataset import OfflineDataset, OfflineDatasetWithInit

__all__ = ["OfflineDataCollector", "OfflineDataset", "OfflineDatasetWithInit"]
