"""Writes single rows, as a collector does."""

import numpy as np

from rollstore.nested import map_leaves
from rollstore.storage.access import schema_of
from rollstore.storage.block import START, Block
from rollstore.storage.bulk import columns_after, columns_of, writer_of


class Rows:
    """Values come without a leading axis."""

    def __init__(self, target):
        self.write, self._schema = writer_of(target), schema_of(target)

    def start(self, lane, obs, info=None, **origins):
        columns = map_leaves(_column, columns_of(self._schema, "obs", obs))
        origins = {key: np.array([value]) for key, value in origins.items()}
        self.write(Block(np.array([lane]), columns, [info or {}], np.array([START], np.uint8), origins))

    def step(self, lane, action, reward, next_obs, terminated=False, truncated=False, info=None, **extras):
        step = {"action": action, "reward": reward, "next_obs": next_obs, "terminated": terminated}
        columns = columns_after(self._schema, step | {"truncated": truncated} | extras)
        self.write(Block(np.array([lane]), map_leaves(_column, columns), [info or {}]))


def _column(leaf):
    return [leaf] if isinstance(leaf, str) else np.asarray(leaf)[None]
