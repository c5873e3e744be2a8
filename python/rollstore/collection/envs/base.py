"""What the loop needs of some envs: `reset`, `send`, `receive` and `close`, over lanes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from rollstore.collection.envs.arrays import Arrays
from rollstore.collection.envs.status import new_status
from rollstore.collection.envs.trees import take
from rollstore.collection.envs.values import values_of
from rollstore.collection.options import InfoKeys
from rollstore.policies.agents import AgentLayout
from rollstore.storage.block import START, Block, Columns, Indices, take_columns


@dataclass(slots=True)
class Arrived(Block):
    """A block from the envs, with at most one row for each lane: either all first rows, or all steps.

    The receiver owns its arrays. Rewards are float64, and the two flags are on the host.

    Attributes:
        is_random: Its actions are random ones, so the policy's extras are missing.
        env_reward: The env's own rewards, if `preprocess` has replaced them.
    """

    is_random: bool = False
    env_reward: Any = None

    @staticmethod
    def of_starts(lanes: Indices, obs: Columns, infos: Sequence[Mapping[str, Any]]) -> Arrived:
        return Arrived(lanes, obs, infos, np.full(len(lanes), START, np.uint8))

    @staticmethod
    def of_steps(lanes: Indices, results: Columns, sent: Columns, infos: Sequence[Mapping[str, Any]]) -> Arrived:
        """`results` are the columns that the envs gave, and `sent` those that `send` took."""
        columns = results | sent
        if len(columns) < len(results) + len(sent):
            raise ValueError(f"extras: the policy and the env both give {sorted(results.keys() & sent.keys())}")
        return Arrived(lanes, columns, infos)

    def split(self, count: int) -> tuple[Arrived, Arrived]:
        """Return copies of the first `count` steps, and of the others."""
        return self._part(slice(0, count)), self._part(slice(count, len(self.lanes)))

    def _part(self, part: slice) -> Arrived:
        rows = np.arange(len(self.lanes))[part]
        marks, env_reward = take((self.marks, self.env_reward), rows)
        columns = take_columns(self.columns, rows)
        return Arrived(self.lanes[rows], columns, self.infos[part], marks, None, self.is_random, env_reward)


class Envs(ABC):
    """Envs with the same spaces, each in a lane of its own. An argument `lanes` is ascending.

    `reset` and `send` set lanes to work, and what comes of it is put into `arrived`: at once, or in `wait`.

    Attributes:
        arrived: The blocks that `receive` has not given yet.
        originals: The user's env objects.
        status: Where the envs show which of them is being called.
    """

    pausable = True
    """Whether lanes that are left out of a step stand still. If not, they move on unrecorded."""
    seeded = True
    """Whether `reset` applies its seeds."""
    seeds_replay = True
    """Whether a user can start an episode again from its seed. If not, the seeds are applied but not stored."""
    own_obs: Any = None
    """The newest observations of all lanes, as the env returned them, if the policy is to get those."""
    originals: Sequence[Any] = ()
    agents: AgentLayout | None = None
    spec: Any = None
    metadata: Mapping[str, Any] = MappingProxyType({})

    def __init__(
        self, num_envs: int, observation_space: Space[Any], action_space: Space[Any], arrays: Arrays | None = None
    ) -> None:
        self.num_envs = num_envs
        self.all_lanes = np.arange(num_envs, dtype=np.int64)
        self.observation_space, self.action_space = observation_space, action_space
        self.arrays = arrays or Arrays()
        self.observations = values_of("obs", observation_space, self.arrays)
        self.actions = values_of("action", action_space, self.arrays, rounds_freely=True)
        self.arrived: deque[Arrived] = deque()
        self.status = new_status()

    @abstractmethod
    def reset(self, lanes: Indices, seeds: list[int] | None, tasks: list[Any] | None) -> None:
        """Start an episode in each of `lanes`."""

    @abstractmethod
    def send(self, lanes: Indices, columns: Columns) -> None:
        """Step `lanes` with the actions among `columns`. All the columns come back in the steps' rows, unchanged."""

    def receive(self) -> Arrived:
        """Return the oldest block that has arrived. An episode's last row has its true final observation."""
        return self.arrived.popleft()

    def wait(self) -> bool:
        """Wait until a block has arrived. Returns False if no lane is at work."""
        return bool(self.arrived)

    def close(self) -> None:
        """Close the envs that were made for this object, and leave the user's own open."""
        return

    def expect_tasks(self) -> None:
        """Prepare for resets with tasks, or raise if these envs cannot take any."""
        return

    # For envs that cannot start an episode in any lane at any time.

    def ready(self) -> NDArray[np.bool_] | None:
        """Return which lanes could start an episode now, or None if any can."""
        return None

    def make_ready(self, rng: np.random.Generator) -> None:
        """Make more lanes ready. Called only while no episode is open."""
        return

    def regroup(self) -> None:
        """Learn that a run begins with no episode open."""
        return

    def forget(self) -> None:
        """Learn that a call may have been interrupted, so that nothing is known of the envs' state."""
        self.arrived.clear()

    # For a `Recorder`, whose user calls the env. Both return what the env did, and put the rows into `arrived`.

    def follow_reset(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        raise TypeError(f"env: {type(self).__name__} cannot be recorded")

    def follow_step(self, action: Any, lanes: Indices) -> Any:
        """`lanes` are those whose steps are wanted. The others are `restarting`, or beyond the quota."""
        raise TypeError(f"env: {type(self).__name__} cannot be recorded")

    def check_action(self, action: Any) -> None:
        """Raise if `follow_step` could not store this action. The env is not touched."""
        return

    def restarting(self) -> NDArray[np.bool_]:
        """Return the lanes whose next step only resets them."""
        return np.zeros(self.num_envs, np.bool_)

    # For the options and methods that reach into the envs.

    @property
    def limit(self) -> int | None:
        """The greatest length of an episode, if it is known."""
        return time_limit(self.spec)

    @property
    def resets_in_step(self) -> bool:
        """Whether an env has begun its next episode by the time that the last step of one arrives."""
        return False

    def fits_space(self, stored: Space[Any]) -> bool:
        """Whether a dataset that was made for these envs could have this observation space."""
        return stored == self.observation_space

    def expect_infos(self, keys: InfoKeys) -> None:
        """Learn that these keys of the infos will be read on the host."""
        return

    def expect_masks(self) -> None:
        """Learn that `action_masks` will be asked after each step."""
        return

    def action_masks(self, lanes: Indices) -> Any:
        """Return what these envs' own `action_masks` do, or None if they have no such method."""
        return None

    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        """Return what each env's method of this name does, or the attribute if it is no method."""
        raise AttributeError(f"{type(self).__name__} passes on no calls, such as {name}")

    def set_attr(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} passes on no attributes, such as {name}")

    def render(self, lanes: Indices) -> list[Any]:
        """Render `lanes`, and return their frames if the render mode makes any."""
        raise ValueError(f"render: {type(self).__name__} cannot render")

    def pictures(self, lanes: Indices) -> list[Any]:
        """Return each of these lanes' own frame, or raise if there is none for a single lane."""
        return self.render(lanes)

    # For a collector's state.

    def over(self, copies: Sequence[Any]) -> Envs:
        """Return the same kind of object for copies of `originals`."""
        raise NotImplementedError

    def state(self) -> dict[str, Any]:
        """Return what a collector's state needs, apart from `originals`."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, now that `originals` have their saved attributes."""
        return


def time_limit(spec: Any) -> int | None:
    limit = getattr(spec, "max_episode_steps", None)
    if isinstance(limit, int) and limit > 0:
        return limit
    return None


def is_from(package: str, env: Any) -> bool:
    """Whether the innermost env is of a class of that package. Nothing is imported to find out."""
    inner = getattr(env, "unwrapped", env)
    return any(kind.__module__.startswith(package) for kind in type(inner).__mro__)


def seed_origins(seeds: Sequence[Any]) -> Columns:
    """Return the origins of episodes whose resets got these seeds. What is no seed, such as None, is noted as none."""
    known = [isinstance(seed, int | np.integer) and 0 <= seed < 1 << 64 for seed in seeds]
    values = [seed if is_known else 0 for seed, is_known in zip(seeds, known, strict=True)]
    return {"seed": np.array(values, np.uint64), "has_seed": np.array(known, np.bool_)}
