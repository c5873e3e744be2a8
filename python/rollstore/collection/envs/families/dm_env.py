"""Envs with the interface of `dm_env`, such as dm_control's and bsuite's."""

from __future__ import annotations

import string
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rollstore.arrays import ArrayKind
from rollstore.collection.envs.arrays import reals
from rollstore.collection.envs.base import Arrived, is_from
from rollstore.collection.envs.copying import generators_in, set_stream
from rollstore.collection.envs.results import step_columns, without_unit_axis
from rollstore.collection.envs.serial import Infos, SerialEnvs
from rollstore.collection.envs.supply import Supply
from rollstore.collection.options import Autoreset
from rollstore.interrupts import interruptible
from rollstore.storage.block import Columns, Indices
from rollstore.storage.spaces import widest_space

# A spec gives no length. This one bounds random actions, and longer text is stored whole.
_TEXT_LENGTH = 1 << 10
# It has one character for each byte, so any bytes come back as they were.
_BYTES_AS_TEXT = "latin-1"


class DmEnvs(SerialEnvs):
    """Their `reset` takes no seed, so the generators that an env holds are seeded before it."""

    def __init__(self, supply: Supply, arrays: ArrayKind, autoreset: Autoreset | None = None) -> None:
        super().__init__(supply, arrays, autoreset)
        first = supply.envs[0]
        self._observation_spec, self._action_spec = first.observation_spec(), first.action_spec()
        self._has_text = _has_text(self.observation_space)
        self.seeds_replay = all(map(_has_only_task_generator, supply.envs))
        if self.seeds_replay:
            # Envs that share a generator draw from each other's streams.
            self.seeds_replay = len({id(env.task.random) for env in supply.envs}) == self.num_envs
        if hasattr(first, "control_timestep"):
            self.metadata = {"render_fps": 1 / first.control_timestep()}

    @staticmethod
    def recognises(env: Any) -> bool:
        """Wrappers need not subclass `dm_env.Environment`. One that gives it Gym's interface may pass on its specs."""
        if hasattr(env, "observation_space"):
            return False
        return callable(getattr(env, "observation_spec", None)) and callable(getattr(env, "action_spec", None))

    def spaces_of(self, env: Any) -> tuple[Space[Any], Space[Any]]:
        return _space_of("obs", env.observation_spec()), _space_of("action", env.action_spec())

    def expect_tasks(self) -> None:
        raise ValueError(
            "tasks: a dm_env's reset takes no arguments, so it cannot be given a task. "
            "Pass a list with one env for each task as env, and a list of counts as episodes"
        )

    def resetter(self, env: Any) -> Callable[[int | None, Any], Any]:
        is_suite_task, generators = _has_only_task_generator(env), generators_in(env)

        def reset(seed: int | None, task: Any) -> Any:
            if seed is None:
                return env.reset()
            if is_suite_task:
                env.task.random.seed(seed)
                return env.reset()
            for number, generator in enumerate(generators):
                set_stream(generator, np.random.SeedSequence([seed, number]))
            if callable(getattr(env, "seed", None)):
                env.seed(seed)
            return env.reset()

        return reset

    def stepper(self, env: Any) -> Callable[[Any], Any]:
        spec = env.action_spec()
        return lambda action: env.step(_map_specs(_to_env, spec, action))

    def read_reset(self, result: Any) -> tuple[Any, dict[str, Any]]:
        return self._observation_of(result), {}

    def read_steps(self, results: list[Any]) -> tuple[Columns, Infos]:
        if any(result.first() for result in results):
            raise ValueError("env.step: expected a MID or LAST step, got a FIRST one before the episode had ended")
        discounts = without_unit_axis(reals("discount", [result.discount for result in results]))
        if discounts.ndim != 1:
            raise ValueError(f"discount: expected one number for each step, got shape {discounts.shape[1:]}")
        is_last = np.array([result.last() for result in results])
        terminated = is_last & (discounts == 0)
        truncated = is_last & ~terminated

        columns = self.observations.stack([self._observation_of(result) for result in results])
        columns |= step_columns([result.reward for result in results], list(terminated), list(truncated))
        columns["reward"] = without_unit_axis(columns["reward"])
        columns["env_discount"] = discounts
        return columns, [{} for _ in results]

    def _observation_of(self, result: Any) -> Any:
        if self._has_text:
            return _map_specs(_from_env, self._observation_spec, result.observation)
        return result.observation

    @interruptible
    def render(self, lanes: Indices) -> list[Any]:
        return [_frame_of(self.originals[lane]) for lane in lanes]

    # For a `Recorder`.

    def restarting(self) -> NDArray[np.bool_]:
        """A step outside an episode starts one."""
        return np.ones(1, np.bool_)

    def check_action(self, action: Any) -> None:
        self._columns_of(action)

    def follow_step(self, action: Any, lanes: Indices) -> Any:
        sent: Columns = {}
        if len(lanes):
            sent = self._columns_of(action)
        result = self._step_as_told(action)
        if result.first():
            self.arrived.append(self._starts_of(self.all_lanes, [result]))
            return result
        if not len(lanes):
            raise RuntimeError(
                "Recorder: the env is in an episode whose start was not recorded. Call the Recorder's reset() first"
            )
        own, infos = self.read_steps([result])
        self.arrived.append(Arrived.of_steps(lanes, own, sent, infos))
        return result

    def _columns_of(self, action: Any) -> Columns:
        return self.actions.stack([_map_specs(_from_env, self._action_spec, action)])

    @interruptible
    def _step_as_told(self, action: Any) -> Any:
        return self.originals[0].step(action)


def _has_only_task_generator(env: Any) -> bool:
    """Whether it is a task like those of dm_control's suite, which draw from `task.random` and from nothing else."""
    task = getattr(env, "task", None)
    if not is_from("dm_control.suite", task):
        return False
    return generators_in(env) == [env.task.random]


def _frame_of(env: Any) -> Any:
    if hasattr(env, "render"):
        return env.render()
    if not hasattr(env, "physics"):
        raise ValueError(f"render: expected an env with a render method or with physics, got a {type(env).__name__}")
    if env.physics.model.ncam:
        return env.physics.render(camera_id=0)
    return env.physics.render()


def _space_of(name: str, spec: Any) -> Space[Any]:
    if isinstance(spec, Mapping):
        # Gymnasium would sort the keys of a dict.
        return spaces.Dict([(key, _space_of(f"{name}/{key}", part)) for key, part in spec.items()])
    if isinstance(spec, list | tuple):
        return spaces.Tuple([_space_of(f"{name}/{position}", part) for position, part in enumerate(spec)])
    if not (hasattr(spec, "shape") and hasattr(spec, "dtype")):
        raise TypeError(f"{name}: expected an Array spec, or a dict, list or tuple of them, got {spec!r:.80}")
    if hasattr(spec, "string_type"):
        return _text_space(spec.shape)
    if hasattr(spec, "num_values"):
        return spaces.Discrete(spec.num_values)
    if hasattr(spec, "minimum"):
        low, high = (np.full(spec.shape, bound, spec.dtype) for bound in (spec.minimum, spec.maximum))
        return spaces.Box(low, high, spec.shape, spec.dtype)
    return widest_space(name, spec.shape, spec.dtype)


def _text_space(shape: tuple[int, ...]) -> Space[Any]:
    if shape:
        return spaces.Tuple([_text_space(shape[1:]) for _ in range(shape[0])])
    return spaces.Text(_TEXT_LENGTH, min_length=0, charset=string.printable)


def _has_text(space: Space[Any]) -> bool:
    if isinstance(space, spaces.Dict):
        return any(map(_has_text, space.spaces.values()))
    if isinstance(space, spaces.Tuple):
        return any(map(_has_text, space.spaces))
    return isinstance(space, spaces.Text)


def _map_specs(function: Callable[[Any, Any], Any], spec: Any, value: Any) -> Any:
    """Call `function` on each array's spec and value, and nest the results as `spec` is nested.

    A part that is built otherwise than its spec is left as it is, for `Values` to refuse by name.
    """
    if isinstance(spec, Mapping):
        if not isinstance(value, Mapping) or value.keys() != spec.keys():
            return value
        return {key: _map_specs(function, part, value[key]) for key, part in spec.items()}
    if isinstance(spec, list | tuple):
        if not isinstance(value, list | tuple) or len(value) != len(spec):
            return value
        parts = [_map_specs(function, *pair) for pair in zip(spec, value, strict=True)]
        kind: Any = type(spec)
        if hasattr(spec, "_fields"):
            return kind(*parts)
        return kind(parts)
    return function(spec, value)


def _to_env(spec: Any, value: Any) -> Any:
    """Return a value of the space as the spec describes it. One without axes is a scalar, which can be a dict's key."""
    if getattr(spec, "string_type", None) is bytes:
        value = _map_strings(lambda text: text.encode(_BYTES_AS_TEXT), value)
    if isinstance(value, np.ndarray | np.generic) or hasattr(spec, "string_type"):
        return np.asarray(value, spec.dtype)[()]
    return value  # It is the tensor that `arrays` asks for.


def _from_env(spec: Any, value: Any) -> Any:
    if hasattr(spec, "string_type"):
        return _map_strings(_as_text, value)
    return value


def _as_text(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(_BYTES_AS_TEXT)
    return value


def _map_strings(function: Callable[[Any], Any], strings: Any) -> Any:
    """Call `function` on each string of an array, and return nested lists, or the one result if it has no axes."""
    return np.vectorize(function, otypes=[object])(np.asarray(strings, object)).tolist()
