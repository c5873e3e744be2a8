"""DI-engine's DQN network, rebuilt from the names and shapes of its weights."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rollstore.errors import FormatError

_CONV_STRIDES = (4, 2, 1)


def is_dqn(weights: Mapping[str, object]) -> bool:
    """Whether a state dict has the encoder and head of DI-engine's DQN."""
    encoder = "encoder.init.weight" in weights or "encoder.mid.weight" in weights
    return encoder and any(re.match(r"head\.(pred\.0\.)?[AQ]\.1\.0\.weight", key) for key in weights)


class QNetwork(nn.Module):
    """Gives ``{"logit": Q}``, with a list of Q tensors if the action has several parts."""

    def __init__(self, weights: Mapping[str, Tensor], activation: nn.Module, name: str) -> None:
        super().__init__()
        parts = _Parts(weights, activation)
        try:
            self.encoder = parts.encoder()
            self.several = bool(parts.numbered("head.pred"))
            self.heads = nn.ModuleList(map(parts.head, parts.numbered("head.pred") or ["head"]))
        except (KeyError, ValueError, RuntimeError) as error:
            raise FormatError(f"{name} is not DI-engine's stock DQN ({error}): pass its network as model=") from error
        if parts.unused:
            raise FormatError(
                f"{name} has weights that DI-engine's stock DQN does not "
                f"({', '.join(sorted(parts.unused)[:3])}): pass its network as model="
            )

    def forward(self, obs: Tensor) -> dict[str, Tensor | list[Tensor]]:
        """The Q values of a batch."""
        hidden = self.encoder(obs)
        values = [head(hidden) for head in self.heads]
        return {"logit": values if self.several else values[0]}


class _Dueling(nn.Module):
    def __init__(self, advantage: nn.Module, value: nn.Module) -> None:
        super().__init__()
        self.advantage, self.value = advantage, value

    def forward(self, hidden: Tensor) -> Tensor:
        advantage = self.advantage(hidden)
        q: Tensor = advantage - advantage.mean(dim=-1, keepdim=True) + self.value(hidden)
        return q


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = input + super().forward(input)
        return output


class _Parts:
    """Makes layers from saved weights and notes which are left.

    Activations and dropout have no weights but take up numbers in a ``Sequential``, so layers are
    taken in order of their numbers, whatever the gaps.
    """

    def __init__(self, weights: Mapping[str, Tensor], activation: nn.Module) -> None:
        self.weights, self.activation = weights, activation
        self.unused = set(weights)

    def numbered(self, prefix: str) -> list[str]:
        matches = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", key) for key in self.weights)
        return [f"{prefix}.{i}" for i in sorted({int(match[1]) for match in matches if match})]

    def encoder(self) -> nn.Module:
        if "encoder.init.weight" in self.weights:
            first = self.linear("encoder.init")
            return nn.Sequential(first, self.activation, *self.hidden("encoder.main"))
        names, layers = self.numbered("encoder.main"), []
        for name, stride in zip(names[:3], _CONV_STRIDES, strict=True):
            layers += [self.conv(name, stride=stride), self.activation]
        for name in names[3:]:
            first, second = self.conv_block(f"{name}.conv1"), self.conv_block(f"{name}.conv2")
            layers += [_Residual(first, self.activation, second), self.activation]
        return nn.Sequential(*layers, nn.Flatten(), self.linear("encoder.mid"))

    def head(self, prefix: str) -> nn.Module:
        if f"{prefix}.A.1.0.weight" in self.weights:
            return _Dueling(self.branch(f"{prefix}.A"), self.branch(f"{prefix}.V"))
        return self.branch(f"{prefix}.Q")

    def branch(self, prefix: str) -> nn.Module:
        return nn.Sequential(*self.hidden(f"{prefix}.0"), self.linear(f"{prefix}.1.0"))

    def hidden(self, prefix: str) -> list[nn.Module]:
        layers: list[nn.Module] = []
        for name in self.numbered(prefix):
            if self.weights[f"{name}.weight"].ndim == 1:  # Between a layer and its activation.
                layers.insert(-1, self.norm(name, nn.BatchNorm1d))
            else:
                layers += [self.linear(name), self.activation]
        return layers

    def linear(self, name: str) -> nn.Module:
        outputs, inputs = self.weights[f"{name}.weight"].shape
        return self.fill(name, nn.Linear(inputs, outputs, device="meta"))

    def conv(self, name: str, *, stride: int = 1, padding: int = 0) -> nn.Module:
        outputs, inputs, size, _ = self.weights[f"{name}.weight"].shape
        return self.fill(name, nn.Conv2d(inputs, outputs, size, stride, padding, device="meta"))

    def conv_block(self, prefix: str) -> nn.Module:
        first, *norms = self.numbered(prefix)
        layers = [self.norm(name, nn.BatchNorm2d) for name in norms]
        return nn.Sequential(self.conv(first, padding=1), *layers)

    def norm(self, name: str, batch_norm: type[nn.BatchNorm1d | nn.BatchNorm2d]) -> nn.Module:
        kind = batch_norm if f"{name}.running_mean" in self.weights else nn.LayerNorm
        return self.fill(name, kind(len(self.weights[f"{name}.weight"]), device="meta"))

    def fill(self, name: str, layer: nn.Module) -> nn.Module:
        # Layers start on the meta device, where making one draws nothing from torch's generator.
        keys = {key: f"{name}.{key}" for key in layer.state_dict()}
        layer.to_empty(device=torch.device("cpu"))
        layer.load_state_dict({key: self.weights[saved] for key, saved in keys.items()})
        self.unused -= set(keys.values())
        return layer
