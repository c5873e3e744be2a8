"""One file for each family of envs, and the order in which they are tried."""

from __future__ import annotations

from typing import Any

from rollstore.arrays import ArrayKind
from rollstore.collection.envs.base import Envs
from rollstore.collection.envs.families.dm_env import DmEnvs
from rollstore.collection.envs.families.envpool import EnvPoolEnvs
from rollstore.collection.envs.families.gymnasium import GymnasiumEnvs
from rollstore.collection.envs.families.gymnasium_vector import GymnasiumVectorEnvs, SuperSuitEnvs
from rollstore.collection.envs.families.isaac import IsaacEnvs, RlGamesEnvs, SkrlEnvs
from rollstore.collection.envs.families.jax_envs import BraxEnvs, GymnaxEnvs, SingleJaxEnvs
from rollstore.collection.envs.families.maniskill import ManiSkillEnvs
from rollstore.collection.envs.families.pettingzoo import ParallelEnvs
from rollstore.collection.envs.families.pufferlib import PufferEnvs
from rollstore.collection.envs.families.sb3 import Sb3Envs, SimulatorSb3Envs
from rollstore.collection.envs.serial import SerialEnvs
from rollstore.collection.envs.supply import Supply
from rollstore.collection.envs.vector import VectorEnvs
from rollstore.collection.options import Autoreset

# The first that recognises an env drives it. So a wrapper's family comes before those that it may wrap, and the last
# of each kind takes whatever has the usual methods.
FAMILIES: tuple[type[VectorEnvs] | type[SerialEnvs], ...] = (
    SimulatorSb3Envs,
    Sb3Envs,
    EnvPoolEnvs,
    GymnasiumVectorEnvs,
    SuperSuitEnvs,
    PufferEnvs,
    SkrlEnvs,
    RlGamesEnvs,
    IsaacEnvs,
    ManiSkillEnvs,
    BraxEnvs,
    GymnaxEnvs,
    VectorEnvs,
    ParallelEnvs,
    DmEnvs,
    SingleJaxEnvs,
    GymnasiumEnvs,
)


def family_of(env: Any) -> type[VectorEnvs] | type[SerialEnvs]:
    return next(family for family in FAMILIES if family.recognises(env))


def is_vector(env: Any) -> bool:
    return issubclass(family_of(env), VectorEnvs)


def adapt(supply: Supply, arrays: ArrayKind, autoreset: Autoreset | None) -> Envs:
    """Return the adapter for one vector env, or for single envs of one family."""
    return family_of(supply.envs[0])(supply, arrays, autoreset)
