"""Turns DI-engine's episodic pickles into flat ones of n-step transitions.

This works on the rows themselves, so that keys such as `logit` come through unchanged.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rollstore import unpickling
from rollstore.arguments import whole_number
from rollstore.compat.ding.files import write_pickle
from rollstore.errors import FormatError
from rollstore.notices import Notice
from rollstore.storage.folder import local_path

PathLike = str | os.PathLike[str]
Episode = Sequence[Mapping[str, Any]]


def episode_to_transitions(data_path: PathLike, expert_data_path: PathLike, nstep: int, gamma: float = 0.99) -> None:
    """Join a file's episodes into one list of n-step transitions.

    With `nstep > 1`, a row's `reward` is the vector of the m ≤ nstep rewards left in its episode, padded with zeros,
    its `next_obs` and `done` are those of the last of these steps, and its `value_gamma` is `gamma ** m`.

    Args:
        data_path: A pickle of episodes, as `collect_episodic_demo_data` writes.
        expert_data_path: The pickle to write.
        nstep: The number of steps that a transition spans.
        gamma: The discount.
    """
    _write(_read(data_path), expert_data_path, nstep, gamma)


def episode_to_transitions_filter(
    data_path: PathLike, expert_data_path: PathLike, nstep: int, min_episode_return: float, gamma: float = 0.99
) -> None:
    """Like `episode_to_transitions`, for the episodes with a high enough return.

    Args:
        data_path: A pickle of episodes, as `collect_episodic_demo_data` writes.
        expert_data_path: The pickle to write.
        nstep: The number of steps that a transition spans.
        min_episode_return: An episode is kept if its undiscounted return is at least this.
        gamma: The discount.
    """
    episodes = _read(data_path)
    # In the rewards' own dtype, as DI-engine has it, so that a return equal to the threshold is kept.
    returns = [torch.stack([torch.as_tensor(row["reward"]) for row in episode]).sum() for episode in episodes]
    kept = [episode for episode, total in zip(episodes, returns, strict=True) if total >= min_episode_return]
    if not kept:
        best = f"; the best has {float(max(map(float, returns))):g}" if returns else ""
        Notice.NO_EPISODE_KEPT.warn(f"no episode has a return of {min_episode_return}, so the output is empty{best}")
    _write(kept, expert_data_path, nstep, gamma)


def _read(path: PathLike) -> list[Episode]:
    data = unpickling.load(local_path(path), tensors="torch")
    if not isinstance(data, list | tuple) or not all(isinstance(episode, Sequence) for episode in data):
        flat = isinstance(data, list) and isinstance(data[0], Mapping)
        got = "a flat list of transitions" if flat else "something else"
        raise FormatError(f"{path}: expected a list of episodes, as collect_episodic_demo_data writes, got {got}")
    for number, episode in enumerate(data):
        for row in episode:
            missing = [key for key in ("obs", "action", "reward", "done") if not _has(row, key)]
            if missing:
                raise FormatError(f"{path}: a transition of episode {number} lacks {', '.join(missing)}")
            if "value_gamma" in row or torch.as_tensor(row["reward"]).numel() != 1:
                raise FormatError(f"{path}: expected one-step transitions, but episode {number} is already n-step")
    return [episode for episode in data if episode]


def _has(row: object, key: str) -> bool:
    return isinstance(row, Mapping) and key in row


def _n_step(episode: Episode, n: int, gamma: float) -> list[dict[str, Any]]:
    if n == 1:
        return [dict(row) for row in episode]
    rewards = torch.cat([torch.as_tensor(row["reward"]).reshape(1) for row in episode])
    rewards = torch.nn.functional.pad(rewards, (0, n - 1))
    rows = []
    for t, row in enumerate(episode):
        m = min(n, len(episode) - t)
        last = episode[t + m - 1]
        reward = rewards[t : t + n].clone()  # A view would be pickled with all of its storage.
        rows.append({**row, "reward": reward, "done": last["done"], "value_gamma": gamma**m})
        if "next_obs" in last:  # Recurrent and Monte Carlo policies store none.
            rows[-1]["next_obs"] = last["next_obs"]
    return rows


def _write(episodes: list[Episode], path: PathLike, nstep: int, gamma: float) -> None:
    nstep = whole_number("nstep", nstep, least=1)
    if not 0 <= gamma <= 1:
        raise ValueError(f"gamma: expected a number from 0 to 1, got {gamma!r}")
    rows = [row for episode in episodes for row in _n_step(episode, nstep, float(gamma))]
    write_pickle(rows, local_path(path))
