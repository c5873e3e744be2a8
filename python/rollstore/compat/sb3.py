"""A replay buffer for Stable-Baselines3: `SAC(..., replay_buffer_class=rollstore.compat.sb3.ReplayBuffer)`."""

from __future__ import annotations

import mmap
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
import torch
from gymnasium import Space, spaces

from rollstore.arguments import whole_number
from rollstore.errors import NothingToSample
from rollstore.extras import require
from rollstore.nested import map_leaves
from rollstore.sampling.sampler import Sampler
from rollstore.storage import buffer as buffers
from rollstore.storage.scratch import scratch_folder
from rollstore.storage.spaces import widest_space

if TYPE_CHECKING:
    from stable_baselines3.common import buffers as sb3
else:
    sb3 = require("stable_baselines3.common.buffers", "sb3")
samples = require("stable_baselines3.common.type_aliases", "sb3")


class ReplayBuffer(sb3.ReplayBuffer):
    """Stable-Baselines3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer` in one, for SAC, TD3 and DQN.

    It works with `VecNormalize`, `save_replay_buffer` and `load_replay_buffer`. The algorithm passes the arguments up
    to `optimize_memory_usage`; give the others in `replay_buffer_kwargs`.

    Args:
        buffer_size: The number of observations. An episode of T steps takes T + 1.
        observation_space: One env's observation space.
        action_space: One env's action space.
        device: The torch device of the samples.
        n_envs: The number of envs.
        optimize_memory_usage: Has no effect: each observation is always stored once.
        handle_timeout_termination: Treat an end with `TimeLimit.truncated` in its info as a truncation, which is
            bootstrapped.
        n_steps: Rewards are discounted sums over up to this many steps. Above 1 it needs Stable-Baselines3 2.7 or
            later.
        gamma: The discount of those sums, which `n_steps` above 1 needs. Give it the algorithm's, which is not passed
            to a buffer.
        compress: Store large observations, such as images, with lossless LZ4.

    Attributes:
        buffer: The `rollstore.ReplayBuffer` that holds the steps, for `rs.save` or a sampler of your own.
    """

    _sampled_with: tuple[int, float | None] | None = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: Space[Any],
        action_space: Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float | None = None,
        compress: bool = False,
    ) -> None:
        sb3.BaseBuffer.__init__(self, max(buffer_size // n_envs, 2), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage, self.handle_timeout_termination = False, handle_timeout_termination
        self.n_steps, self.gamma = whole_number("n_steps", n_steps, least=1), gamma
        self._discount()
        # With `optimize_memory_usage`, the algorithm writes here to end an episode. That shows in its next `obs`.
        self.dones: Any = {}
        parts = observation_space.spaces if isinstance(observation_space, spaces.Dict) else None
        shapes: Any = self.obs_shape
        stored: Space[Any] = (
            widest_space("obs", shapes, observation_space.dtype)
            if parts is None
            else spaces.Dict([(key, widest_space(key, shapes[key], part.dtype)) for key, part in parts.items()])
        )
        action = widest_space("action", (self.action_dim,), self._maybe_cast_dtype(action_space.dtype))
        # VecNormalize clips each step's reward before they are summed.
        extras = {"step_reward": ((), "float32")} if n_steps > 1 else None
        self.buffer = buffers.ReplayBuffer(
            self.buffer_size * n_envs, stored, action, num_envs=n_envs, extras=extras, compress=compress
        )
        self._samplers: dict[tuple[int, int, str], Sampler] = {}

    def _discount(self) -> float:
        """What each later reward of a sum is multiplied by."""
        if self.n_steps == 1:
            return 1.0
        if "discounts" not in samples.ReplayBufferSamples._fields:
            raise ValueError(
                "n_steps: expected 1, or Stable-Baselines3 2.7 or later, which discounts each sample itself"
            )
        if self.gamma is None:
            raise ValueError(
                f"gamma: n_steps={self.n_steps} needs the algorithm's, which a buffer is not told. Pass "
                f"replay_buffer_kwargs={{'n_steps': {self.n_steps}, 'gamma': ...}}"
            )
        return self.gamma

    def add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Sequence[dict[str, Any]]
    ) -> None:
        """Store a step of each env.

        Args:
            obs: The observations.
            next_obs: The next observations, which at an episode's end are the final ones.
            action: The actions.
            reward: The rewards.
            done: Whether each episode ended.
            infos: Each env's info, of which only `TimeLimit.truncated` is read.
        """

        def stored(values: Any, space: Any) -> Any:
            if isinstance(space, spaces.Dict):
                return {key: stored(values[key], part) for key, part in space.spaces.items()}
            return np.asarray(values, space.dtype).reshape(self.n_envs, *space.shape)

        done, space = np.asarray(done, bool), self.buffer.observation_space
        timeouts = [self.handle_timeout_termination and bool(info.get("TimeLimit.truncated")) for info in infos]
        truncated, reward = done & timeouts, np.asarray(reward, np.float32)
        values = stored(obs, space), stored(action, self.buffer.action_space), reward, stored(next_obs, space)
        extras = dict.fromkeys(self.buffer.extras, reward)
        # A `VecEnv` reports final observations, and the algorithm has put them into `next_obs`.
        self.buffer.add(*values, done & ~truncated, truncated, extras=extras, autoreset="disabled")
        self.pos = (self.pos + 1) % self.buffer_size
        self.full |= self.pos == 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw steps uniformly, and return them as Stable-Baselines3's named tuple.

        Args:
            batch_size: The number of steps.
            env: The `VecNormalize` whose current statistics are applied, if any.
        """
        try:
            batch = self._sampler(batch_size, self.n_steps, env).sample()
        except NothingToSample:  # No env has that many steps yet.
            batch = self._sampler(batch_size, 1, env).sample()
        if env is not None:
            for key in ("obs", "next_obs"):
                batch[key] = self._normalize_obs(batch[key], env)
            rewards = self._normalize_reward(batch.get("step_reward", batch["reward"][:, None]), env)
            batch["reward"] = (rewards @ self._discount() ** np.arange(rewards.shape[1])).astype(np.float32)
            batch = map_leaves(lambda values: torch.as_tensor(values, device=self.device), batch)
        columns = (
            batch["obs"],
            batch["action"],
            batch["next_obs"],
            batch["terminated"][:, None],
            batch["reward"][:, None],
        )
        kind: Any = samples.DictReplayBufferSamples if isinstance(batch["obs"], dict) else samples.ReplayBufferSamples
        return kind(*columns, *([batch["discount"][:, None]] if self.n_steps > 1 else []))

    def _sampler(self, size: int, steps: int, env: Any) -> Sampler:
        """What has to be normalised comes as NumPy arrays."""
        device = None if env is not None else self.device
        gamma = self._discount() if self.n_steps > 1 else None
        if self._sampled_with != (self.n_steps, gamma):  # Either may be annealed.
            self._samplers, self._sampled_with = {}, (self.n_steps, gamma)
        key = size, steps, str(device)
        if key not in self._samplers:
            options: dict[str, Any] = {"fields": ["obs", "action", "reward", "next_obs", "terminated"]}
            if env is not None and steps > 1:
                options["fields"].append("step_reward")
                options |= {"offsets": {"step_reward": range(steps)}, "pad_mode": "zeros"}
            self._samplers[key] = Sampler(
                self.buffer,
                size,
                n_step=steps,
                gamma=gamma,
                dtypes={"terminated": "float32"},
                device=device,
                seed=int(np.random.randint(1 << 31)),  # Which the algorithm's seed has set.
                **options,
            )
        return self._samplers[key]

    def reset(self) -> None:
        """Forget every step."""
        super().reset()
        self.buffer.cut()
        self.buffer.clear()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        with scratch_folder() as folder:
            self.buffer.save(folder / "buffer")
            with (folder / "buffer").open("rb") as file:
                saved = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        steps = pickle.PickleBuffer(saved) if int(protocol) >= 5 else saved[:]
        return object.__new__, (type(self),), vars(self) | {"buffer": steps, "_samplers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with scratch_folder() as folder:
            (folder / "buffer").write_bytes(state["buffer"])
            vars(self).update(state, buffer=buffers.ReplayBuffer.load(folder / "buffer"))
