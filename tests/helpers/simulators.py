"""Stand-ins for simulators that need a GPU, and for their wrappers. Each behaves as the release named beside it.

Env e sees [e, episode, time]. Its episodes take 2 + e % 3 steps. Even envs terminate, and odd ones time out.
"""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

STATE, PUSH = spaces.Box(-np.inf, np.inf, (3,)), spaces.Box(-1, 1, (2,))


class Clocks(gym.Env):
    render_mode = "rgb_array"

    def __init__(self, num_envs, device, space):
        self.num_envs, self.device = num_envs, device
        self.single_observation_space, self.single_action_space = space, PUSH
        self.observation_space, self.action_space = batch_space(space, num_envs), batch_space(PUSH, num_envs)
        self.numbers = torch.arange(num_envs, device=device)
        self.episode, self.time = torch.zeros_like(self.numbers), torch.zeros_like(self.numbers)

    def state(self):
        return torch.stack([self.numbers, self.episode, self.time], dim=1).float()

    def tick(self):
        self.time = self.time + 1
        done = self.time == 2 + self.numbers % 3
        return self.time.float(), done & (self.numbers % 2 == 0), done & (self.numbers % 2 == 1)

    def restart(self, flags):
        self.episode, self.time = self.episode + flags, self.time * ~flags

    def flags_of(self, numbers):
        if numbers is None or isinstance(numbers, slice):
            return self.numbers >= 0
        return (self.numbers[:, None] == torch.as_tensor(numbers)).any(dim=1)


class Isaac(Clocks):
    """Isaac Lab 3.0's `ManagerBasedRLEnv`, and with `auto_reset=False` mjlab 1.6's."""

    __module__ = "isaaclab.envs.manager_based_rl_env"

    def __init__(self, num_envs=4, device="cpu", *, camera=False, noise=0.0, **config):
        groups = {"policy": STATE} | ({"camera": spaces.Box(-np.inf, np.inf, (32, 32, 3))} if camera else {})
        super().__init__(num_envs, device, spaces.Dict(groups))
        self.cfg = SimpleNamespace(**{"compute_final_obs": True, "auto_reset": True} | config)
        self.noise, self.extras, self.seeds = noise, {}, []

    def seed(self, seed):
        self.seeds.append(seed)

    def observe(self):
        groups = {"policy": self.state() + self.noise * torch.rand(self.num_envs, 3, device=self.device)}
        if "camera" in self.single_observation_space.spaces:
            groups["camera"] = (50 * self.time).byte()[:, None, None, None].expand(-1, 32, 32, 3)
        return groups

    def reset(self, env_ids=slice(None), *, seed=None, options=None):
        if seed is not None:
            self.seed(seed)
        self.restart(self.flags_of(env_ids))
        return self.observe(), self.extras

    def step(self, action):
        reward, self.reset_terminated, self.reset_time_outs = self.tick()
        self.reset_buf = self.reset_terminated | self.reset_time_outs
        self.reset_time_outs = self.reset_time_outs | (self.reset_buf & (self.numbers == 2))  # Env 2 does both.
        if self.cfg.auto_reset:
            if self.cfg.compute_final_obs:
                self.extras["final_obs"] = self.observe()
            self.restart(self.reset_buf)
        return self.observe(), reward, self.reset_terminated, self.reset_time_outs, self.extras

    def render(self):
        """One picture of the whole scene, as before 3.0."""
        return np.zeros((32, 32, 3), np.uint8)


class Around:
    def __init__(self, env):
        self.env, self.unwrapped, self.num_envs, self.seed = env, env.unwrapped, env.num_envs, env.seed


def from_package(module):
    def move(kind):
        kind.__module__ = kind.step.__module__ = module
        return kind

    return move


@from_package("isaaclab_rl.rsl_rl")
class ForRslRl(Around):
    def get_observations(self):
        return self.unwrapped.observe()

    def reset(self):
        return self.env.reset()

    def step(self, action):
        obs, reward, terminated, truncated, extras = self.env.step(action)
        return obs, reward, (terminated | truncated).long(), extras | {"time_outs": truncated}


@from_package("isaaclab_rl.rl_games")
class ForRlGames(Around):
    rlg_num_states, _obs_groups = 0, ("policy",)
    observation_space, action_space = spaces.Box(-3, 3, (3,)), PUSH

    def _process_obs(self, groups):
        return {"obs": groups["policy"].clamp(-3, 3)}

    def reset(self):
        return self._process_obs(self.env.reset()[0])

    def step(self, action):
        obs, reward, terminated, truncated, extras = self.env.step(action)
        return self._process_obs(obs), reward, terminated | truncated, extras | {"time_outs": truncated}


@from_package("skrl.envs.wrappers.torch.isaaclab_envs")
class ForSkrl:
    observation_space, action_space = STATE, PUSH

    def __init__(self, env):
        self._env, self._reset_once, self._seed = env, True, 42

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "_env"), name)

    def reset(self):
        if self._reset_once:
            groups, self._info = self._env.reset(seed=self._seed)
            self._obs, self._reset_once, self._seed = groups["policy"], False, None
        return self._obs, self._info

    def step(self, action):
        groups, *columns, self._info = self._env.step(action)
        self._obs = groups["policy"]
        return self._obs, *(column.view(-1, 1) for column in columns), self._info


class Mani(Clocks):
    """ManiSkill 3.0's `BaseEnv`, which never resets itself."""

    __module__ = "mani_skill.envs.sapien_env"

    def __init__(self, num_envs=4, device="cpu"):
        super().__init__(num_envs, device, STATE)
        if num_envs == 1:
            self.action_space = PUSH

    def reset(self, seed=None, options=None):
        self.restart(self.flags_of((options or {}).get("env_idx")))
        return self.state(), {"elapsed_steps": self.time}

    def step(self, action):
        results = self.tick()
        return self.state(), *results, {"elapsed_steps": self.time, "reached": self.time > 1}

    def render(self):
        return (50 * self.time).byte()[:, None, None, None].expand(-1, 32, 32, 3)


@from_package("mani_skill.vector.wrappers.gymnasium")
class ManiVector:
    def __init__(self, env, auto_reset=True):
        self._env, self.unwrapped, self.num_envs, self.auto_reset = env, env.unwrapped, env.num_envs, auto_reset
        self.single_observation_space, self.single_action_space = STATE, PUSH
        self.metadata, self.reset, self.render = {"autoreset_mode": "SameStep"}, env.reset, env.render

    def step(self, action):
        obs, reward, terminated, truncated, info = self._env.step(action)
        done = terminated | truncated
        if self.auto_reset and done.any():
            final = {"final_observation": obs, "final_info": info}
            obs, info = self.reset(options={"env_idx": self.unwrapped.numbers[done]})
            info |= final | dict.fromkeys(["_final_observation", "_final_info", "_elapsed_steps"], done)
        return obs, reward, terminated, truncated, info


class OneOfABatch(gym.Wrapper):
    """ManiSkill's `CPUGymWrapper`."""

    def __init__(self, env):
        super().__init__(env)
        self.observation_space, self.action_space = STATE, PUSH

    def reset(self, **keywords):
        return self.env.reset(**keywords)[0][0].numpy(), {}

    def step(self, action):
        return *(column[0].numpy() for column in self.env.step(action)[:4]), {}


class Sb3Like:
    observation_space, action_space = STATE, PUSH

    def env_method(self, name):
        raise NotImplementedError

    def as_sb3(self, obs, reward, terminated, truncated, final):
        done = (terminated | truncated).numpy()
        infos = [{"TimeLimit.truncated": flag} for flag in truncated & ~terminated]
        for lane in done.nonzero()[0]:
            infos[lane]["terminal_observation"] = final[lane]
        return obs, reward.numpy(), done, infos


@from_package("isaaclab_rl.sb3")
class IsaacForSb3(Sb3Like, Around):
    def reset(self):
        return self.env.reset()[0]["policy"].numpy()

    def step(self, action):
        groups, *results, extras = self.env.step(action)
        return self.as_sb3(groups["policy"].numpy(), *results, extras.get("final_obs", groups)["policy"].numpy())


@from_package("mani_skill.vector.wrappers.sb3")
class ManiForSb3(Sb3Like):
    """Its final observations are views of the array that it then writes the first ones into."""

    def __init__(self, env):
        self._env, self.num_envs = env, env.num_envs

    def reset(self):
        return self._env.reset()[0].numpy()

    def step(self, action):
        obs, *results, _ = self._env.step(action)
        obs, reward, done, infos = self.as_sb3(obs.numpy(), *results, obs.numpy())
        obs[done] = self._env.reset(options={"env_idx": done.nonzero()[0]})[0].numpy()[done]
        return obs, reward, done, infos


@from_package("pufferlib.vector")
class Puffer:
    """PufferLib 3.0's `Serial` around emulated envs, which it resets in the step after their last."""

    single_observation_space, single_action_space = STATE, PUSH
    driver_env = SimpleNamespace(emulated={"observation_dtype": np.float32})

    def __init__(self, agents_per_game=1):
        self.num_agents, self.clocks, self.seeds = 4, Clocks(4, "cpu", STATE), []
        self.agents_per_game = agents_per_game

    def reset(self, seed=42):
        self.seeds.append(seed)
        self.done = torch.zeros(4, dtype=torch.bool)
        self.clocks.restart(~self.done)
        return self.clocks.state().numpy(), []

    def step(self, action):
        """An agent that has left is terminated at every step, until its game is over."""
        is_over = self.done.view(-1, self.agents_per_game).all(dim=1).repeat_interleave(self.agents_per_game)
        reward, terminated, truncated = self.clocks.tick()
        self.clocks.restart(is_over)
        terminated, truncated = (terminated | self.done) & ~is_over, truncated & ~is_over
        self.done = terminated | truncated
        return self.clocks.state().numpy(), reward.numpy(), terminated.numpy(), truncated.numpy(), []


class BraxForGym:
    """Brax's `GymWrapper` around one env with its `AutoResetWrapper`. Its episodes are those of env 1."""

    __module__ = "brax.envs.wrappers.gym"
    observation_space, action_space = STATE, PUSH

    def reset(self):
        self.time = 0
        return np.zeros(3, np.float32)

    def step(self, action):
        self.time = (self.time + 1) % 3
        done = np.float32(self.time == 0)
        return np.full(3, self.time, np.float32), 1.0, done, {"truncation": done, "first_obs": np.zeros(3)}
