"""DI-engine's entry points that run a policy."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rollstore.arguments import flag, whole_number
from rollstore.collection.collecting import collect
from rollstore.collection.evaluation import evaluate
from rollstore.compat.ding import own_demos, stock_policy
from rollstore.compat.ding.envs import DingEnv, opened_envs
from rollstore.compat.ding.files import write_hdf5, write_pickle
from rollstore.compat.ding.installed import is_installed, seeded_globals
from rollstore.compat.ding.own_policy import OwnPolicy
from rollstore.formats import export
from rollstore.nested import map_leaves
from rollstore.policies import Policy
from rollstore.policies.checkpoints.ding import build_network
from rollstore.policies.checkpoints.ding.config import Config, read_config
from rollstore.policies.checkpoints.locate import locate
from rollstore.policies.checkpoints.network import NetworkPolicy
from rollstore.policies.checkpoints.weights import read_checkpoint
from rollstore.policies.modules import Forward
from rollstore.storage.folder import local_path
from rollstore.storage.scratch import scratch_folder

PathLike = str | os.PathLike[str]
InputConfig = PathLike | Sequence[Mapping[str, Any]]

_LOAD_PATHS = ("policy.load_path", "policy.learn.learner.load_path")


class _Agent(NamedTuple):
    """What the caller gave to make a policy of."""

    config: Config
    model: torch.nn.Module | None
    checkpoint: Mapping[str, Any]
    name: str


def eval(
    input_cfg: InputConfig,
    seed: int = 0,
    env_setting: Sequence[Any] | None = None,
    model: torch.nn.Module | None = None,
    state_dict: Mapping[str, Any] | None = None,
    load_path: PathLike | None = None,
    replay_path: PathLike | None = None,
    *,
    trust: bool = False,
) -> float:
    """Return the policy's mean return over the config's ``n_evaluator_episode`` episodes, each with its own seed.

    Args:
        input_cfg: A config file's path, or the pair ``(main_config, create_config)``.
        seed: Determines the episodes' seeds.
        env_setting: ``[env_fn, collector_cfgs, evaluator_cfgs]``, for envs other than the config's.
        model: The network. DQN's needs none, and where DI-engine is installed, neither does any other that it makes.
        state_dict: A loaded checkpoint.
        load_path: A checkpoint's path, used if there is no `state_dict`. By default it is the config's.
        replay_path: A folder for a video of each episode. By default it is the config's.
        trust: Let a config file and a checkpoint run their code.
    """
    config = _config(input_cfg, trust)
    agent = _agent(config, model, state_dict, load_path, "load_path", "policy.learn.learner.load_path", trust)
    episodes = config.count("env.n_evaluator_episode", config.count("policy.eval.evaluator.n_episode", 4))
    video = config.get("env.replay_path") if replay_path is None else replay_path
    scores: dict[int, float] = {}

    def note_scores(fields: Mapping[str, Any], infos: Sequence[Mapping[str, Any]]) -> None:
        # An env that clips or shapes its rewards reports the true return itself.
        for row in np.flatnonzero(fields["terminated"] | fields["truncated"]).tolist():
            if "eval_episode_return" in infos[row]:
                scores[int(fields["episode_id"][row])] = float(np.mean(infos[row]["eval_episode_return"]))

    with seeded_globals(seed), opened_envs(config, env_setting, "evaluator", video=video or None) as envs:
        video = None if isinstance(envs[0], DingEnv) else video or None  # DI-engine's own envs film themselves.
        stats = evaluate(
            envs,
            _policy(agent, envs[0], collecting=False),
            episodes=episodes,
            video=video,
            seed=seed,
            deterministic=config.flag("policy.deterministic_eval", default=True),
            clip_actions=False,
            on_step=note_scores,
        )
    returns = zip(stats.episodes["id"].tolist(), stats.episodes["return"].tolist(), strict=True)
    mean = float(np.mean([scores.get(episode, total) for episode, total in returns]))
    print(f"Mean return over {episodes} episodes: {mean}")
    return mean


def collect_demo_data(
    input_cfg: InputConfig,
    seed: int,
    collect_count: int,
    expert_data_path: PathLike | None = None,
    env_setting: Sequence[Any] | None = None,
    model: torch.nn.Module | None = None,
    state_dict: Mapping[str, Any] | None = None,
    state_dict_path: PathLike | None = None,
    *,
    trust: bool = False,
) -> None:
    """Write a flat list of the policy's train samples, such as n-step transitions, episode after episode.

    Args:
        input_cfg: A config file's path, or the pair `(main_config, create_config)`.
        seed: Determines the episodes' seeds.
        collect_count: The exact number of samples.
        expert_data_path: The file to write. By default the config's `policy.collect.save_path`. If
            `policy.collect.data_type` is "hdf5", the name loses ".pkl" and gains "_demos.hdf5".
        env_setting: `[env_fn, collector_cfgs, evaluator_cfgs]`, for envs other than the config's.
        model: The network, as in `eval`.
        state_dict: A loaded checkpoint.
        state_dict_path: A checkpoint's path, used if there is no `state_dict`. By default it is the config's.
        trust: Let a config file and a checkpoint run their code.
    """
    config, count = _config(input_cfg, trust), whole_number("collect_count", collect_count, least=1)
    path = expert_data_path or config.get("policy.collect.save_path")
    if not path:
        raise ValueError("expected expert_data_path, or policy.collect.save_path in the config, got neither")
    if _is_hdf5(config):
        path = os.fspath(path).replace(".pkl", "") + "_demos.hdf5"
    path = _output_file(path)
    agent = _agent(
        config, model, state_dict, state_dict_path, "state_dict_path", "policy.collect.state_dict_path", trust
    )
    with seeded_globals(seed), opened_envs(config, env_setting, "collector") as envs:
        policy = _policy(agent, envs[0], collecting=True)
        if isinstance(policy, OwnPolicy):
            write = write_hdf5 if _is_hdf5(config) else write_pickle
            write(own_demos.collect_samples(envs, policy, count, seed), path)
            return
        options = {"format": "ding", **stock_policy.n_step_options(config)}
        if _is_hdf5(config):
            options = {"format": "ding-hdf5", "n_step": options["n_step"]}
        _export_steps(envs, policy, path, {"steps": count, "seed": seed}, options)


def collect_episodic_demo_data(
    input_cfg: InputConfig,
    seed: int,
    collect_count: int,
    expert_data_path: PathLike,
    env_setting: Sequence[Any] | None = None,
    model: torch.nn.Module | None = None,
    state_dict: Mapping[str, Any] | None = None,
    state_dict_path: PathLike | None = None,
    *,
    trust: bool = False,
) -> None:
    """Write a list of whole episodes of one-step transitions.

    With `policy.collect.collector.get_train_sample`, it is one flat list of train samples instead.

    Args:
        input_cfg: A config file's path, or the pair `(main_config, create_config)`.
        seed: Determines the episodes' seeds.
        collect_count: The exact number of episodes.
        expert_data_path: The pickle to write.
        env_setting: `[env_fn, collector_cfgs, evaluator_cfgs]`, for envs other than the config's.
        model: The network, as in `eval`.
        state_dict: A loaded checkpoint.
        state_dict_path: A checkpoint's path, used if there is no `state_dict`. By default it is the config's.
        trust: Let a config file and a checkpoint run their code.
    """
    config, count = _config(input_cfg, trust), whole_number("collect_count", collect_count, least=1)
    if _is_hdf5(config):
        raise config.error("policy.collect.data_type", "'naive' (DI-engine's HDF5 layout cannot hold episodes)")
    if config.flag("policy.collect.collector.reward_shaping"):
        raise config.error("policy.collect.collector.reward_shaping", "False (shape the rewards in the env's step)")
    by_default = config.flag("collector.get_train_sample", default=stock_policy.policy_type(config) == "pg")
    flat = config.flag("policy.collect.collector.get_train_sample", default=by_default)
    path = _output_file(expert_data_path)
    agent = _agent(
        config, model, state_dict, state_dict_path, "state_dict_path", "policy.collect.state_dict_path", trust
    )
    with seeded_globals(seed), opened_envs(config, env_setting, "collector") as envs:
        policy = _policy(agent, envs[0], collecting=True)
        if isinstance(policy, OwnPolicy):
            episodes = own_demos.collect_episodes(envs, policy, count, seed)
            if flat:
                write_pickle([sample for episode in episodes for sample in policy.train_samples(episode)], path)
            else:
                write_pickle([policy.as_tensors(episode) for episode in episodes], path)
            return
        options = stock_policy.n_step_options(config) if flat else {"episodic": True}
        _export_steps(envs, policy, path, {"episodes": count, "seed": seed}, {"format": "ding", **options})


def _output_file(given: PathLike) -> Path:
    path = local_path(given)
    if path.is_dir():
        raise IsADirectoryError(f"expert_data_path: expected a file's name, got the folder {path}")
    return path


def _export_steps(
    envs: list[Any], policy: Policy, path: Path, rollout: dict[str, Any], options: dict[str, Any]
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(path.parent) as scratch:
        data = collect(envs, policy, Path(scratch, "steps"), clip_actions=False, **rollout)
        export(data, path, overwrite=True, progress=False, **options)


def _config(input_cfg: InputConfig, trust: bool) -> Config:
    trust = flag("trust", trust)
    if isinstance(input_cfg, str | os.PathLike):
        return read_config(local_path(input_cfg), trust=trust)
    match input_cfg:
        case [Mapping() as main, Mapping() as create]:
            return Config(main, create, trusted=True)  # The program made these itself.
    raise TypeError(
        f"input_cfg: expected a config file's path or (main_config, create_config), got {type(input_cfg).__name__}"
    )


def _agent(
    config: Config,
    model: torch.nn.Module | None,
    state_dict: Mapping[str, Any] | None,
    path: PathLike | None,
    argument: str,
    setting: str,
    trust: bool,
) -> _Agent:
    if not isinstance(model, torch.nn.Module | None):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    if state_dict is not None:
        return _Agent(config, model, state_dict, "state_dict")
    for key in (setting, *_LOAD_PATHS):
        path = path or config.get(key)
    if not path:
        raise ValueError(f"expected the weights as state_dict=, {argument}= or the config's {setting}, got none")
    file = locate(local_path(path))
    return _Agent(config, model, read_checkpoint(file, trust=trust), file.name)


def _policy(agent: _Agent, env: Any, *, collecting: bool) -> Policy:
    """DI-engine's own policy wherever that can run, and otherwise one that acts like it."""
    config, model, checkpoint, name = agent
    if is_installed() and _suits_own_policy(agent, env):
        return OwnPolicy(config, model, checkpoint, collecting=collecting)
    stock_policy.check_known(config, collecting=collecting)
    kind = stock_policy.policy_type(config)
    if model is None and kind not in ("dqn", None):
        raise ValueError(
            f"only DQN checkpoints load without DI-engine: install it, or pass the network of this {kind!r} policy "
            "as model="
        )
    network = build_network(checkpoint, model, config, name)
    if collecting or not config.flag("policy.deterministic_eval", default=True):
        return stock_policy.ExploringPolicy(network, config, name)
    return NetworkPolicy(network, name=name, act_scale=False)  # As in DI-engine, it is the env that scales.


def _suits_own_policy(agent: _Agent, env: Any) -> bool:
    """DI-engine needs the policy's type, and either the network's sizes or a network that gives a dict."""
    kind = stock_policy.policy_type(agent.config)
    if kind is None:
        return False
    if agent.model is None:
        return kind != "dqn" or agent.config.get("policy.model.obs_shape") is not None
    probe = copy.deepcopy(agent.model).eval()
    obs = map_leaves(lambda leaf: np.asarray(leaf)[None], env.observation_space.sample())
    try:
        with torch.no_grad():
            return isinstance(Forward(probe, probe).call(obs), Mapping)
    except Exception:  # It takes a mode or a dict, as DI-engine's actors and recurrent networks do.
        return True


def _is_hdf5(config: Config) -> bool:
    data_type = config.get("policy.collect.data_type", "naive")
    if data_type not in ("naive", "hdf5"):
        raise config.error("policy.collect.data_type", "'naive' or 'hdf5'")
    return bool(data_type == "hdf5")
