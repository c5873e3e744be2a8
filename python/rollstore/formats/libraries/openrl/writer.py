"""Writing either layout. Both are one pickled dict, so both are built in memory."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore.formats.steps.outgoing import Outgoing, items
from rollstore.nested import leaves, map_leaves

_KEYS = ("obs", "action", "reward", "done", "info")
# With protocol 5, NumPy 2 names a module that NumPy 1.26 lacks, and OpenRL's users are on NumPy 1.
_PROTOCOL = 4


def write(
    outgoing: Outgoing,
    path: Path,
    *,
    observation_space: Space[Any] | None = None,
    action_space: Space[Any] | None = None,
) -> None:
    """Write the episodes that ended. The spaces are one agent's, and by default are derived from the dataset's."""
    data = outgoing.data
    content: dict[str, Any] = {key: [] for key in (*_KEYS, "episode_lengths", "episode_rewards")}
    cut = 0
    for episode in _episodes(outgoing):
        if episode["end"] == "cut":
            cut += 1
            continue
        _monitor(episode)
        for key in _KEYS:
            content[key].append(episode[key])
        content["episode_lengths"].append(episode["info"][-1]["episode"]["l"])
        content["episode_rewards"].append(episode["info"][-1]["episode"]["r"])
    if cut:
        outgoing.losses.append(f"{cut} cut episodes are left out, since this layout holds only episodes that ended")
    own = [_one_agent(space) if data.reward_shape else space for space in (data.observation_space, data.action_space)]
    content["env_info"] = {
        "agent_num": data.reward_shape[0] if data.reward_shape else 1,
        "observation_space": own[0] if observation_space is None else observation_space,
        "action_space": own[1] if action_space is None else action_space,
    }
    with path.open("wb") as file:
        pickle.dump(content, file, _PROTOCOL)


def write_v1(
    outgoing: Outgoing, path: Path, *, last_obs: Any = None, last_infos: Sequence[dict[str, Any]] | None = None
) -> None:
    """Write vector steps. `last_obs` and `last_infos` are the vector env's newest, for envs that had just reset."""
    episodes = list(_episodes(outgoing))
    by_env = defaultdict(list)
    for episode in episodes:
        by_env[episode["env"]].append(episode)
    lanes = [by_env[env] for env in sorted(by_env)]
    if len({sum(len(episode["reward"]) for episode in lane) for lane in lanes}) > 1:
        lanes = [episodes]
    if last_obs is not None and lanes and len(items(last_obs)) != len(lanes):
        raise ValueError(f"last_obs must have a row for each of {len(lanes)} envs, got {len(items(last_obs))}")

    columns = []
    for position, lane in enumerate(lanes):
        newest = _last_obs(outgoing, lane[-1]) if last_obs is None else items(last_obs)[position]
        columns.append(_lane(lane, newest, {} if last_infos is None else last_infos[position]))
    content: dict[str, Any] = {}
    for key in _KEYS:
        entries = zip(*(column[key] for column in columns), strict=True)
        content[key] = [
            list(entry) if key == "info" else map_leaves(lambda *x: np.stack(x), *entry) for entry in entries
        ]
        if key not in ("obs", "info") and lanes:
            content[key].insert(0, None)
    lengths = [len(episode["reward"]) for episode in episodes if episode["end"] != "cut"]
    content |= {"total_episode": len(lengths), "average_length": float(np.mean(lengths)) if lengths else 0.0}
    with path.open("wb") as file:
        pickle.dump(content, file, _PROTOCOL)


def _lane(episodes: list[dict[str, Any]], last_obs: Any, last_info: dict[str, Any]) -> dict[str, list[Any]]:
    """One env's entries, as an env that resets itself gives them."""
    lane: dict[str, list[Any]] = {key: [] for key in _KEYS}
    final: dict[str, Any] = {}
    for episode in episodes:
        if episode["end"] == "cut" and episode is not episodes[-1]:  # Only a done flag can part it from the next.
            episode["end"], episode["done"][-1][:] = "truncated", True
        if episode["end"] != "cut":
            _monitor(episode)
        for key in ("action", "reward", "done"):
            lane[key] += episode[key]
        lane["obs"] += episode["obs"][:-1]
        lane["info"] += [episode["info"][0] | final, *episode["info"][1:-1]]
        final = {"final_observation": episode["obs"][-1], "final_info": episode["info"][-1]}
    cut = episodes[-1]["end"] == "cut"
    lane["obs"].append(final["final_observation"] if cut else last_obs)
    lane["info"].append(final["final_info"] if cut else last_info | final)
    return lane


def _last_obs(outgoing: Outgoing, episode: dict[str, Any]) -> Any:
    """What follows an env's last episode: as in the file that the data came from, or else the final observation."""
    final = episode["obs"][-1]
    kept = outgoing.origin.get("last_obs", {}).get(str(episode["env"]), {})
    restored = {
        id(model): np.frombuffer(bytes.fromhex(kept[key]), model.dtype).reshape(model.shape)
        for key, model in leaves(final, "obs").items()
        if len(kept.get(key, "")) == 2 * model.nbytes
    }
    return map_leaves(lambda model: restored.get(id(model), model), final)


def _episodes(outgoing: Outgoing) -> Iterator[dict[str, Any]]:
    """Each episode as OpenRL's lists of items with an agent axis, and its `end` and `env`."""
    shape = outgoing.data.reward_shape
    if shape[1:] not in ((), (1,)):
        raise ValueError(f"{outgoing.format!r} needs one reward for each agent, got the shape {shape}")

    def with_agents(values: Any) -> Any:
        if isinstance(values, list):
            raise ValueError(f"{outgoing.format!r} needs observations and actions of numbers, got a Text space")
        return np.array(values) if shape else np.array(values)[:, None]

    def as_action(values: Any) -> Any:
        values = with_agents(values)
        return values[..., None] if values.ndim == 2 else values

    for episode in outgoing.episodes():
        steps = episode.steps
        reward = np.array(steps["reward"]).reshape(episode.length, -1, 1)
        done = np.zeros(reward.shape[:2], bool)
        for name in ("agent_done", "agent_terminated", "agent_truncated"):
            if name in steps and np.size(steps[name]) == done.size:
                done |= np.reshape(steps[name], done.shape).astype(bool)
        done[-1] |= episode.end != "cut"
        yield {
            "obs": items(map_leaves(with_agents, episode.observations())),
            "action": items(map_leaves(as_action, steps["action"])),
            "reward": items(reward),
            "done": items(done),
            "info": episode.infos or [{} for _ in range(episode.length + 1)],
            "end": episode.end,
            "env": episode.env,
        }


def _monitor(episode: dict[str, Any]) -> None:
    """Complete the last info as OpenRL's Monitor and time limit would have."""
    info = episode["info"][-1]
    if episode["end"] == "truncated":
        if not np.any(info.get("TimeLimit.truncated")):
            info["TimeLimit.truncated"] = True
    elif "episode" not in info:
        info.setdefault("TimeLimit.truncated", False)
    summary = {"r": np.round(np.sum(episode["reward"]), 6), "l": len(episode["reward"]), "t": 0.0}
    info["episode"] = summary | (info["episode"] if isinstance(info.get("episode"), dict) else {})


def _one_agent(space: Space[Any]) -> Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict({key: _one_agent(member) for key, member in space.spaces.items()})
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_one_agent(member) for member in space.spaces])
    if isinstance(space, spaces.Box) and space.shape:
        return spaces.Box(space.low[0, ...], space.high[0, ...], dtype=space.low.dtype.type)
    if isinstance(space, spaces.MultiDiscrete):
        widest = space.nvec.max(axis=0)
        return spaces.MultiDiscrete(widest) if widest.size > 1 else spaces.Discrete(widest.item())
    if isinstance(space, spaces.MultiBinary) and len(space.shape) > 1:
        return spaces.MultiBinary(space.shape[1:] if len(space.shape) > 2 else space.shape[1])
    return space
