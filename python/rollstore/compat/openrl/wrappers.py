"""OpenRL's two wrappers that record a vector env into a pickle."""

from __future__ import annotations

import copy
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from rollstore.arguments import info_keys, whole_number
from rollstore.arrays import to_numpy
from rollstore.collection.recorder import Recorder
from rollstore.compat.openrl.relay import Relay
from rollstore.formats import export
from rollstore.notices import Notice
from rollstore.progress import progress_bar
from rollstore.storage.dataset import Dataset
from rollstore.storage.folder import local_path
from rollstore.storage.scratch import remove_folder


class _Wrapper(ABC):
    """Records every step into a dataset beside the file, and exports that when the quota is met."""

    def __init__(
        self, env: Any, data_save_path: str | os.PathLike[str], total_episode: int, *, info: Iterable[str] | bool = True
    ) -> None:
        if not hasattr(env, "parallel_env_num"):
            raise TypeError(f"env: expected OpenRL's vector env, with parallel_env_num, got {type(env).__name__}")
        self.env = env
        self.data_save_path = data_save_path
        self.total_episode = whole_number("total_episode", total_episode, least=1)
        self._path = local_path(data_save_path)
        if self._path.is_dir():
            raise IsADirectoryError(f"data_save_path: expected a file's name, got the folder {self._path}")
        self._info = info_keys(info)
        self._relay = Relay(env)
        self._recorder: Recorder | None = None
        self._was_reset = self._reset_is_news = self._saved = self._closed = False
        self._counts = np.zeros(env.parallel_env_num, np.bool_)  # Whether each env's open episode is in the quota.
        self._ends: list[tuple[int, bool]] = []  # The env of each episode that ended, and whether it counted.
        self._missing = self.total_episode

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, **kwargs: Any) -> Any:
        """Reset the envs, and return what they return. Episodes that have ended are kept.

        Args:
            **kwargs: Passed to the env's `reset`.
        """
        result = self.env.reset(**kwargs)
        self._relay.give_reset(result)
        self._was_reset = self._reset_is_news = True
        self._counts[:] = np.arange(len(self._counts)) < self._missing
        return result

    def step(self, action: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, bool, Any]:
        """Return `(obs, reward, finished, info)`. `finished` says that the quota is met and the file written.

        Args:
            action: The envs' actions.
            *args: Passed to the env's `step`.
            **kwargs: Passed to it too.
        """
        if not self._was_reset:
            raise RuntimeError("expected reset() before step()")
        sent = copy.deepcopy(to_numpy(action))
        obs, reward, done, info = self.env.step(action, *args, **kwargs)
        if self._missing and not self._closed:
            self._relay.give_step(obs, reward, done, info)
            self._record(sent)
            self._count(np.flatnonzero(np.reshape(done, (len(self._counts), -1)).all(axis=1)).tolist())
            if not self._missing:
                self._save()
        return obs, reward, not self._missing, info

    def close(self, **kwargs: Any) -> Any:
        """Write the file, if meeting the quota has not done so, and close the env. Safe to call twice.

        Args:
            **kwargs: Passed to the env's `close`.
        """
        try:
            self._save()
        finally:
            was_closed, self._closed = self._closed, True
            result = None if was_closed else self.env.close(**kwargs)
        return result

    def _record(self, action: Any) -> None:
        if self._recorder is None:
            self._relay.describe(action)
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._steps = Path(tempfile.mkdtemp(prefix=f"{self._path.name}.", dir=self._path.parent), "steps")
            self._recorder = Recorder(self._relay, self._steps, info=self._info)
            self._bar = progress_bar("record", self.total_episode, True, unit="episode")
        if self._reset_is_news:
            self._recorder.reset()
            self._reset_is_news = False
        self._recorder.step(action)

    def _count(self, ended: list[int]) -> None:
        """The quota is filled by the first episodes to start: the first to finish would be the short ones."""
        for env in ended:
            self._ends.append((env, bool(self._counts[env])))
            if self._counts[env]:
                self._missing -= 1
                self._bar.update()
            self._counts[env] = False
            self._counts[env] = self._counts.sum() < self._missing

    def _save(self) -> None:
        if self._saved:
            return
        if self._recorder is None:
            Notice.NO_STEP_RECORDED.warn(f"no step was recorded, so {self._path} is not written")
        else:
            self._recorder.close()
            self._bar.close()
            self._export(Dataset(self._steps))
            remove_folder(self._steps.parent)  # Only now: if the export fails, the steps are still there.
            print(f"Saved {self.total_episode - self._missing} of {self.total_episode} episodes to {self._path}")
        self._saved = True

    @abstractmethod
    def _export(self, data: Dataset) -> None: ...


class GenDataWrapper(_Wrapper):
    """Records exactly `total_episode` episodes of an OpenRL vector env, and pickles them episode by episode.

    They are the first to start, in the order in which they finished.

    Args:
        env: A vector env that resets itself, with an agent axis in its arrays.
        data_save_path: The file to write, or to replace.
        total_episode: How many episodes to keep.
        info: The info keys to keep, if some hold objects other than numbers, text, arrays and containers of them.
    """

    def _export(self, data: Dataset) -> None:
        table = data.episodes
        ended = table["end"] != "cut"
        by_env = [iter(np.flatnonzero(ended & (table["env"] == env))) for env in range(len(self._counts))]
        positions = np.array([next(by_env[env]) for env, _ in self._ends], np.int64)
        kept = positions[[counted for _, counted in self._ends]]
        spaces: dict[str, Any] = {name: getattr(self.env, name, None) for name in ("observation_space", "action_space")}
        export(data.select(kept), self._path, "openrl", overwrite=True, progress=False, **spaces)


class GenDataWrapper_v1(_Wrapper):
    """Like `GenDataWrapper`, but pickles whole vector steps, so the file also holds the episodes that ran meanwhile.

    Args:
        env: A vector env that resets itself, with an agent axis in its arrays.
        data_save_path: The file to write, or to replace.
        total_episode: How many episodes to wait for.
        info: The info keys to keep, if some hold objects other than numbers, text, arrays and containers of them.
    """

    def _export(self, data: Dataset) -> None:
        newest = {"last_obs": self._relay.obs, "last_infos": self._relay.infos}
        export(data, self._path, "openrl-v1", overwrite=True, progress=False, **newest)
