"""OmniSafe's actors. They run in NumPy, so a worker that holds one never imports torch."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rollstore.errors import FormatError
from rollstore.policies.base import Context
from rollstore.policies.checkpoints.actions import check_bounded, scale
from rollstore.policies.checkpoints.normalizer import Normalizer
from rollstore.policies.checkpoints.saved_policy import SavedPolicy

Array = NDArray[Any]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,  # Cannot overflow, unlike 1 / (1 + exp(-x)).
    "softplus": lambda x: np.logaddexp(x, 0),
    "tanh": np.tanh,
}
# For each actor type: the prefix of its layers, and the tensors that it has besides.
_ACTORS = {
    "gaussian_learning": ("mean", {"log_std"}),
    "gaussian_sac": ("net", {"_log2"}),
    "mlp": ("net", set()),
}


@dataclass(eq=False, repr=False)
class OmniSafePolicy(SavedPolicy):
    """One actor of an OmniSafe run."""

    _needs_numpy = True

    env_id: str
    actor_type: str
    activation: str
    layers: list[tuple[Array, Array]]
    """Each layer's weight, of shape (in, out), and bias."""
    std: Array | None
    """The noise's scale, unless the network gives it."""
    normalizer: Normalizer | None
    _bounds: spaces.Box | None = None

    def bind(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        """Check the env's spaces against the weights, and take its action bounds."""
        bounds = check_bounded(self.name, action_space)
        outputs = len(self.layers[-1][1]) // (2 if self.actor_type == "gaussian_sac" else 1)
        for what, space, size in (
            ("observations", observation_space, self._observation_size()),
            ("actions", action_space, outputs),
        ):
            if space.shape != (size,):
                raise ValueError(
                    f"{self.name} was trained on {self.env_id}: expected {what} of shape "
                    f"({size},), but the env has {space}"
                )
        self._bounds = bounds

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, Any, dict[str, Any]]:
        """The env's actions, and the actor's own as ``policy_action``."""
        bounds = self._bounds or self._training_bounds()
        y = self._forward(np.asarray(obs, dtype=np.float32))
        std = self.std
        if std is None:
            y, log_std = np.split(y, 2, axis=-1)
            std = np.exp(np.clip(log_std, -20, 2))
        if self.actor_type == "mlp":
            y = np.tanh(y)
        if not context.deterministic:
            y = y + std * context.rng.standard_normal(y.shape).astype(np.float32)
        if self.actor_type == "gaussian_sac":
            y = np.tanh(y)
        elif self.actor_type == "mlp":
            y = np.clip(y, -1, 1)
        return scale(y, bounds), state, {"policy_action": y}

    def _observation_size(self) -> int:
        return len(self.layers[0][0])

    def _forward(self, x: Array) -> Array:
        if self.normalizer is not None:
            x = self.normalizer(x)
        return _through(self.layers, self.activation, x)

    def _training_bounds(self) -> spaces.Box:
        """For a caller that steps no env through rollstore: the bounds of the run's own env."""
        if self.env_id in gymnasium.registry:
            with gymnasium.make(self.env_id) as env:
                self.bind(env.observation_space, env.action_space)
        if self._bounds is None:
            raise RuntimeError(
                f"{self.name} needs the env's action bounds, and Gymnasium does not know "
                f"{self.env_id}: call bind(observation_space, action_space) first"
            )
        return self._bounds


@dataclass(eq=False, repr=False)
class VAEPolicy(OmniSafePolicy):
    """The actor of VAE-BC, whose `layers` decode a random latent, and of BCQ, which perturbs the result.

    As in OmniSafe, the latent is random even if the actions are to be deterministic.
    """

    perturbation: list[tuple[Array, Array]] = field(default_factory=list)
    phi: float = 0.0

    def _observation_size(self) -> int:
        return len(self.layers[0][0]) - 2 * len(self.layers[-1][1])

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, Any, dict[str, Any]]:
        """The env's actions, and the actor's own as ``policy_action``."""
        obs = np.asarray(obs, dtype=np.float32)
        latent = context.rng.standard_normal((len(obs), 2 * len(self.layers[-1][1]))).astype(np.float32)
        y = self._forward(np.hstack([obs, latent]))
        if self.perturbation:
            y = y + self.phi * np.tanh(_through(self.perturbation, self.activation, np.hstack([obs, y])))
        return scale(y, self._bounds or self._training_bounds()), state, {"policy_action": y}


def _through(layers: list[tuple[Array, Array]], activation: str, x: Array) -> Array:
    for weight, bias in layers[:-1]:
        x = _ACTIVATIONS[activation](x @ weight + bias)
    y: Array = x @ layers[-1][0] + layers[-1][1]
    return y


def _layers(weights: Mapping[str, Array], prefix: str) -> list[tuple[Array, Array]]:
    names = takewhile(lambda name: f"{name}.weight" in weights, (f"{prefix}.{i}" for i in count(0, 2)))
    return [(weights[f"{name}.weight"].T.copy(), weights[f"{name}.bias"]) for name in names]


def load_offline(file: Path, checkpoint: Mapping[str, Any]) -> OmniSafePolicy:
    """The actor of one of the offline algorithms, which have no normalizer. Its weights show its kind."""
    (key,) = checkpoint  # VAE-BC's is "vae", and the others' "actor".
    config, weights = _Config(file), _arrays(file, checkpoint, key)
    section = "model_cfgs" if "decoder.0.weight" in weights else "model_cfgs.actor"
    env_id, activation = str(config.get("env_id", "")), config.choice(f"{section}.activation", _ACTIVATIONS)
    if "log_std" in weights and (layers := _layers(weights, "mean")):
        policy = OmniSafePolicy(env_id, "gaussian_learning", activation, layers, np.exp(weights["log_std"]), None)
    elif layers := _layers(weights, "decoder") or _layers(weights, "vae.decoder"):
        perturbation, phi = _layers(weights, "perturbation"), float(weights.get("_phi", 0))
        policy = VAEPolicy(env_id, "vae", activation, layers, None, None, None, perturbation, phi)
    else:
        raise FormatError(f"{file}: expected the actor of an OmniSafe algorithm, got {list(weights)[:4]}: pass model=")
    policy.name = f"{config.path.parent.name}/{file.name}"
    return policy


def load_omnisafe(file: Path, checkpoint: Mapping[str, Any]) -> OmniSafePolicy:
    """The actor in ``checkpoint``, as its run's config.json describes it."""
    config = _Config(file)
    actor_type = config.choice("model_cfgs.actor_type", _ACTORS)
    prefix, others = _ACTORS[actor_type]
    weights = _arrays(file, checkpoint, "pi")
    depth = sum(key.endswith(".weight") for key in weights)
    names = [f"{prefix}.{2 * i}" for i in range(max(depth, 1))]
    expected = {f"{name}.{part}" for name in names for part in ("weight", "bias")} | others
    if set(weights) != expected:
        raise FormatError(
            f"{config.path} says that the actor is {actor_type!r}, whose weights are "
            f"{sorted(expected)}, but {file} has {sorted(weights)}"
        )
    layers = _layers(weights, prefix)
    sizes, stated = [len(bias) for _, bias in layers[:-1]], config.get("model_cfgs.actor.hidden_sizes")
    if sizes != stated:
        raise FormatError(f"{config.path} has model_cfgs.actor.hidden_sizes {stated!r}, but {file} has {sizes}")

    std = None
    if actor_type == "gaussian_learning":
        std = np.exp(weights["log_std"])
    elif actor_type == "mlp":
        noise = config.get("algo_cfgs.exploration_noise", 0.1)
        if type(noise) not in (int, float) or not 0 <= noise < math.inf:
            raise config.error("algo_cfgs.exploration_noise", "a number from 0 up")
        std = np.array(noise, dtype=np.float32)
    policy = OmniSafePolicy(
        env_id=str(config.get("env_id", "")),
        actor_type=actor_type,
        activation=config.choice("model_cfgs.actor.activation", _ACTIVATIONS),
        layers=layers,
        std=std,
        normalizer=_normalizer(file, checkpoint, config),
    )
    policy.name = f"{config.path.parent.name}/{file.name}"
    return policy


def _normalizer(file: Path, checkpoint: Mapping[str, Any], config: _Config) -> Normalizer | None:
    normalized = config.get("algo_cfgs.obs_normalize")
    if not isinstance(normalized, int):
        raise config.error("algo_cfgs.obs_normalize", "true or false")
    if bool(normalized) != ("obs_normalizer" in checkpoint):
        raise FormatError(
            f"{config.path} has algo_cfgs.obs_normalize {json.dumps(normalized)}, but {file} "
            f"has {'no' if normalized else 'an'} obs_normalizer"
        )
    if not normalized:
        return None
    saved = _arrays(file, checkpoint, "obs_normalizer")
    if missing := {"_mean", "_std", "_clip", "_count"} - set(saved):
        raise FormatError(f"{file}: obs_normalizer lacks {sorted(missing)}")
    if saved["_count"] <= 1:  # Saved before training, with a standard deviation of 0.
        return None
    return Normalizer(saved["_mean"], saved["_std"], saved["_clip"])


def _arrays(file: Path, checkpoint: Mapping[str, Any], key: str) -> dict[str, Array]:
    from rollstore.policies.checkpoints.weights import is_state_dict

    if not is_state_dict(checkpoint[key]):
        raise FormatError(f"{file}: expected {key!r} to be a state dict")
    return {name: tensor.detach().float().numpy() for name, tensor in checkpoint[key].items()}


class _Config:
    """The config.json of a checkpoint's run."""

    def __init__(self, checkpoint: Path) -> None:
        folder = checkpoint.absolute().parent
        self.path = (folder.parent if folder.name == "torch_save" else folder) / "config.json"
        if not self.path.is_file():
            raise FileNotFoundError(f"{checkpoint} is an OmniSafe checkpoint, which needs its run's {self.path}")
        try:
            self._values = json.loads(self.path.read_bytes())
        except ValueError as error:
            raise FormatError(f"{self.path} is not valid JSON: {error}") from None

    def get(self, key: str, default: object = None) -> Any:
        value = self._values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        if value is None and default is None:
            raise FormatError(f"{self.path} lacks {key}")
        return default if value is None else value

    def choice(self, key: str, choices: Mapping[str, object]) -> str:
        value = self.get(key)
        if not isinstance(value, str) or value not in choices:
            raise self.error(key, f"one of {', '.join(choices)}")
        return value

    def error(self, key: str, expected: str) -> FormatError:
        return FormatError(f"{self.path}: expected {key} to be {expected}, got {self.get(key)!r}")
