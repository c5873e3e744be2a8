"""Stands in for `openrl.envs.vec_env.wrappers.gen_data`."""

from rollstore.compat.openrl.wrappers import GenDataWrapper, GenDataWrapper_v1

__all__ = ["GenDataWrapper", "GenDataWrapper_v1"]
