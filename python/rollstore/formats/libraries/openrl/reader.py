"""Reading either layout. Everything in them has an agent axis, which is dropped where there is one agent."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from rollstore.errors import FormatError
from rollstore.formats.steps.columns import Tree, marks
from rollstore.formats.steps.fields import Fields, transposed
from rollstore.formats.steps.flat import Rows, record
from rollstore.formats.steps.recording import Reading, Recording
from rollstore.nested import leaves, map_leaves

_KEYS = ("obs", "action", "reward", "done", "info")
_FINAL = ("final_observation", "final_info")


@dataclass
class _Episode:
    """T + 1 observations and infos, and T of the rest. The final observation is None if it is unknown."""

    obs: list[Any]
    info: list[Any]
    action: list[Any] = field(default_factory=list)
    reward: list[Any] = field(default_factory=list)
    done: list[Any] = field(default_factory=list)
    env: int = 0


def recognise(reading: Reading) -> bool:
    """Whether it has the keys that only `GenDataWrapper` writes."""
    return reading.has("env_info") or reading.has("episode_lengths", "episode_rewards", "info")


def recognise_v1(reading: Reading) -> bool:
    """Whether it has the keys that only `GenDataWrapper_v1` writes."""
    return reading.has("total_episode")


def read(reading: Reading) -> Recording:
    """Read lists of episodes."""
    episodes = [_Episode(**dict(zip(_KEYS, lists, strict=True))) for lists in _entries(reading, "episodes")]
    for position, episode in enumerate(episodes):
        for key in _KEYS:
            found, expected = len(getattr(episode, key)), len(episode.reward) + (key in ("obs", "info"))
            if found != expected:
                raise FormatError(f"{key!r} of episode {position} has {found} items, where {expected} are expected")
    return _record(episodes, reading, reading.content.get("env_info") or {})


def read_v1(reading: Reading) -> Recording:
    """Take vector steps apart. Episodes come in the order in which they ended, then the unfinished ones."""
    entries = _entries(reading, "entries")
    obs, *_, infos = entries[0]
    running = [_Episode([_row(obs, env)], [info], env=env) for env, info in enumerate(infos)]
    ended = []
    for position, entry in enumerate(entries[1:], 1):
        for key, value in zip(_KEYS, entry, strict=True):
            if any(len(batch) != len(running) for batch in (leaves(value, key).values() if key != "info" else [value])):
                raise FormatError(f"{key!r} of entry {position} does not have a row for each of {len(running)} envs")
        obs, action, reward, done, infos = entry
        for env, (episode, info) in enumerate(zip(running, infos, strict=True)):
            episode.action.append(_row(action, env))
            episode.reward.append(reward[env])
            episode.done.append(done[env])
            if np.all(done[env]):  # The env has reset itself: this entry's observation and info start the next episode.
                info = _as_dict(info)
                episode.obs.append(info.get("final_observation"))
                episode.info.append(info.get("final_info", info))
                ended.append(episode)
                running[env] = _Episode([_row(obs, env)], [{k: info[k] for k in info if k not in _FINAL}], env=env)
            else:
                episode.obs.append(_row(obs, env))
                episode.info.append(info)
    # These belong to no step, and are kept only to be exported again.
    reading.origin["last_obs"] = {
        str(episode.env): {key: np.asarray(x).tobytes().hex() for key, x in leaves(episode.obs[0], "obs").items()}
        for episode in running
        if not episode.reward
    }
    return _record(ended + running, reading, {})


def _entries(reading: Reading, what: str) -> list[tuple[Any, ...]]:
    fields = Fields(reading)
    lists = {key: fields.drop(fields.require(key)) for key in _KEYS}
    counts = [len(values) for values in lists.values()]
    expected = max(counts, key=counts.count)
    for key, values in lists.items():
        if len(values) != expected:
            raise FormatError(f"{key!r} has {len(values)} {what}, where {expected} are expected")
    if not expected:
        raise FormatError("it holds no steps")
    return list(zip(*lists.values(), strict=True))


def _row(batch: Any, env: int) -> Any:
    return map_leaves(lambda values: values[env], batch)


def _as_dict(info: Any) -> dict[str, Any]:
    return dict(info) if isinstance(info, dict) else {"agents": info}


def _record(episodes: list[_Episode], reading: Reading, described: dict[str, Any]) -> Recording:
    episodes = [episode for episode in episodes if episode.reward]
    if not episodes:
        raise FormatError("it holds no steps")
    lists = {key: [item for episode in episodes for item in getattr(episode, key)] for key in _KEYS[1:4]}
    lists["obs"] = [obs for episode in episodes for obs in episode.obs[:-1]]
    lists["next_obs"] = [obs for episode in episodes for obs in (*episode.obs[1:-1], _final(episode, reading))]
    fields = Fields(reading, {key: transposed(key, values) for key, values in lists.items()})
    obs, next_obs, action, reward, done = map(fields.tree, ("obs", "next_obs", "action", "reward", "done"))
    steps = fields.rows()
    done = done.reshape(steps, -1).astype(bool)
    agents = done.shape[1]
    for key, values in {**leaves(obs, "obs"), **leaves(action, "action"), "reward": reward}.items():
        if values.shape[1:2] != (agents,) or (key == "reward" and values.size != done.size):
            raise FormatError(f"{key!r} must have a row for each of {agents} agents, got the shape {values.shape[1:]}")

    space = described.get("action_space")
    if isinstance(action, np.ndarray) and action.dtype.kind in "iu" and action.shape[2:] in ((), (1,)):
        if space is None and action.min() >= 0:
            space = spaces.Discrete(int(action.max()) + 1)
            reading.note(f"the action space is not recorded; {space} covers the actions that occur")
        if isinstance(space, spaces.Discrete):
            action = action.reshape(steps, agents)
    reward = reward.reshape(steps, agents)
    if agents == 1:
        obs, next_obs, action, reward = map_leaves(lambda values: values[:, 0], (obs, next_obs, action, reward))

    lengths = np.array([len(episode.reward) for episode in episodes])
    lasts = np.cumsum(lengths) - 1
    firsts = lasts + 1 - lengths
    ends = done.all(axis=1)
    limits = [_as_dict(episode.info[-1]).get("TimeLimit.truncated") for episode in episodes]
    told = np.array([limit is not None for limit in limits]) & ends[lasts]
    timed_out = np.array([bool(np.any(limit)) for limit in limits])
    rows = Rows(
        obs=obs,
        action=action,
        reward=reward,
        next_obs=next_obs,
        terminated=marks(lasts[told & ~timed_out], steps),
        truncated=marks(lasts[told & timed_out], steps),
        done=ends,
        first=marks(firsts, steps),
        no_next_obs=marks(lasts[[episode.obs[-1] is None for episode in episodes]], steps),
        env=np.repeat([episode.env for episode in episodes], lengths),
        extras={"agent_done": done} if agents > 1 else {},
        infos=[_as_dict(info) for episode in episodes for info in episode.info[1:]],
        reset_infos={int(row): _as_dict(episode.info[0]) for row, episode in zip(firsts, episodes, strict=True)},
        observation_space=_fitting(described.get("observation_space"), obs, agents, "observation", reading),
        action_space=_fitting(space, action, agents, "action", reading),
    )
    return record(rows, reading)


def _final(episode: _Episode, reading: Reading) -> Any:
    """The final observation in the form of the others: it bypasses the vector env, which stacks and casts them."""

    def conform(model: Any, final: Any) -> Any:
        model, final = np.asarray(model), np.asarray(final)
        if final.size != model.size:
            raise FormatError(f"a final 'obs' has the shape {final.shape}, where {model.shape} is expected")
        cast = final.astype(model.dtype)
        if final.dtype != model.dtype and not np.array_equal(cast, final):
            reading.note(f"final observations were rounded from {final.dtype} to {model.dtype}, like all the others")
        return cast.reshape(model.shape)

    return episode.obs[0] if episode.obs[-1] is None else map_leaves(conform, episode.obs[0], episode.obs[-1])


def _fitting(space: Any, data: Tree, agents: int, name: str, reading: Reading) -> Space[Any] | None:
    """One agent's recorded space, for all agents, if it can hold the data without loss."""
    if not isinstance(space, Space):
        return None
    space = batch_space(space, agents) if agents > 1 else space
    if _fits(space, data):
        return space  # type: ignore[no-any-return]
    reading.note(f"the recorded {name} space does not fit the data, and was replaced by one that does")
    return None


def _fits(space: Space[Any], data: Tree) -> bool:
    if isinstance(space, spaces.Dict):
        return isinstance(data, dict) and set(data) == set(space.spaces) and all(_fits(space[k], data[k]) for k in data)
    if isinstance(space, spaces.Tuple):
        return isinstance(data, tuple) and len(data) == len(space) and all(map(_fits, space.spaces, data))
    return (
        isinstance(data, np.ndarray)
        and data.shape[1:] == space.shape
        and np.can_cast(data.dtype, np.dtype(space.dtype))
    )
