"""`Recorder`: stores what passes through an env that the user's own loop steps."""

from __future__ import annotations

import copy
import importlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import gymnasium
import gymnasium.vector

from rollstore.arguments import info_keys, whole_number
from rollstore.collection.envs import families
from rollstore.collection.envs.supply import Supply
from rollstore.collection.options import Autoreset, check_autoreset, check_exclude
from rollstore.collection.recording import Recording, Wanted

if TYPE_CHECKING:
    from typing_extensions import Self


class Recorder:
    """Wraps an env or a vector env that your own loop steps, and stores the steps.

    The caller sees no change. In every autoreset mode the true final observations are stored, and the dummy steps of
    next-step autoreset are left out. Around a Gymnasium env, the result is a Gymnasium wrapper.

    Args:
        env: A Gymnasium, Safety-Gymnasium, old Gym, dm_env or PettingZoo parallel env, or a vector env, including
            OpenRL's.
        into: A `ReplayBuffer`, a `DatasetWriter`, or the path of a new dataset, which is complete after `close`.
        episodes: Record only this many: the first to start, so that short ones are not favoured.
        info: The [info keys](datasets.md#infos) to store in a new dataset, or True for whole infos.
        autoreset: "next_step", "same_step" or "disabled": how a vector env resets. By default it is
            [detected](collecting.md#autoreset).
        exclude: Extras that are not to be stored, such as `["cost"]`.
    """

    def __new__(cls, env: Any, *args: Any, **kwargs: Any) -> Any:
        if cls is Recorder and isinstance(env, gymnasium.vector.VectorEnv):
            return object.__new__(_VectorRecorder)
        return object.__new__(_EnvRecorder if cls is Recorder and isinstance(env, gymnasium.Env) else cls)

    def __init__(
        self,
        env: Any,
        into: Any | str | os.PathLike[str],
        *,
        episodes: int | None = None,
        info: Iterable[str] | bool = (),
        autoreset: Autoreset | None = None,
        exclude: Iterable[str] = (),
    ) -> None:
        if not (hasattr(env, "step") and hasattr(env, "reset")):
            raise TypeError(f"env: expected an env or a vector env to wrap, got {type(env).__name__}")
        quota = None if episodes is None else whole_number("episodes", episodes)
        wanted = Wanted(into, quota, info_keys(info), check_exclude(exclude)).checked()
        self._recording: Any
        if not isinstance(env, gymnasium.Env) and hasattr(env, "parallel_env_num"):
            # OpenRL's adapter is with its other stand-ins, in a layer above this one.
            self._recording = importlib.import_module("rollstore.compat.openrl.relay").OpenRLRecording(env, wanted)
        else:
            self._recording = Recording(families.adapt(Supply([env]), "numpy", check_autoreset(autoreset)), wanted)
        self._wrap(env)

    def _wrap(self, env: Any) -> None:
        self.env = env

    @property
    def finished(self) -> bool:
        """Whether all of `episodes` have ended. Later steps pass through unrecorded."""
        return bool(self._recording.finished)

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        """Reset the env, and return what it returns.

        An episode that is under way is cut. Its steps are kept, but it does not count towards `episodes`.

        Args:
            *args: Passed to the env's `reset`.
            **kwargs: Passed to it too, such as `seed` and `options`.
        """
        return self._recording.reset(args, kwargs)

    def step(self, action: Any, *args: Any, **kwargs: Any) -> Any:
        """Step the env, store the step, and return what the env returns.

        Args:
            action: Passed to the env's `step`.
            *args: Passed to it too, if the env is OpenRL's.
            **kwargs: The same.
        """
        return self._recording.step(action, *args, **kwargs)

    def close(self, **kwargs: Any) -> None:
        """Cut the open episodes, complete the dataset and close the env. Safe to call twice.

        Args:
            **kwargs: Passed to the env's `close`.
        """
        self._recording.close(kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        if name in ("send", "recv", "async_reset"):
            raise AttributeError(f"{name} would go unrecorded: use the Recorder's step and reset")
        return getattr(self.env, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> Any:
        self.close()


class _EnvRecorder(Recorder, gymnasium.Wrapper):
    def _wrap(self, env: Any) -> None:
        gymnasium.Wrapper.__init__(self, env)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec  # The recorder is no part of how the env is made.


# Gymnasium 1.0 renamed this class.
_VectorWrapper: Any = getattr(gymnasium.vector, "VectorWrapper", None) or vars(gymnasium.vector)["VectorEnvWrapper"]


class _VectorRecorder(Recorder, _VectorWrapper):  # type: ignore[misc]
    def _wrap(self, env: Any) -> None:
        _VectorWrapper.__init__(self, env)

    # Passed on as they are, these two pairs would go unrecorded.
    def step_async(self, actions: Any) -> None:
        self._actions = copy.deepcopy(actions)

    def step_wait(self, timeout: float | None = None) -> Any:
        return self.step(self._actions)

    def reset_async(self, **kwargs: Any) -> None:
        self._reset_keywords = kwargs

    def reset_wait(self, **kwargs: Any) -> Any:
        return self.reset(**self._reset_keywords)

    def __del__(self) -> None:
        pass  # Some releases close the env here, though its owner may still be using it.
