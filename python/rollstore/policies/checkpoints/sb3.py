"""Stable-Baselines3's zips and their VecNormalize statistics, read through that package."""

from __future__ import annotations

import inspect
import os
import pickle
import re
import warnings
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
from rollstore.policies.base import Context, Policy
from rollstore.policies.checkpoints.actions import scale
from rollstore.policies.checkpoints.normalizer import Normalizer

Normalizers = Normalizer | dict[str, Normalizer]

# Only training needs these, and as pickled functions they load only in the Python that wrote them.
_SCHEDULES = (
    "learning_rate",
    "lr_schedule",
    "clip_range",
    "clip_range_vf",
    "exploration_schedule",
    "delta_std",
    "delta_std_schedule",
)


class SB3Policy(Policy):
    """A Stable-Baselines3 network behind its statistics. It acts as `predict` does, and explores as training does.

    Args:
        normalizers: Frozen statistics, or a function of the observations.
        sde_period: With gSDE, the steps after which an env's noise is drawn again. Below 1, that is each episode.
        is_live: The network is the user's, so it is left as it is, and its own actions are no extra.
    """

    _needs_numpy = True

    _sde_period, _is_live = -1, False

    def __init__(
        self, name: str, network: Any, normalizers: Any, sde_period: int = -1, *, is_live: bool = False
    ) -> None:
        self.name = name
        self._network, self._normalizers, self._sde_period, self._is_live = network, normalizers, sde_period, is_live
        self._space = network.action_space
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
        if callable(self._normalizers):
            obs = self._normalizers(obs)
        elif self._normalizers:
            obs = {**obs, **{key: apply(obs[key]) for key, apply in self._normalizers.items()}}
        network, options = self._network, {"action_masks": context.action_mask} if self._needs_action_mask else {}
        with ExitStack() as changes:
            changes.callback(network.set_training_mode, network.training)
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
    normalize = {} if env is None else env.normalize_obs
    return SB3Policy(type(model).__name__, model.policy, normalize, model.sde_sample_freq, is_live=True)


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
        if not any(kind.__name__ == "ARSPolicy" for kind in data["policy_class"].__mro__):  # It has no optimizer.
            options["lr_schedule"] = lambda _: 0.0
        with torch.random.fork_rng(devices=[]):
            network = data["policy_class"](data["observation_space"], data["action_space"], **options)
        network.load_state_dict(weights["policy"])
    except Exception as error:  # Unpickling can raise anything.
        raise FormatError(f"Stable-Baselines3 cannot read {file}: {error!r}") from error
    statistics = _find_statistics(file, data) if vecnormalize is None else vecnormalize
    normalizers = _read_statistics(Path(statistics), network) if statistics else {}
    return SB3Policy(
        f"{file.absolute().parent.name}/{file.name}", network, normalizers, data.get("sde_sample_freq", -1)
    )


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
