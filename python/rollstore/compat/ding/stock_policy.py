"""How DI-engine's common policies act and what their rows span, for programs in which DI-engine does not run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces

from rollstore.policies.checkpoints.ding.config import Config
from rollstore.policies.checkpoints.network import NetworkPolicy


@dataclass(frozen=True)
class _Kind:
    """A policy class's defaults in DI-engine 0.5.3, and how it acts while it collects."""

    nstep: int | None = None  # None if its rows span one step, whatever the config says.
    gamma: float | None = None
    samples: bool = False  # Whether it draws a discrete action from the softmax of its scores.
    alpha: float | None = None  # The softmax's temperature, if the config sets it.
    noise_sigma: float | None = None


_Q_LEARNERS = ("c51", "discrete_cql", "dqn", "dqn_stdim", "fqf", "iqn", "mdqn", "qrdqn")
_SAMPLERS = ("a2c", "discrete_sac", "pg", "ppg", "ppg_offpolicy", "ppo", "ppo_offpolicy", "ppo_pg", "ppo_stdim")
_KINDS: dict[str | None, _Kind] = {
    None: _Kind(nstep=1),
    **dict.fromkeys(_Q_LEARNERS, _Kind(nstep=1, gamma=0.97)),
    **dict.fromkeys(_SAMPLERS, _Kind(samples=True)),
    **dict.fromkeys(("cql", "edac", "sac", "sqil_sac"), _Kind()),
    **dict.fromkeys(("ddpg", "td3"), _Kind(noise_sigma=0.1)),
    "dqfd": _Kind(nstep=10, gamma=0.99),
    "rainbow": _Kind(nstep=3, gamma=0.99),
    "sql": _Kind(nstep=1, gamma=0.97, samples=True, alpha=0.1),
}
# These take their best action when evaluated, but collect in ways of their own.
_EVALUATED_ONLY = ("acer", "bc", "d4pg", "impala", "sqn")


def policy_type(config: Config) -> str | None:
    """The config's `policy.type`, without the suffix that DI-engine's training pipelines add."""
    name = config.get("policy.type")
    if name is None:
        return None
    return str(name).removesuffix("_command")


def check_known(config: Config, *, collecting: bool) -> None:
    """Refuse a policy whose actions or rows only DI-engine's own class can give."""
    name = policy_type(config)
    if name in _EVALUATED_ONLY and not collecting:
        return
    if name not in _KINDS or (collecting and config.flag("policy.nstep_return")):
        raise ValueError(
            f"{config.name}: this {name!r} policy runs only as DI-engine's own class, like all recurrent and custom "
            "ones. Install DI-engine; a model= must then give DI-engine's dict of outputs"
        )


def n_step_options(config: Config) -> dict[str, Any]:
    """The `n_step` and `gamma` of the policy's rows, as `export` takes them."""
    for key in ("policy.unroll_len", "policy.collect.unroll_len"):
        if config.count(key, 1) != 1:
            raise config.error(key, "1 (install DI-engine, or draw sequences with rs.Sampler's sequence_length)")
    kind = _KINDS[policy_type(config)]
    if kind.nstep is None or config.count("policy.nstep", kind.nstep) == 1:
        return {"n_step": 1}
    return {
        "n_step": config.count("policy.nstep", kind.nstep),
        "gamma": config.fraction("policy.discount_factor", kind.gamma),
    }


class ExploringPolicy(NetworkPolicy):
    """A network that explores as its policy class does. As in DI-engine, it leaves scaling to the env."""

    def __init__(self, network: torch.nn.Module, config: Config, name: str) -> None:
        super().__init__(network, name=name, act_scale=False)
        kind = _KINDS.get(policy_type(config), _Kind())
        self._samples = kind.samples
        self._temperature = 1.0
        if kind.alpha is not None:
            self._temperature = config.number("policy.learn.alpha", kind.alpha)
        self._sigma = None
        if kind.noise_sigma is not None:
            self._sigma = config.number("policy.collect.noise_sigma", kind.noise_sigma)

    def _forward(self, obs: Any) -> Any:
        output = super()._forward(obs)
        if self._samples and isinstance(self._space, spaces.Discrete | spaces.MultiDiscrete):
            return self._sampled(output)
        if self._sigma is None:
            return output
        if isinstance(output, Mapping) and "action" in output:
            noisy = output["action"] + self._sigma * torch.randn_like(output["action"])
            return {"action": noisy.clamp(-1, 1)}
        if isinstance(output, torch.Tensor):  # It is the env's action, whose bounds need not be 1.
            return output + self._sigma * torch.randn_like(output)
        return output

    def _sampled(self, output: Any) -> Any:
        scores = output.get("logit") if isinstance(output, Mapping) else output
        if isinstance(scores, list | tuple):
            return torch.stack([self._sampled(part) for part in scores], dim=-1)
        if isinstance(scores, torch.Tensor) and scores.is_floating_point():
            return torch.distributions.Categorical(logits=scores / self._temperature).sample()
        return output
