"""Gymnasium's vector envs with the policy, storing nothing."""

from typing import Any

import gymnasium as gym

from benches.rollout import Job, Loop, act


class Stepped(Loop):
    """Any vector env that resets by itself."""

    def __init__(self, envs: Any, policy: Any) -> None:
        self.envs, self.policy = envs, policy
        self.obs, _ = envs.reset()

    def collect(self, steps: int) -> int:
        for _ in range(steps // len(self.obs)):
            self.obs = self.envs.step(act(self.policy, self.obs))[0]
        return steps

    def close(self) -> None:
        self.envs.close()


# In this mode every step is a real one, as in the other loops.
_MODE = gym.vector.AutoresetMode.SAME_STEP


class Sync(Stepped):
    config = "sync, not storing"

    def __init__(self, job: Job) -> None:
        makers = [job.make_env] * job.num_envs
        envs = gym.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=_MODE)
        super().__init__(envs, job.policy)


class Async(Stepped):
    config = "async, not storing"
    is_parallel = True

    def __init__(self, job: Job) -> None:
        makers = [job.make_env] * job.num_envs
        envs = gym.vector.AsyncVectorEnv(makers, copy=False, context="fork", autoreset_mode=_MODE)
        super().__init__(envs, job.policy)
