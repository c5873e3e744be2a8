"""What lies between the caller and a simulator, and what that does to the final observations in an info."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium

from rollstore.collection.envs.attributes import layers
from rollstore.collection.envs.infos import FINAL_OBS

# These only apply a function, so they can be called once more without harm.
_STATELESS = gymnasium.wrappers.TransformObservation


def all_layers(env: Any) -> Iterator[Any]:
    """As `layers`, and on through those of Stable-Baselines3, ManiSkill and skrl, which have other names for `env`."""
    for layer in layers(env):
        yield layer
    for name in ("venv", "_env"):
        with contextlib.suppress(AttributeError):
            env = object.__getattribute__(layer, name)
            break
    else:
        return
    yield from all_layers(env)


class FinalObsWrappers:
    """The observation wrappers around an env that resets within its step. They miss the observations in its info.

    Args:
        packages: Those whose wrappers pass an info on. Any other wrapper with a `step` of its own answers for it.

    Attributes:
        change_obs: There are such wrappers.
    """

    def __init__(self, env: Any, packages: tuple[str, ...]) -> None:
        self._wrappers: list[Any] = []
        for layer in all_layers(env):
            step = getattr(type(layer), "step", None)
            if step is gymnasium.ObservationWrapper.step:
                self._wrappers.insert(0, layer)
            elif not str(getattr(step, "__module__", "")).startswith(packages):
                break
        self.change_obs = bool(self._wrappers)

    def applied_to(self, info: Any) -> Any:
        """Return the info with its final observations as the wrappers would give them, or else without any."""
        if not isinstance(info, Mapping):
            return [self.applied_to(own) for own in info]
        changed = {key: value for key, value in info.items() if key not in FINAL_OBS}
        if not all(isinstance(wrapper, _STATELESS) for wrapper in self._wrappers):
            return changed
        for key in FINAL_OBS:
            final = info.get(key)
            if final is None or isinstance(final, list) or str(getattr(final, "dtype", "")) == "object":
                continue
            for wrapper in self._wrappers:
                final = wrapper.observation(final)
            changed[key] = final
        return changed
