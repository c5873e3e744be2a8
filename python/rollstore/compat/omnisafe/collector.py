"""OmniSafe's offline data collector."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from gymnasium import spaces

from rollstore.arguments import whole_number
from rollstore.collection.collecting import collect
from rollstore.collection.collector import Collector
from rollstore.formats import export
from rollstore.notices import Notice
from rollstore.policies import Policy, load
from rollstore.storage.folder import local_path
from rollstore.storage.scratch import scratch_folder


class _Agent(NamedTuple):
    policy: Policy
    size: int


class OfflineDataCollector:
    """Runs trained OmniSafe agents, each for its share of the steps, and writes OmniSafe's npz.

    Args:
        size: The number of steps in all.
        env_name: A Gymnasium or Safety-Gymnasium id.
        seed: Makes the collection repeatable.
        num_envs: How many envs step together.
        workers: How many processes share them; 0 stays in this one.
    """

    def __init__(
        self, size: int, env_name: str, *, seed: int | None = None, num_envs: int | None = None, workers: int = 0
    ) -> None:
        self._size = whole_number("size", size, least=1)
        self._env_name = env_name
        self._seed, self._num_envs, self._workers = seed, num_envs, workers
        with Collector(env_name, None) as probe:
            self._spaces = probe.observation_space, probe.action_space
        if not all(isinstance(space, spaces.Box) for space in self._spaces):
            raise NotImplementedError(f"{env_name}: OmniSafe's actors need Box spaces, got {self._spaces}")
        self.agents: list[_Agent] = []

    def register_agent(
        self, save_dir: str | os.PathLike[str], model_name: str, size: int, *, trust: bool = False
    ) -> None:
        """Add a trained agent.

        Args:
            save_dir: The folder of its OmniSafe run.
            model_name: A checkpoint in that run's `torch_save/`, with or without ".pt".
            size: The number of steps that it takes.
            trust: Let the checkpoint run its code.
        """
        size = whole_number("size", size)
        policy = load(Path(save_dir, "torch_save", model_name), trust=trust)
        policy.bind(*self._spaces)
        if (trained_on := getattr(policy, "env_id", None)) and trained_on != self._env_name:
            Notice.TRAINED_ON_OTHER_ENV.warn(f"{policy.name} was trained on {trained_on}, not on {self._env_name}")
        self.agents.append(_Agent(policy, size))

    def collect(self, save_dir: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Run the agents in order, with sampled actions, and write `<save_dir>/<env_name>_data.npz`.

        Args:
            save_dir: The folder to write into.
            overwrite: Replace the file if it exists.

        Raises:
            ValueError: The agents' sizes do not add up to the collector's.
            FileExistsError: The file exists, and `overwrite` is not set.
        """
        sizes = [agent.size for agent in self.agents]
        if sum(sizes) != self._size:
            raise ValueError(f"expected the agents' sizes to add up to {self._size}, got {sizes}")
        path = local_path(save_dir) / f"{self._env_name}_data.npz"
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists; pass overwrite=True to replace it")
        path.parent.mkdir(parents=True, exist_ok=True)
        # Beside the result, because the system's temporary folder may be in RAM.
        with scratch_folder(path.parent) as scratch:
            data = collect(
                self._env_name,
                [(policy, size) for policy, size in self.agents if size],
                Path(scratch, "steps"),
                seed=self._seed,
                num_envs=self._num_envs,
                workers=self._workers,
                clip_actions=False,  # The stored action has to be the one that moved the env.
            )
            # For an env without costs, OmniSafe's Gymnasium adapter charges 1 for terminating.
            cost = "cost" if "cost" in data.extras else "terminated"
            export(data, path, "omnisafe", action="policy_action", cost=cost, overwrite=overwrite, progress=False)
