"""Stable-Baselines3's zips and their VecNormalize statistics, read through that package."""

from __future__ import annotations

import os
import pickle
import re
import warnings
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space, spaces

from rollstore.errors import FormatError
from rollstore.extras import require
from rollstore.policies.base import Context, Policy
from rollstore.policies.checkpoints.actions import scale
from rollstore.policies.checkpoints.normalizer import Normalizer

Normalizers = Normalizer | dict[str, Normalizer]

# Only training needs these, and as pickled functions they load only in the Python that wrote them.
_SCHEDULES = ("learning_rate", "lr_schedule", "clip_range", "clip_range_vf", "exploration_schedule")


class SB3Policy(Policy):
    """A Stable-Baselines3 policy network behind its frozen statistics."""

    def __init__(self, name: str, network: Any, normalizers: Normalizers) -> None:
        self.name = name
        self._network = network
        self._normalizers = normalizers
        self._space = network.action_space
        if isinstance(self._space, spaces.Box):
            # predict() scales or clips to this space. These bounds make it do neither.
            limit = 1.0 if network.squash_output else np.inf
            network.action_space = spaces.Box(-limit, limit, self._space.shape)

    def bind(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Check the env's spaces against those of the training."""
        if _layout(observation_space) != _layout(self._network.observation_space):
            raise ValueError(
                f"{self.name} was trained on observations in {self._network.observation_space}, "
                f"but the env has {observation_space}. Wrap the env as it was in training"
            )
        if _layout(action_space) != _layout(self._space):
            raise ValueError(f"{self.name} was trained on actions in {self._space}, but the env has {action_space}")

    def initial_state(self, n: int) -> Any:
        """A recurrent policy's hidden and cell states, each of shape (n, layers, size)."""
        if not hasattr(self._network, "lstm_hidden_state_shape"):
            return None
        layers, _, size = self._network.lstm_hidden_state_shape
        return tuple(np.zeros((n, layers, size), np.float32) for _ in range(2))

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, Any, dict[str, Any]]:
        """The env's actions, and the network's own as ``policy_action``."""
        if isinstance(self._normalizers, Normalizer):
            obs = self._normalizers(obs)
        elif self._normalizers:
            obs = {**obs, **{key: apply(obs[key]) for key, apply in self._normalizers.items()}}
        own, state = self._network.predict(obs, _swap(state), deterministic=context.deterministic)
        if not isinstance(self._space, spaces.Box):
            action = own
        elif self._network.squash_output:
            action = scale(own, self._space)
        else:
            action = np.clip(own, self._space.low, self._space.high)
        return action, _swap(state), {"policy_action": own}


def load_sb3(file: Path, vecnormalize: str | os.PathLike[str] | Literal[False] | None) -> SB3Policy:
    """The policy in a zip, whichever algorithm trained it."""
    require("stable_baselines3", "sb3")
    from stable_baselines3.common.save_util import load_from_zip_file

    warnings.warn(
        f"Stable-Baselines3 unpickles {file} and its VecNormalize statistics, which can run any "
        "code in them. Load only files that you trust",
        stacklevel=3,
    )
    # The algorithm's own load() would also reseed the global generators and build a replay buffer.
    try:
        saved, weights, _ = load_from_zip_file(file, custom_objects=dict.fromkeys(_SCHEDULES, 0.0), device="cpu")
        data = saved or {}
        options = dict(data["policy_kwargs"])
        if data.get("use_sde"):
            options["use_sde"] = True
        with torch.random.fork_rng(devices=[]):
            network = data["policy_class"](data["observation_space"], data["action_space"], lambda _: 0.0, **options)
        network.load_state_dict(weights["policy"])
    except Exception as error:  # Unpickling can raise anything.
        raise FormatError(f"Stable-Baselines3 cannot read {file}: {error!r}") from error
    statistics = _find_statistics(file, data) if vecnormalize is None else vecnormalize
    normalizers = _read_statistics(Path(statistics), network) if statistics else {}
    return SB3Policy(f"{file.absolute().parent.name}/{file.name}", network, normalizers)


def _find_statistics(file: Path, data: dict[str, Any]) -> Path | None:
    """The VecNormalize file of this model, by the names that users, the callback and the zoo give."""
    # An on-policy algorithm that has trained keeps raw observations only under VecNormalize.
    can_tell = "gae_lambda" in data and data.get("_last_obs") is not None
    if can_tell and data.get("_last_original_obs") is None:
        return None
    own = re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1.pkl", file.stem, count=1)
    if (file.parent / own).is_file():
        return file.parent / own
    nearby = [*file.parent.glob("*.pkl"), *file.parent.glob("*/vecnormalize.pkl")]
    nearby = [
        path
        for path in sorted(nearby)
        if re.search("vec.?norm", path.name, re.IGNORECASE)
        and (path.parent == file.parent or (path.parent / "config.yml").is_file() or path.parent.name == file.stem)
    ]
    general = [path for path in nearby if re.fullmatch(r"vec_?normalize", path.stem, re.IGNORECASE)]
    if len(general) == 1:
        return general[0]
    if nearby or can_tell:
        reason = "was trained under VecNormalize" if can_tell else "may need VecNormalize statistics"
        found = f"could be any of {[path.name for path in nearby]}" if nearby else "is not beside it"
        raise FileNotFoundError(
            f"{file} {reason}, and their file {found}. Pass its path as vecnormalize=, or False "
            "if observations were not normalised"
        )
    return None


def _read_statistics(path: Path, network: Any) -> Normalizers:
    from stable_baselines3.common.vec_env import VecNormalize

    content = path.read_bytes()
    try:
        saved = pickle.loads(content)
    except Exception as error:  # Unpickling can raise anything.
        raise FormatError(f"cannot read VecNormalize statistics from {path}: {error!r}") from error
    if not isinstance(saved, VecNormalize):
        raise FormatError(f"{path}: expected a VecNormalize, got {type(saved).__name__}")
    if _layout(saved.observation_space) != _layout(network.observation_space):
        raise FormatError(
            f"{path} has statistics for {saved.observation_space}, but the model takes {network.observation_space}"
        )
    if not saved.norm_obs:
        return {}

    def freeze(moments: Any) -> Normalizer:
        return Normalizer(moments.mean, np.sqrt(moments.var + saved.epsilon), saved.clip_obs)

    if isinstance(saved.obs_rms, dict):
        return {key: freeze(moments) for key, moments in saved.obs_rms.items()}
    return freeze(saved.obs_rms)


def _layout(space: Space[Any]) -> object:
    """What a network needs two spaces to share. It transposes images as it needs them."""
    if isinstance(space, spaces.Dict):
        return {key: _layout(part) for key, part in space.items()}
    if isinstance(space, spaces.Box):
        return sorted(space.shape) if len(space.shape) == 3 else space.shape
    return space


def _swap(state: Any) -> Any:
    """Between rollstore's (env, layer, size) and torch's (layer, env, size)."""
    return state and tuple(np.ascontiguousarray(part.swapaxes(0, 1)) for part in state)
