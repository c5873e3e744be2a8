"""DI-engine's checkpoints, and state dicts that come with their network."""

from __future__ import annotations

import ast
import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from rollstore.errors import FormatError
from rollstore.policies.checkpoints.ding.config import Config, read_config
from rollstore.policies.checkpoints.ding.source import Unread
from rollstore.policies.checkpoints.dqn import QNetwork, is_dqn
from rollstore.policies.checkpoints.network import NetworkPolicy
from rollstore.policies.checkpoints.weights import is_state_dict

_WEIGHT_KEYS = ("model", "state_dict", "model_state_dict")
_ACTIVATIONS = (
    "CELU", "ELU", "GELU", "Hardswish", "Hardtanh", "Identity", "LeakyReLU", "Mish", "ReLU",
    "ReLU6", "SELU", "SiLU", "Sigmoid", "Softplus", "Softsign", "Tanh",
)  # fmt: skip


def load_network(
    file: Path, checkpoint: Mapping[str, Any], model: nn.Module | None, activation: nn.Module | str | None
) -> NetworkPolicy:
    """The policy in a checkpoint file, with its experiment's config if that lies nearby."""
    folder = file.absolute().parent
    folder = folder.parent if folder.name == "ckpt" else folder
    saved = folder / "formatted_total_config.py"
    try:
        config = read_config(saved) if saved.is_file() else Config({}, {})
    except FormatError as error:
        raise FormatError(f"{error}. To load {file.name} without that config, copy it elsewhere") from None
    if activation is not None:
        settings = {**config.get("policy.model", {}), "activation": _named_activation(activation)}
        config = Config({"policy": {"model": settings}}, {}, config.name)
    elif model is None and not saved.is_file() and is_dqn(weights_of(checkpoint, str(file))):
        raise FormatError(
            f"{file} does not show its network's activation, and its experiment's {saved.name} is not beside it. "
            "Put that there, or pass rs.policies.load(path, activation='relu'), if it has DI-engine's default"
        )
    network = build_network(checkpoint, model, config, str(file))
    # A DI-engine env scales actions only if its config says so.
    act_scale = model is not None and config.flag("env.act_scale", default=config.get("env") is None)
    return NetworkPolicy(network, name=f"{folder.name}/{file.name}", act_scale=act_scale)


def _named_activation(activation: nn.Module | str) -> nn.Module:
    if isinstance(activation, nn.Module):
        return activation
    for kind in _ACTIVATIONS:
        if kind.lower() == str(activation).lower():
            module: nn.Module = getattr(nn, kind)()
            return module
    raise ValueError(f"activation: expected a torch.nn.Module or one of {', '.join(_ACTIVATIONS)}, got {activation!r}")


def weights_of(checkpoint: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """The state dict that a checkpoint is, or holds under a usual key."""
    found = (checkpoint[key] for key in _WEIGHT_KEYS if isinstance(checkpoint.get(key), Mapping))
    weights: Mapping[str, Any] = next(found, checkpoint)
    if not is_state_dict(weights):
        raise FormatError(
            f"{name}: expected a state dict, alone or under one of {', '.join(_WEIGHT_KEYS)}, "
            f"got the keys {list(weights)[:8]}"
        )
    return weights


def build_network(checkpoint: Mapping[str, Any], model: nn.Module | None, config: Config, name: str) -> nn.Module:
    """A copy of ``model``, or else the stock DQN, holding the checkpoint's weights."""
    weights = weights_of(checkpoint, name)
    if model is None:
        if not is_dqn(weights):
            raise FormatError(
                f"{name} holds the weights of a network other than DI-engine's DQN "
                f"({', '.join(list(weights)[:3])}, ...): pass that network as model="
            )
        if config.get("policy.model.norm_type") == "IN":  # Which leaves no trace in the weights.
            raise FormatError(f"{name} uses instance normalization: pass its network as model=")
        return QNetwork(weights, activation_of(config), name)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    network = copy.deepcopy(model)
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"the weights of {name} do not fit model=. {error}") from None
    return network


def activation_of(config: Config) -> nn.Module:
    """The config's activation: a module, or the source text of a call such as ``nn.Tanh()``."""
    value = config.get("policy.model.activation", nn.ReLU(), unread=True)
    if isinstance(value, nn.Module):
        return copy.deepcopy(value)
    if isinstance(value, Unread) and isinstance(call := value.node, ast.Call):
        kind = ast.unparse(call.func).rpartition(".")[2]
        if kind in _ACTIVATIONS:
            try:
                options = {str(item.arg): ast.literal_eval(item.value) for item in call.keywords}
                module: nn.Module = getattr(nn, kind)(*map(ast.literal_eval, call.args), **options)
            except (TypeError, ValueError):
                pass
            else:
                return module
    raise FormatError(
        f"{config.name}: expected policy.model.activation to be one of torch's, such as "
        f"nn.Tanh(), got {value!r}. Pass the network as model="
    )
