"""DI-engine's entry points that run a policy."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollstore.arguments import whole_number
from rollstore.collection import collect, evaluate
from rollstore.compat.ding.envs import DingEnv, opened_envs
from rollstore.formats import export
from rollstore.policies.checkpoints.ding import build_network
from rollstore.policies.checkpoints.ding.config import Config, read_config
from rollstore.policies.checkpoints.ding.default_model import default_model
from rollstore.policies.checkpoints.locate import locate
from rollstore.policies.checkpoints.network import NetworkPolicy
from rollstore.policies.checkpoints.weights import read_checkpoint
from rollstore.storage.scratch import scratch_folder

PathLike = str | os.PathLike[str]
InputConfig = PathLike | Sequence[Mapping[str, Any]]

_LOAD_PATHS = ("policy.load_path", "policy.learn.learner.load_path")


def eval(
    input_cfg: InputConfig,
    seed: int = 0,
    env_setting: Sequence[Any] | None = None,
    model: torch.nn.Module | None = None,
    state_dict: Mapping[str, Any] | None = None,
    load_path: PathLike | None = None,
    replay_path: PathLike | None = None,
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
    """
    config = _config(input_cfg)
    policy = _policy(config, model, state_dict, load_path, "load_path", "policy.learn.learner.load_path")
    episodes = config.count("policy.eval.evaluator.n_episode", config.count("env.n_evaluator_episode", 4))
    video = config.get("env.replay_path") if replay_path is None else replay_path
    scores: dict[int, float] = {}

    def note_scores(fields: Mapping[str, Any], infos: Sequence[Mapping[str, Any]]) -> None:
        # An env that clips or shapes its rewards reports the true return itself.
        for row in np.flatnonzero(fields["terminated"] | fields["truncated"]).tolist():
            if "eval_episode_return" in infos[row]:
                scores[int(fields["episode_id"][row])] = float(np.mean(infos[row]["eval_episode_return"]))

    with opened_envs(config, env_setting, "evaluator", video=video or None) as envs:
        video = None if isinstance(envs[0], DingEnv) else video or None  # DI-engine's own envs film themselves.
        stats = evaluate(
            envs, policy, episodes=episodes, video=video, seed=seed, clip_actions=False, on_step=note_scores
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
) -> None:
    """Write a flat list of transitions, episode after episode, with the config's `nstep` and discount.

    Args:
        input_cfg: A config file's path, or the pair `(main_config, create_config)`.
        seed: Determines the episodes' seeds.
        collect_count: The exact number of transitions.
        expert_data_path: The file to write. By default the config's `policy.collect.save_path`. If
            `policy.collect.data_type` is "hdf5", the name loses ".pkl" and gains "_demos.hdf5".
        env_setting: `[env_fn, collector_cfgs, evaluator_cfgs]`, for envs other than the config's.
        model: The network, as in `eval`.
        state_dict: A loaded checkpoint.
        state_dict_path: A checkpoint's path, used if there is no `state_dict`. By default it is the config's.
    """
    config, count = _config(input_cfg), whole_number("collect_count", collect_count, least=1)
    path = expert_data_path or config.get("policy.collect.save_path")
    if not path:
        raise ValueError("expected expert_data_path, or policy.collect.save_path in the config, got neither")
    options = _n_step(config)
    if _is_hdf5(config):
        path = os.fspath(path).replace(".pkl", "") + "_demos.hdf5"
        options = {"format": "ding-hdf5", "n_step": options["n_step"]}
    policy = _policy(config, model, state_dict, state_dict_path, "state_dict_path", "policy.collect.state_dict_path")
    _write_demos(config, env_setting, policy, Path(path), {"steps": count, "seed": seed}, options)


def collect_episodic_demo_data(
    input_cfg: InputConfig,
    seed: int,
    collect_count: int,
    expert_data_path: PathLike,
    env_setting: Sequence[Any] | None = None,
    model: torch.nn.Module | None = None,
    state_dict: Mapping[str, Any] | None = None,
    state_dict_path: PathLike | None = None,
) -> None:
    """Write a list of whole episodes of one-step transitions.

    With `policy.collect.collector.get_train_sample`, it is one flat list of n-step transitions instead.

    Args:
        input_cfg: A config file's path, or the pair `(main_config, create_config)`.
        seed: Determines the episodes' seeds.
        collect_count: The exact number of episodes.
        expert_data_path: The pickle to write.
        env_setting: `[env_fn, collector_cfgs, evaluator_cfgs]`, for envs other than the config's.
        model: The network, as in `eval`.
        state_dict: A loaded checkpoint.
        state_dict_path: A checkpoint's path, used if there is no `state_dict`. By default it is the config's.
    """
    config, count = _config(input_cfg), whole_number("collect_count", collect_count, least=1)
    if _is_hdf5(config):
        raise config.error("policy.collect.data_type", "'naive' (DI-engine's HDF5 layout cannot hold episodes)")
    flat = config.flag("policy.collect.collector.get_train_sample")
    options = _n_step(config) if flat else {"format": "ding", "episodic": True}
    policy = _policy(config, model, state_dict, state_dict_path, "state_dict_path", "policy.collect.state_dict_path")
    _write_demos(config, env_setting, policy, Path(expert_data_path), {"episodes": count, "seed": seed}, options)


def _write_demos(
    config: Config,
    env_setting: Sequence[Any] | None,
    policy: NetworkPolicy,
    path: Path,
    rollout: dict[str, Any],
    options: dict[str, Any],
) -> None:
    path = path.expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"expert_data_path: expected a file's name, got the folder {path}")
    with opened_envs(config, env_setting, "collector") as envs:
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(path.parent) as scratch:
            data = collect(envs, policy, Path(scratch, "steps"), clip_actions=False, **rollout)
            export(data, path, overwrite=True, progress=False, **options)


def _config(input_cfg: InputConfig) -> Config:
    if isinstance(input_cfg, str | os.PathLike):
        return read_config(Path(input_cfg).expanduser())
    match input_cfg:
        case [Mapping() as main, Mapping() as create]:
            return Config(main, create)
    raise TypeError(
        f"input_cfg: expected a config file's path or (main_config, create_config), got {type(input_cfg).__name__}"
    )


def _policy(
    config: Config,
    model: torch.nn.Module | None,
    state_dict: Mapping[str, Any] | None,
    path: PathLike | None,
    argument: str,
    setting: str,
) -> NetworkPolicy:
    kind = config.get("policy.type", "dqn")
    if model is None and kind not in ("dqn", "dqn_command"):
        model = default_model(config)
    name = "state_dict"
    if state_dict is None:
        if not (path := path or next(filter(None, map(config.get, (setting, *_LOAD_PATHS))), None)):
            raise ValueError(f"expected the weights as state_dict=, {argument}= or the config's {setting}, got none")
        file = locate(Path(path).expanduser())
        name, state_dict = file.name, read_checkpoint(file)
    # As in DI-engine, it is the env that scales an action, so the data holds the policy's own.
    return NetworkPolicy(build_network(state_dict, model, config, name), name=name, act_scale=False)


def _n_step(config: Config) -> dict[str, Any]:
    if config.count("policy.collect.unroll_len", 1) != 1:
        raise config.error("policy.collect.unroll_len", "1 (draw sequences with rs.Sampler's sequence_length)")
    gamma = config.fraction("policy.discount_factor", 0.97)  # DQN's default
    return {"format": "ding", "n_step": config.count("policy.nstep", 1), "gamma": gamma}


def _is_hdf5(config: Config) -> bool:
    data_type = config.get("policy.collect.data_type", "naive")
    if data_type not in ("naive", "hdf5"):
        raise config.error("policy.collect.data_type", "'naive' or 'hdf5'")
    return bool(data_type == "hdf5")
