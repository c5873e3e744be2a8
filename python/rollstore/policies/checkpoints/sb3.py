"""A Stable-Baselines3 network as a policy, from a zip or from memory."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import Space, spaces

from rollstore.errors import FormatError
from rollstore.extras import require
from rollstore.policies.base import Context
from rollstore.policies.checkpoints.actions import scale
from rollstore.policies.checkpoints.saved_policy import SavedPolicy
from rollstore.policies.checkpoints.sb3_zip import SavedModel
from rollstore.policies.checkpoints.vecnormalize import Statistics, find_statistics, normalize, was_normalized
from rollstore.storage.folder import local_path


class SB3Policy(SavedPolicy):
    """A Stable-Baselines3 network behind its statistics. It acts as `predict` does, with gSDE as in training.

    Args:
        normalizers: Frozen statistics, or a function of the observations.
        sde_period: With gSDE, the steps after which an env's noise is drawn again. Below 1, that is each episode.
        is_live: The network is the user's, so it is left as it is, and its own actions are no extra.
    """

    _needs_numpy = True

    def __init__(
        self, name: str, network: Any, normalizers: Any, sde_period: int = -1, *, is_live: bool = False
    ) -> None:
        self.name = name
        self._network, self._normalizers, self._sde_period, self._is_live = network, normalizers, sde_period, is_live
        self._space = network.action_space
        self._parts = list(network.modules())
        self._needs_action_mask = "action_masks" in inspect.signature(network.predict).parameters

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
        """An LSTM's two states, each of shape (n, layers, size); with gSDE, each env's noise and its age."""
        state: dict[str, Any] = {}
        if hasattr(self._network, "lstm_hidden_state_shape"):
            layers, _, size = self._network.lstm_hidden_state_shape
            state["lstm"] = tuple(np.zeros((n, layers, size), np.float32) for _ in range(2))
        if (actor := self._sde_actor()) is None:
            return state.get("lstm")
        shape = actor.action_dist.get_std(actor.log_std).shape
        return state | {"noise": np.zeros((n, *shape), np.float32), "age": np.zeros(n, np.int64)}

    def _sde_actor(self) -> Any:
        actor = getattr(self._network, "actor", self._network)
        return actor if getattr(actor, "use_sde", False) else None

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, Any, dict[str, Any]]:
        """The env's actions, and the network's own as ``policy_action``."""
        obs = normalize(self._normalizers, obs)
        network, options = self._network, {"action_masks": context.action_mask} if self._needs_action_mask else {}
        with ExitStack() as changes:
            # predict() leaves the network in eval mode, and its parts need not all have been in one mode.
            changes.callback(_set_training, [part for part in self._parts if part.training])
            if isinstance(self._space, spaces.Box):
                # predict() scales or clips to this space. These bounds make it do neither.
                limit = 1.0 if network.squash_output else np.inf
                changes.enter_context(_replaced(network, action_space=_box(limit, self._space.shape)))
            if isinstance(state, dict):
                actor, state = self._sde_actor(), self._with_fresh_noise(state, context)
                noise = torch.as_tensor(state["noise"]).to(actor.log_std) * actor.action_dist.get_std(actor.log_std)
                changes.enter_context(
                    _replaced(actor.action_dist, exploration_matrices=noise, exploration_mat=noise[0])
                )
            lstm = state.get("lstm") if isinstance(state, dict) else state
            own, lstm = network.predict(obs, _swap(lstm), deterministic=context.deterministic, **options)
        state = state | ({"lstm": _swap(lstm)} if lstm else {}) if isinstance(state, dict) else _swap(lstm)
        if not isinstance(self._space, spaces.Box):
            action = own
        elif network.squash_output:
            action = scale(own, self._space)
        else:
            action = np.clip(own, self._space.low, self._space.high)
        return action, state, {} if self._is_live else {"policy_action": own}

    def _with_fresh_noise(self, state: dict[str, Any], context: Context) -> dict[str, Any]:
        age, noise = state["age"], state["noise"].copy()
        due = (age % self._sde_period if self._sde_period > 0 else age) == 0
        noise[due] = context.rng.standard_normal(noise[due].shape)
        return state | {"noise": noise, "age": age + 1}


def _set_training(parts: list[torch.nn.Module]) -> None:
    for part in parts:
        vars(part)["training"] = True


@cache
def _box(limit: float, shape: tuple[int, ...]) -> spaces.Box:
    return spaces.Box(-limit, limit, shape)


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: vars(owner).get(name) for name in values}
    try:
        vars(owner).update(values)
        yield
    finally:
        vars(owner).update(before)


def from_live(model: Any) -> SB3Policy:
    """The policy of an algorithm in memory, behind its env's VecNormalize; or that network by itself."""
    if isinstance(model, torch.nn.Module):
        return SB3Policy(type(model).__name__, model, {}, is_live=True)
    env = model.get_vec_normalize_env()
    if env is not None:
        return SB3Policy(type(model).__name__, model.policy, env.normalize_obs, model.sde_sample_freq, is_live=True)
    is_off_policy = hasattr(model, "buffer_size")
    if was_normalized(model._last_obs, model._last_original_obs, model.observation_space, is_off_policy=is_off_policy):
        raise ValueError(
            f"policy: this {type(model).__name__} was trained under VecNormalize, and was loaded without it. Load it "
            "with env=VecNormalize.load(...). If it needs no statistics, or the env applies them, pass model.policy"
        )
    return SB3Policy(type(model).__name__, model.policy, {}, model.sde_sample_freq, is_live=True)


def load_sb3(file: Path, vecnormalize: str | os.PathLike[str] | Literal[False] | None, trust: bool) -> SB3Policy:
    """The policy in a zip, whichever algorithm trained it."""
    if not (vecnormalize is None or vecnormalize is False or isinstance(vecnormalize, str | os.PathLike)):
        raise TypeError(f"vecnormalize: expected a path, False or None, got {vecnormalize!r:.80}")
    require("stable_baselines3", "sb3")
    model = SavedModel(file, trust)
    network = model.network()
    statistics = None
    if vecnormalize is None:
        statistics = find_statistics(model, network.observation_space)
    elif vecnormalize is not False:
        statistics = Statistics(local_path(vecnormalize))
    if statistics is not None and _layout(statistics.space) != _layout(network.observation_space):
        raise FormatError(
            f"{statistics.path} has statistics for {statistics.space}, but the model takes "
            f"{network.observation_space}. Pass rs.policies.load another file as vecnormalize=, or False"
        )
    normalizers = {} if statistics is None else statistics.normalizers
    return SB3Policy(file.name, network, normalizers, model.entries.get("sde_sample_freq", -1))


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
