"""Drives a vector env that steps all its envs at once, with no Python loop over them.

This class takes any env with `num_envs` and the two `single_` spaces. A family of vector envs is a subclass that says
where it differs.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import gymnasium
import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from rollstore.arrays import ArrayKind, to_numpy
from rollstore.collection.envs import attributes
from rollstore.collection.envs.arrays import Arrays, is_on_accelerator
from rollstore.collection.envs.base import Arrived, Envs, seed_origins
from rollstore.collection.envs.infos import MASK_KEY, VectorInfos, on_accelerator, per_env, with_arrays
from rollstore.collection.envs.status import STORING, VECTOR_ENV, WHERE
from rollstore.collection.envs.supply import Supply
from rollstore.collection.envs.trees import copy, put
from rollstore.collection.envs.vector_spaces import is_unbatched, single_space
from rollstore.collection.envs.vector_step import VectorStep
from rollstore.collection.envs.wrappers import FinalObsWrappers
from rollstore.collection.options import Autoreset, InfoKeys
from rollstore.interrupts import interruptible
from rollstore.notices import Notice
from rollstore.policies.uniform import uniform
from rollstore.storage.block import Columns, Indices, take_columns

_GYMNASIUMS_MODES: dict[str, Autoreset] = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": "disabled"}


class VectorEnvs(Envs):
    """All lanes step together, so those without an episode repeat their last action, unrecorded.

    Where the env can reset chosen lanes, each episode starts that way. Otherwise an episode starts when the env has
    reset itself, and only the first reset of all is seeded.

    Attributes:
        autoreset: How the env resets its lanes, or None while that is not known.
    """

    pausable = False
    usual_autoreset: Autoreset | None = None
    """The family's mode, for an env that states none."""
    wrapper_packages: tuple[str, ...] = ("gymnasium.",)
    """The packages whose wrappers pass on the final observations as they get them."""

    def __init__(self, supply: Supply, arrays: ArrayKind, autoreset: Autoreset | None = None) -> None:
        self._supply, self.originals, self.env = supply, supply.envs, supply.envs[0]
        loop_arrays = Arrays(arrays, stays_on_device=arrays != "numpy")
        super().__init__(self.count_envs(self.env), *self.single_spaces(), loop_arrays)
        self.spec, self.metadata = getattr(self.env, "spec", None), getattr(self.env, "metadata", {})
        self.autoreset = autoreset or self.stated_autoreset() or self.usual_autoreset
        self._resets_by_hand = self.autoreset == "disabled"
        self.seeded = False
        self._is_first = np.zeros(self.num_envs, np.bool_)  # The lane's observation is the first of an episode.
        self._is_last = np.zeros(self.num_envs, np.bool_)  # It is the last of one.
        self._was_seeded = self._has_stepped = self._has_warned = False
        self._action = uniform(self.action_space)(np.random.default_rng(0), self.num_envs)
        self._obs: Columns | None = None
        self._info: Any = None
        self._attributes: dict[str, Any] = {}
        self._wrappers = FinalObsWrappers(self.env, self.wrapper_packages)
        self._info_keys: InfoKeys = ()
        self._wants_masks = False
        self._masks: Any = None  # The action masks, if they came from the device with the last step's flags.

    # What a family says.

    @staticmethod
    def recognises(env: Any) -> bool:
        """It does not touch the attributes that wrappers of single envs warn about."""
        if isinstance(env, gymnasium.Wrapper):
            if is_unbatched(env):
                return False
            env = env.unwrapped
        is_batched = hasattr(env, "single_observation_space") or hasattr(type(env), "step_wait")
        return isinstance(env, gymnasium.vector.VectorEnv) or (is_batched and hasattr(env, "num_envs"))

    @classmethod
    def count_envs(cls, env: Any) -> int:
        holder: Any = env.unwrapped if isinstance(env, gymnasium.Wrapper) else env
        return check_steps_all(env, int(holder.num_envs))

    def single_spaces(self) -> tuple[Space[Any], Space[Any]]:
        """Return one env's observation and action spaces."""
        return single_space(self.env, "observation_space"), single_space(self.env, "action_space")

    def stated_autoreset(self) -> Autoreset | None:
        """The attribute comes first, since some releases of Gymnasium share metadata between envs."""
        mode = getattr(getattr(self.env, "unwrapped", self.env), "autoreset_mode", None)
        if mode is None:
            mode = (self.metadata or {}).get("autoreset_mode")
        name = getattr(mode, "value", mode)
        if name is None or name in get_args(Autoreset):
            return name
        if name not in _GYMNASIUMS_MODES:
            raise ValueError(f"env: expected an autoreset_mode among {get_args(Autoreset)}, got {mode!r}")
        return _GYMNASIUMS_MODES[name]

    def reset_all(self, seed: int | None) -> Any:
        if seed is None:
            return self.env.reset()
        parameters = inspect.signature(self.env.reset).parameters.values()
        if any(parameter.name == "seed" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return self.env.reset(seed=seed)
        return self._seed_and_reset(seed)

    def _seed_and_reset(self, seed: int | None) -> Any:
        if seed is not None and hasattr(self.env, "seed"):
            self.env.seed(seed)
        return self.env.reset()

    def choosing(self, lanes: Indices) -> dict[str, Any]:
        """Return the keywords with which the env's `reset` resets only these lanes."""
        return {"options": {"reset_mask": np.isin(self.all_lanes, lanes)}}

    def chosen_by(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Indices:
        """Return the lanes that a `reset` with these arguments is for. It is asked before that reset."""
        options = keywords.get("options")
        if isinstance(options, Mapping) and options.get("reset_mask") is not None:
            return np.flatnonzero(to_numpy(options["reset_mask"]))
        return self.all_lanes

    def read_reset(self, result: Any) -> tuple[Any, Any]:
        """Return the observations and the info in what `reset` returned."""
        obs, info = result
        return obs, info

    def read_step(self, result: Sequence[Any]) -> Sequence[Any]:
        """Return what `step` returned in a form that `VectorStep` takes, with the info that describes that step."""
        if self._wrappers.change_obs:
            return *result[:-1], self._wrappers.applied_to(result[-1])
        return result

    def learn_from(self, obs: Any) -> None:
        """See observations before they are checked: those of a reset, or of a saved state."""
        return

    def has_final_obs(self, step: VectorStep) -> NDArray[np.bool_]:
        """Return the lanes whose true final observation is in the info, under same-step autoreset."""
        return step.has_final_obs()

    def check_repeats(self, make_another: Any) -> None:
        """Raise if another worker's env, or an earlier run's, would give the same episodes as this one.

        Args:
            make_another: Makes the env once more, or is None if the user has passed an object.
        """
        return

    # Starting episodes.

    def expect_tasks(self) -> None:
        raise ValueError(
            f"tasks: {type(self.env).__name__} cannot give one env its own reset options; "
            "pass an id or a function that makes a single env, and num_envs"
        )

    def ready(self) -> NDArray[np.bool_] | None:
        if self._resets_by_hand and (self.seeded or self._obs is not None):
            return None
        return self._is_first

    def regroup(self) -> None:
        if not self._resets_by_hand and not (self._is_last | self._is_first).all():
            # One reset of all is better than some lanes waiting for the end of an episode that nobody records.
            self._is_first[:] = self._is_last[:] = False

    def make_ready(self, rng: np.random.Generator) -> None:
        if self._is_last.any() and (self._is_last | self._is_first).all():
            self._step_all()
            return
        seed = None if self._was_seeded else self.draw_seed(rng)
        self._reset_env(self.all_lanes, self.reset_all, seed)
        self._was_seeded = True

    def draw_seed(self, rng: np.random.Generator) -> int | None:
        return int(rng.integers(1 << 30))

    def forget(self) -> None:
        super().forget()
        self._is_first[:] = self._is_last[:] = False
        self._obs = None  # So the next reset is of all lanes.

    def reset(self, lanes: Indices, seeds: list[int] | None, tasks: list[Any] | None) -> None:
        if self._resets_by_hand and (self.seeded or not self._is_first[lanes].all()):
            self._reset_chosen(lanes, seeds)
        self.arrived.append(self._starts_of(lanes))

    def _starts_of(self, lanes: Indices) -> Arrived:
        assert self._obs is not None
        return Arrived.of_starts(lanes, take_columns(self._obs, lanes), VectorInfos(self._info, lanes))

    def _reset_chosen(self, lanes: Indices, seeds: list[int] | None, task: dict[str, Any] | None = None) -> None:
        keywords: dict[str, Any] = {}
        if len(lanes) < self.num_envs and self._obs is not None:  # The very first reset must be of all lanes.
            keywords = self.choosing(lanes)
        if task is not None:
            keywords["options"] = task | (keywords.get("options") or {})
        if seeds is not None:
            by_lane = dict(zip(lanes.tolist(), seeds, strict=True))
            keywords["seed"] = [by_lane.get(lane) for lane in range(self.num_envs)]
        self._reset_env(lanes, lambda: self.env.reset(**keywords))

    def _reset_env(self, lanes: Indices, reset: Any, *arguments: Any) -> None:
        """Call `reset`, which resets these lanes. If the env has died, it is called again with a new env."""
        self._replace_if_dead()
        try:
            result = self._in_env(reset, *arguments)
        except Exception:
            if not self._replace_if_dead():
                raise
            result = self._in_env(reset, *arguments)
        self._note_reset(lanes, result)

    def _note_reset(self, lanes: Indices, result: Any) -> None:
        obs, info = self.read_reset(result)
        self.arrays.observe(obs)
        self.learn_from(obs)
        self._note(obs, self.observations.conform(obs, self.num_envs), per_env(info, self.num_envs))
        self._masks = None
        if len(lanes) < self.num_envs:
            self.own_obs = None  # The env may have observed the other lanes again, with other noise than was stored.
        self._is_first[lanes], self._is_last[lanes] = True, False

    def _replace_if_dead(self) -> bool:
        if not self._supply.replace_if_dead(0):
            return False
        self.env, self._was_seeded = self.originals[0], False
        self._wrappers = FinalObsWrappers(self.env, self.wrapper_packages)
        for name, value in self._attributes.items():
            self.set_attr(name, value)
        return True

    @interruptible
    def _in_env(self, function: Any, *arguments: Any) -> Any:
        self.status[WHERE] = VECTOR_ENV
        try:
            result = function(*arguments)
        except Exception:
            self._supply.note_failure(0)
            raise
        return result

    def _note(self, own_obs: Any, obs: Columns, info: Any) -> None:
        self._obs, self._info = obs, info
        self.own_obs = own_obs if self.arrays.own == self.arrays.kind != "numpy" else None

    # Stepping.

    def send(self, lanes: Indices, columns: Columns) -> None:
        action = self.actions.nest(columns)
        if len(lanes) == self.num_envs:
            self._action = copy(action)
        else:
            self._action = put(copy(self._action), lanes, action)
        self.arrived.append(self._rows_of(self._step_all(), lanes, columns))
        self.status[WHERE] = STORING

    def _step_all(self) -> VectorStep:
        if self.autoreset == "disabled" and self._is_last.any():
            self._reset_chosen(self._is_last.nonzero()[0], None)
        try:
            result = self._in_env(self.env.step, self.arrays.hand_out(self._action))
        except Exception as error:
            if not self._has_stepped:
                self.arrays.explain(error)
            raise
        self._has_stepped = True
        self._supply.failures.clear()
        return self._read_step(result)

    def _read_step(self, result: Sequence[Any]) -> VectorStep:
        read = self.read_step(result)
        if self.arrays.device is not None and (self._info_keys or self._wants_masks):
            step, info = self._fetched_with_more(read, result[-1])
        else:
            step = VectorStep(read, self.num_envs, self.observations, self.arrays)
            info = step.info if read is result else per_env(result[-1], self.num_envs)
        if self.autoreset is None and step.done.any():
            self.autoreset = self._shown_autoreset(step)
        if self.autoreset == "same_step":
            self._is_first = step.done.copy()
        else:  # An agent that has left stays done until its env restarts.
            self._is_first, self._is_last = self._is_last & ~step.done, step.done.copy()
        self._note(step.own_obs, step.obs, info)
        return step

    def _fetched_with_more(self, read: Sequence[Any], own_info: Any) -> tuple[VectorStep, Any]:
        """Return the step and the env's own info. The infos and masks that will be read come with the step's flags."""
        arrays = self.arrays
        masks = self._masks_on_device(read[0], own_info) if self._wants_masks else None
        arrays.wanted = [] if masks is None else [masks]
        is_batched = isinstance(read[-1], Mapping) and isinstance(own_info, Mapping)
        if self._info_keys and is_batched:
            arrays.wanted += on_accelerator(read[-1], self._info_keys) + on_accelerator(own_info, self._info_keys)
        step = VectorStep(read, self.num_envs, self.observations, arrays)
        brought, arrays.brought = arrays.brought, {}
        self._masks = brought.get(id(masks))
        if not is_batched:
            return step, per_env(own_info, self.num_envs)
        step.info = with_arrays(step.info, brought)
        return step, with_arrays(own_info, brought)

    def _masks_on_device(self, obs: Any, info: Any) -> Any:
        masks = self._in_env(self.all_action_masks)
        for holder in (info, obs):
            if masks is None and isinstance(holder, Mapping) and MASK_KEY in holder:
                if f"_{MASK_KEY}" in holder:
                    return None
                masks = holder[MASK_KEY]
        return masks if is_on_accelerator(masks) else None

    def _shown_autoreset(self, step: VectorStep) -> Autoreset:
        """The modes do not differ until an episode ends. Then only a final observation shows which one it is."""
        if step.final_key() is None:
            raise ValueError(
                f"env: {type(self.env).__name__} does not say how it resets its envs, and its info has no final "
                'observation to show it. Pass autoreset="next_step", "same_step" or "disabled"'
            )
        return "same_step"

    def _rows_of(self, step: VectorStep, lanes: Indices, sent: Columns) -> Arrived:
        if self.autoreset != "same_step" or not step.done.any():
            return step.rows(lanes, sent, None)
        block = step.rows(lanes, sent, self.has_final_obs(step))
        if block.marks is not None and not self._has_warned:
            self._has_warned = True
            warn_of_no_final_obs(self.env)
        return block

    # Following a user who drives the env.

    def restarting(self) -> NDArray[np.bool_]:
        return self._is_last

    def follow_reset(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        self.arrays.stay_on_device()
        lanes, before = self.chosen_by(arguments, keywords), self._obs
        if len(lanes) < self.num_envs:
            before = copy(before)
        result = self._in_env(lambda: self.env.reset(*arguments, **keywords))
        self._note_reset(lanes, result)
        if len(lanes) < self.num_envs and before is not None and self._has_reset_others(lanes, before):
            lanes = self.all_lanes
            self._is_first[:], self._is_last[:] = True, False
        block = self._starts_of(lanes)
        block.origins = seed_origins(self.seeds_of(lanes, keywords.get("seed")))
        self.arrived.append(block)
        return result

    def _has_reset_others(self, lanes: Indices, before: Columns) -> bool:
        """Some vector envs reset everything whatever they are told, which shows in the other lanes' observations."""
        assert self._obs is not None
        others = np.setdiff1d(self.all_lanes, lanes)
        old, new = (to_numpy(take_columns(obs, others)) for obs in (before, self._obs))
        return not all(np.array_equal(old[name], new[name], equal_nan=old[name].dtype.kind == "f") for name in old)

    def seeds_of(self, lanes: Indices, seed: Any) -> list[Any]:
        """Return the seed that each of `lanes` gets from `reset(seed=seed)`, or None where that is not known."""
        return [None] * len(lanes)

    def check_action(self, action: Any) -> None:
        self.actions.conform(action, self.num_envs)

    def follow_step(self, action: Any, lanes: Indices) -> Any:
        sent = take_columns(self.actions.conform(action, self.num_envs), lanes)
        result = self._in_env(self.env.step, action)
        step = self._read_step(result)
        if len(lanes):
            self.arrived.append(self._rows_of(step, lanes, sent))
        if self.autoreset != "disabled" and self._is_first.any():
            self.arrived.append(self._starts_of(self._is_first.nonzero()[0]))
        return result

    # Reaching into the env.

    @property
    def resets_in_step(self) -> bool:
        return self.autoreset == "same_step"

    def expect_infos(self, keys: InfoKeys) -> None:
        self._info_keys = keys

    def expect_masks(self) -> None:
        self._wants_masks = True

    @interruptible
    def action_masks(self, lanes: Indices) -> Any:
        masks = self.all_action_masks() if self._masks is None else self._masks
        if masks is None:
            return None
        if hasattr(masks, "ndim"):
            return to_numpy(masks)[lanes]
        return [masks[lane] for lane in lanes.tolist()]

    def all_action_masks(self) -> Any:
        return self.env.action_masks() if hasattr(self.env, "action_masks") else None

    @interruptible
    def call(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        self.status[WHERE], self._masks = VECTOR_ENV, None
        return self.call_envs(name, arguments, keywords)

    def call_envs(self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        return [attributes.call(self.env, name, arguments, keywords)]

    def set_attr(self, name: str, value: Any) -> None:
        self.set_in_envs(name, value)
        self._attributes[name], self._masks = value, None

    def set_in_envs(self, name: str, value: Any) -> None:
        setattr(attributes.holder_to_set(self.env, name), name, value)

    @interruptible
    def render(self, lanes: Indices) -> list[Any]:
        self.env.render()
        return []

    @interruptible
    def pictures(self, lanes: Indices) -> list[Any]:
        frames = self.all_pictures()
        if hasattr(frames, "ndim"):
            frames = to_numpy(frames)
            frames = frames if frames.ndim > 3 else frames[None]
        elif not isinstance(frames, list | tuple):
            return [frames] * len(lanes)
        if len(frames) == self.num_envs:
            return [frames[lane] for lane in lanes.tolist()]
        count = "one picture" if len(frames) == 1 else f"{len(frames)} pictures"
        raise ValueError(
            f"video: render() gives {count} for all {self.num_envs} envs, and each episode needs its own. "
            "Make the env with num_envs=1, or use the simulator's own way to record videos"
        )

    def all_pictures(self) -> Any:
        """Return a picture of each env, or else what the env renders."""
        if not hasattr(self.env, "render"):
            raise ValueError(f"video: {type(self.env).__name__} has no render(), so its envs give no pictures")
        return self.env.render()

    def over(self, copies: Sequence[Any]) -> Envs:
        return type(self)(Supply(copies), self.arrays.kind, self.autoreset)

    def state(self) -> dict[str, Any]:
        return self.arrays.state() | {
            "autoreset": self.autoreset,
            "is_first": self._is_first,
            "is_last": self._is_last,
            "resets_by_hand": self._resets_by_hand,
            "seeds_episodes": self.seeded,
            "was_seeded": self._was_seeded,
            "action": self._action,
            "obs": None if self._obs is None else self.observations.nest(self._obs),
            "info": self._info,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.arrays.restore(state)
        self.autoreset = state["autoreset"] or self.autoreset
        self._is_first, self._is_last = state["is_first"], state["is_last"]
        self._resets_by_hand, self.seeded = state["resets_by_hand"], state["seeds_episodes"]
        self._was_seeded, self._action, self._info = state["was_seeded"], state["action"], state["info"]
        self._obs = self.own_obs = self._masks = None
        if state["obs"] is not None:
            self.learn_from(state["obs"])
            self._obs = self.observations.conform(state["obs"], self.num_envs)

    def close(self) -> None:
        self._supply.close()


def warn_of_no_final_obs(env: Any) -> None:
    name = type(env).__name__
    Notice.NO_FINAL_OBS.warn(f"env: {name} gives no final observations, so its episodes have has_final_obs false")


def check_steps_all(env: Any, count: int) -> int:
    """Return `count`, unless a step of the env is for fewer envs than that."""
    inner = getattr(env, "unwrapped", env)
    if getattr(inner, "is_async", False) or getattr(inner, "batch_size", count) != count:
        raise ValueError(
            f"env: expected a vector env that steps all its {count} envs, got one with a smaller batch_size"
        )
    return count
