"""d3rlpy's trajectory batches. They hold no `next_obs`, and its single steps are drawn in Python."""

import logging
from collections.abc import Sequence

import structlog
from d3rlpy import dataset
from torch import from_numpy

from benches.checks import SLICE
from benches.steps import Step, Steps
from benches.store import Batch, Store

structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))


class Slices(Store):
    """Over its unbounded buffer, a list: the FIFO one is a deque, and slow to index."""

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        episodes = [
            dataset.Episode(each["obs"], each["action"], each["reward"][:, None], each["terminated"][-1])
            for each in steps.episodes()
        ]
        self.buffer = dataset.create_infinite_replay_buffer(episodes)

    def sample(self, size: int) -> Batch:
        drawn = self.buffer.sample_trajectory_batch(size, SLICE)
        return {
            "obs": from_numpy(drawn.observations),
            "action": from_numpy(drawn.actions),
            "reward": from_numpy(drawn.rewards),
            "terminated": from_numpy(drawn.terminals),
        }

    def add(self, prepared: Sequence[Step]) -> None:
        for obs, action, reward, _, terminated, truncated in prepared:
            self.buffer.append(obs, action, reward)
            if terminated or truncated:
                self.buffer.clip_episode(terminated)
