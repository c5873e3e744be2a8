"""DI-engine's own policy class as a `Policy`, so that its defaults, actions and rows are DI-engine's."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from rollstore.arrays import to_numpy
from rollstore.compat.ding.installed import easy_dict, refused_on_failure
from rollstore.compat.ding.stock_policy import policy_type
from rollstore.nested import map_leaves
from rollstore.policies import Context, Policy
from rollstore.policies.checkpoints.ding import activation_of, weights_of
from rollstore.policies.checkpoints.ding.config import Config

Row = dict[str, Any]

# These networks evaluate text from their config, or load the files that it names.
_RUNNING_MODELS = ("ding.model.template.diffusion", "ding.model.template.language_transformer")


class OwnPolicy(Policy):
    """Calls the policy's collect or eval mode, which keeps any recurrent state itself.

    The loop's state is only a flag for each env: whether its episode has just started.
    """

    def __init__(
        self, config: Config, model: torch.nn.Module | None, checkpoint: Mapping[str, Any], *, collecting: bool
    ) -> None:
        self.name = str(config.get("policy.type"))
        self._config, self._collecting = config, collecting
        self._outputs: dict[int, Any] = {}
        self._settings = _settings(config)
        self._settings.cuda = model is not None and any(weight.is_cuda for weight in model.parameters())
        self._settings.multi_gpu = False
        self._keywords = {}
        # Discrete BC needs an epsilon, though its config has none.
        is_discrete_bc = policy_type(config) == "bc" and not self._settings.continuous
        if collecting and ("eps" in self._settings.other or is_discrete_bc):
            self._keywords["eps"] = 0.0
        if "model" not in checkpoint:
            checkpoint = {"model": weights_of(checkpoint, "the checkpoint")}
        with self._refused_on_failure():
            policy = _created(self._settings, model, ["collect", "eval"] if collecting else ["eval"])
            self._mode = policy.collect_mode if collecting else policy.eval_mode
            try:
                self._mode.load_state_dict(checkpoint)
            except AttributeError:  # PG's modes have no network of their own to load into.
                policy._model.load_state_dict(checkpoint["model"])
            self._mode.reset()

    def bind(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        self._action_shape: Any = action_space.shape

    def initial_state(self, n: int) -> Any:
        return np.ones(n, np.bool_)

    def act(self, obs: Any, state: Any, context: Context) -> tuple[Any, Any, None]:
        envs = context.envs.tolist()
        with self._refused_on_failure():
            if self._outputs and state.any():  # Before the first step, GTrXL has no memory to reset.
                self._mode.reset(context.envs[state].tolist())
            data = {env: _observation(obs, row) for row, env in enumerate(envs)}
            if not self._collecting or self._settings.collect.collector.get("transform_obs"):
                data = import_module("ding.torch_utils").to_tensor(data, dtype=torch.float32)
            self._outputs = self._mode.forward(data, **self._keywords)
            action = np.stack([np.reshape(to_numpy(self._outputs[env]["action"]), self._action_shape) for env in envs])
        return action, np.zeros_like(state), None

    def transitions(self, fields: Mapping[str, Any], infos: Sequence[Mapping[str, Any]]) -> Iterator[Row]:
        """The policy's row for each env of the step that it has just taken. The arguments are `on_step`'s."""
        timestep = import_module("ding.envs").BaseEnvTimestep
        takes_env = "env_id" in inspect.signature(self._mode.process_transition).parameters
        for row, env in enumerate(fields["env"].tolist()):
            done = bool(fields["terminated"][row] or fields["truncated"][row])
            reward = np.array(fields["reward"][row], np.float32, ndmin=1)
            step = timestep(_observation(fields["next_obs"], row), reward, done, infos[row])
            keywords = {"env_id": env} if takes_env else {}
            with self._refused_on_failure():
                transition = self._mode.process_transition(
                    _observation(fields["obs"], row), self._outputs[env], step, **keywords
                )
            transition["collect_iter"] = 0
            yield transition

    def as_tensors(self, transitions: list[Row]) -> list[Row]:
        """One env's consecutive rows, as DI-engine's files hold them."""
        collectors = import_module("ding.worker.collector.base_serial_collector")
        return collectors.to_tensor_transitions(transitions)  # type: ignore[no-any-return]

    def train_samples(self, transitions: list[Row]) -> list[Row]:
        """What the policy learns from: n-step rows, rows with advantages, or sequences."""
        with self._refused_on_failure():
            samples = list(self._mode.get_train_sample(self.as_tensors(transitions)))
        if samples and isinstance(samples[-1].get("value_gamma"), float):
            # DI-engine discounts an episode's last n rows by one step too few.
            gamma = self._settings.get("discount_factor", 0.99)
            for sample in samples[-samples[-1]["reward"].shape[-1] :]:
                sample["value_gamma"] *= gamma
        return samples

    def steps_for(self, samples: int) -> float:
        """How many steps of an unfinished episode give that many samples with whole windows. It may be infinite."""
        if self._mode.get_attribute("n_sample") is None or self._settings.traj_len_inf:
            return np.inf
        with self._refused_on_failure():
            unroll_len = self._mode.get_attribute("unroll_len")
        return float((samples + 1) * unroll_len + self._settings.get("nstep", 1))

    def _refused_on_failure(self) -> contextlib.AbstractContextManager[None]:
        return refused_on_failure(self._config, f"{self.name!r} policy")


def _settings(config: Config) -> Any:
    """The config's policy section over the defaults of its class, as DI-engine's `compile_config` merges them."""
    given = easy_dict(config.section("policy"))
    if "activation" in given.get("model", {}):
        given.model.activation = activation_of(config)
    if not config.trusted:
        given.pop("import_names", None)
        given.get("model", {}).pop("import_names", None)
    merge = import_module("ding.utils").deep_merge_dicts
    template = import_module("ding.config.config").policy_config_template
    with refused_on_failure(config, f"{given.type!r} policy"):
        kind = import_module("ding.policy").get_policy_cls(given)
        settings = easy_dict(merge(merge(template, kind.default_config()), given))
        runs_config = not config.trusted and _model_module(kind, settings) in _RUNNING_MODELS
    if "unroll_len" in settings:
        settings.collect.unroll_len = settings.unroll_len
    if runs_config:
        raise ValueError(f"{config.name}: the network of this {given.type!r} policy runs its config: pass trust=True")
    return settings


def _created(settings: Any, model: torch.nn.Module | None, modes: list[str]) -> Any:
    """The policy with these modes, and with its learn mode if that can be made: PPO's and others' depend on it."""
    create = import_module("ding.policy").create_policy
    try:
        return create(copy.deepcopy(settings), model=copy.deepcopy(model), enable_field=["learn", *modes])
    except Exception:  # The config or the network lacks what only learning needs.
        return create(copy.deepcopy(settings), model=copy.deepcopy(model), enable_field=modes)


def _model_module(kind: Any, settings: Any) -> str | None:
    """The module of the network that the policy class would make."""
    name = settings.model.get("type")
    if name is None:
        policy = object.__new__(kind)
        policy._cfg = settings
        with contextlib.suppress(NotImplementedError):  # The class has no network of its own.
            name, modules = policy.default_model()
            import_module("ding.utils").import_module(modules)
    models = import_module("ding.utils").MODEL_REGISTRY
    return models[name].__module__ if name in models else None


def _observation(batch: Any, row: int) -> Any:
    """One env's observation. Like DI-engine's envs, it has float32 for float64."""

    def take(leaf: Any) -> Any:
        return np.array(leaf[row], np.float32 if leaf.dtype == np.float64 else None)

    return map_leaves(take, batch)
