"""A stand-in for Isaac Lab, which needs Isaac Sim. It follows the interface that `ManagerBasedRLEnv` documents."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

WIDE = spaces.Box(-np.inf, np.inf, (3,), np.float32)


class Lab(gym.Env):
    """Env e sees [e, episode, time], and its episodes take 2 + e % 3 steps. Even envs terminate, and odd ones time out.

    It takes only tensors, resets within the step, and returns the same tensors and the same dict of extras each time.

    Args:
        final: How it gives final observations: "batched", as with `compute_final_obs`; with a "mask", or as a "list",
            both without those of env 0; or None.
    """

    def __init__(self, num_envs=6, device="cpu", final="batched", groups=dict, declares=True):
        self.num_envs, self.device, self.final, self.groups = num_envs, device, final, groups
        self.metadata = {"autoreset_mode": "SameStep"} if declares else {}
        self.single_observation_space = spaces.Dict(policy=WIDE, critic=spaces.Box(-np.inf, np.inf, (), np.float32))
        self.single_action_space = spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.numbers = torch.arange(num_envs, device=device)
        self.state, self.last = torch.zeros(num_envs, 3, device=device), torch.zeros(num_envs, device=device)
        self.reward, self.extras = torch.zeros(num_envs, device=device), {}
        self.obs = groups({"policy": self.state, "critic": self.last})

    def reset(self, seed=None, env_ids=None, options=None):
        self.state[:, 0], self.state[:, 2] = self.numbers, 0
        self.state[:, 1] += 1
        self.last.zero_()
        return self.obs, self.extras

    def step(self, action):
        self.action = action.to(self.device)
        self.state[:, 2] += 1
        self.last.copy_(self.action[:, 0])
        self.reward.copy_(self.state[:, 2])
        done = self.state[:, 2] == 2 + self.numbers % 3
        self.extras |= {"log": {"mean": self.reward.mean()}, "time": self.state[:, 2].clone()}
        final = {"policy": self.state.clone(), "critic": self.last.clone()}
        if self.final == "list":
            given = (done & (self.numbers > 0)).tolist()
            self.extras["final_observation"] = [
                {k: v[e] for k, v in final.items()} if g else None for e, g in enumerate(given)
            ]
        elif self.final:
            self.extras["final_obs"] = self.groups(final)
            self.extras |= {"_final_obs": done & (self.numbers > 0)} if self.final == "mask" else {}
        self.state[:, 1] += done
        self.state[:, 2] *= ~done
        self.last *= ~done
        return self.obs, self.reward, done & (self.numbers % 2 == 0), done & (self.numbers % 2 == 1), self.extras


def policy(obs):
    """Its first number is beyond the bounds from the third step on."""
    return torch.stack([obs["policy"][:, 2] * 0.625, obs["policy"][:, 0] * 0], dim=1)


def check_episodes(source, lacking=()):
    """Each stored step is what `Lab` and `policy` make, and the envs in `lacking` are without final observations."""
    table = source.episodes
    assert len(table["id"])
    for position, env in enumerate(table["env"]):
        episode = source.episode(position)
        obs, next_obs, length = episode["obs"]["policy"], episode["next_obs"]["policy"], episode["length"]
        time, is_whole = np.arange(length), episode["end"] != "cut"
        assert (obs[:, 0] == env).all() and (obs[:, 1] == obs[0, 1]).all() and obs[:, 2].tolist() == time.tolist()
        assert episode["action"][:, 0].tolist() == np.minimum(time * 0.625, 1).tolist()
        assert episode["reward"].tolist() == (time + 1).tolist()
        assert not is_whole or (length, episode["end"]) == (2 + env % 3, ["terminated", "truncated"][env % 2])
        assert episode["has_final_obs"] == (not is_whole or env not in lacking)
        known = length - (not episode["has_final_obs"])
        assert np.array_equal(next_obs[:known], obs[:known] + np.array([0, 0, 1])) and not next_obs[known:].any()
        assert np.array_equal(episode["next_obs"]["critic"][:known], episode["action"][:known, 0])
