"""Finds and reads the statistics of the VecNormalize under which a Stable-Baselines3 model was trained."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollstore import unpickling
from rollstore.errors import FormatError
from rollstore.nested import leaves
from rollstore.policies.checkpoints.normalizer import Normalizer
from rollstore.policies.checkpoints.sb3_zip import SavedModel

Normalizers = Normalizer | dict[str, Normalizer]

_WAY_THROUGH = "Pass rs.policies.load the right file as vecnormalize=, or False if observations were not normalised"


class Statistics:
    """A file that `VecNormalize.save` wrote. Its objects are read as their attributes, so none of its code runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = path.read_bytes()
        try:
            saved = unpickling.loads(content, inert=True)
        except Exception as error:  # A damaged pickle can end in any exception at all.
            raise FormatError(f"cannot read VecNormalize statistics from {path}: {error!r}") from error
        kind = getattr(saved, "name", type(saved).__name__)
        if not (isinstance(saved, unpickling.Inert) and isinstance(saved.state, dict) and "clip_obs" in saved.state):
            raise FormatError(f"{path}: expected a VecNormalize, got {kind}")
        if not str(kind).startswith("stable_baselines3."):
            raise FormatError(
                f"{path} holds a {kind}, which may normalise in its own way. Load the model and this env with "
                "Stable-Baselines3, and pass the model as the policy"
            )
        try:
            self.space: Space[Any] = saved.state["observation_space"]
            self._last_raw = saved.state.get("old_obs")
            self._counts: list[float] = []
            self.normalizers = self._freeze(saved.state)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise FormatError(f"{path} is a damaged VecNormalize ({type(error).__name__}: {error})") from error

    def _freeze(self, state: Mapping[str, Any]) -> Normalizers:
        def freeze(moments: unpickling.Inert) -> Normalizer:
            self._counts.append(float(moments.state["count"]))
            std = np.sqrt(moments.state["var"] + state["epsilon"])
            return Normalizer(np.asarray(moments.state["mean"], np.float64), std, state["clip_obs"])

        if not state["norm_obs"]:
            return {}
        if isinstance(state["obs_rms"], dict):
            return {key: freeze(moments) for key, moments in state["obs_rms"].items()}
        return freeze(state["obs_rms"])

    def were_saved_with(self, model: SavedModel) -> bool:
        """Whether they turn the last raw observation into the one that the model saw last."""
        last = model.get("_last_obs")
        for raw in (self._last_raw, model.get("_last_original_obs")):
            if last is not None and raw is not None and self._gives(raw, last):
                return True
        # A callback saves both between a step and the model's note of it. Then they agree only in the number of steps.
        steps, envs = model.entries.get("num_timesteps", 0), model.entries.get("n_envs", 1)
        is_learning = 0 < steps < model.entries.get("_total_timesteps", 0)
        return is_learning and any(abs(count - steps - envs) < 0.5 for count in self._counts)

    def _gives(self, raw: Any, last: Any) -> bool:
        try:
            found, wanted = leaves(normalize(self.normalizers, raw), "obs"), leaves(last, "obs")
            return all(np.allclose(found[key], wanted[key], rtol=0, atol=1e-5) for key in wanted)
        except (LookupError, TypeError, ValueError):  # They are for other observations.
            return False


def normalize(normalizers: Any, obs: Any) -> Any:
    """Apply a function of the observations, or a dict with one for some of their keys."""
    if callable(normalizers):
        return normalizers(obs)
    if not normalizers:
        return obs
    return {**obs, **{key: apply(obs[key]) for key, apply in normalizers.items()}}


def was_normalized(last: Any, raw: Any, space: Space[Any], *, is_off_policy: bool) -> bool | None:
    """What a model's last observation and its raw twin show of VecNormalize, or None if they show nothing.

    An on-policy algorithm keeps a raw one only under VecNormalize. An off-policy one always does, and without
    VecNormalize that is the observation before the last.
    """
    if last is None:
        return None
    if raw is None or not is_off_policy:
        return raw is not None
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else space
    seen, given, bounds = leaves(last, "obs"), leaves(raw, "obs"), leaves(parts, "obs")
    for key, leaf in seen.items():
        if leaf.dtype != given[key].dtype or (
            _is_inside(given[key], bounds[key]) and _is_far_outside(leaf, bounds[key])
        ):
            return True
    if all(leaf.dtype != np.float32 for leaf in seen.values()):  # VecNormalize gives float32.
        return False
    if all(np.array_equal(leaf, given[key]) for key, leaf in seen.items()):
        return False
    return None


def _is_inside(batch: Any, space: Any) -> bool:
    return isinstance(space, spaces.Box) and all(space.contains(row) for row in batch)


def _is_far_outside(batch: Any, space: spaces.Box) -> bool:
    """Many envs overstep their bounds a little."""
    margin = 0.1 * (space.high.astype(np.float64) - space.low)
    return bool(np.any((batch < space.low - margin) | (batch > space.high + margin)))


def find_statistics(model: SavedModel, space: Space[Any]) -> Statistics | None:
    """This model's statistics, or None if it needs none. Raises if that cannot be told."""
    file = model.file
    last, raw = model.get("_last_obs"), model.get("_last_original_obs")
    needs_them = was_normalized(last, raw, space, is_off_policy="buffer_size" in model.entries)
    if needs_them is False:
        return None
    own = _named_after(file)
    if own is not None:
        return Statistics(own)
    nearby = [path for path in sorted(file.parent.glob("*.pkl")) if re.search("(?i)vec.?norm", path.name)]
    for path in nearby:
        try:
            statistics = Statistics(path)
        except FormatError:  # The error below names it.
            continue
        if statistics.were_saved_with(model):
            return statistics
    if not (nearby or needs_them):
        return None
    reason = "was trained under VecNormalize" if needs_them else "may need VecNormalize statistics"
    if nearby:
        names = [path.name for path in nearby]
        raise FileNotFoundError(f"{file} {reason}, and it does not show that any of {names} is its own. {_WAY_THROUGH}")
    raise FileNotFoundError(f"{file} {reason}, and their file is not beside it. {_WAY_THROUGH}")


def _named_after(file: Path) -> Path | None:
    """The file that `CheckpointCallback` or RL Zoo would have saved for this model."""
    own = file.with_name(re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1.pkl", file.stem, count=1))
    for path in (own, file.with_suffix("") / "vecnormalize.pkl"):
        if path.is_file():
            return path
    in_zoo = [path for path in file.parent.glob("*/vecnormalize.pkl") if path.with_name("config.yml").is_file()]
    if len(in_zoo) == 1:
        return in_zoo[0]
    return None
