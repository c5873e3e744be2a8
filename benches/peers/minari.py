"""Minari's `DataCollector`, which records one env: each env gets one, and the policy is batched."""

import os

import minari
import numpy as np

from benches.rollout import Job, Loop, act


class Recorded(Loop):
    def __init__(self, job: Job) -> None:
        os.environ["MINARI_DATASETS_PATH"] = str(job.folder / "minari")
        self.policy = job.policy
        self.envs = [minari.DataCollector(job.make_env()) for _ in range(job.num_envs)]
        self.obs = np.array([env.reset(seed=seed)[0] for seed, env in enumerate(self.envs)])

    def collect(self, steps: int) -> int:
        for _ in range(steps // len(self.envs)):
            for index, action in enumerate(act(self.policy, self.obs)):
                obs, _, terminated, truncated, _ = self.envs[index].step(action)
                self.obs[index] = self.envs[index].reset()[0] if terminated or truncated else obs
        return steps

    def close(self) -> None:
        for env in self.envs:
            env.close()
