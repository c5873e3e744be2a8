"""The network that DI-engine itself makes for a config, where DI-engine is installed."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

import torch

from rollstore.policies.checkpoints.ding.config import Config


def default_model(config: Config) -> torch.nn.Module:
    kind = config.get("policy.type")
    if importlib.util.find_spec("ding") is None:
        raise ValueError(
            f"only DQN checkpoints load without DI-engine: install it, or pass the network of this {kind!r} policy "
            "as model="
        )
    models, policies, tools = (importlib.import_module(f"ding.{name}") for name in ("model", "policy", "utils"))
    settings: Any = importlib.import_module("easydict").EasyDict
    # The config's own import_names are left out: reading it runs nothing that it names.
    try:
        policy = object.__new__(policies.get_policy_cls(settings(type=kind)))
        own = {"model": config.section("policy.model"), "multi_agent": config.flag("policy.multi_agent")}
        policy._cfg = settings(tools.deep_merge_dicts(policy.default_config(), own))
        model = policy._cfg.model
        model.type, model.import_names = (model.type, []) if "type" in model else policy.default_model()
        with torch.random.fork_rng(devices=[]):
            network: torch.nn.Module = models.create_model(model)
    except (AssertionError, AttributeError, KeyError, TypeError) as error:
        raise ValueError(
            f"DI-engine makes no network for {kind!r} from {config.name} ({error!r}): pass model="
        ) from error
    return network
