"""Programs that use only the first release's public interface. `tests/release/record.py` runs them on a release."""

import hashlib
import importlib
import inspect
import typing

import click
import gymnasium as gym
import numpy as np
from gymnasium import spaces

import rollstore as rs

ORDERS = {"uniform": "uniform", "epoch": "epoch", "blocks": "blocks", "prioritized": rs.Prioritized(0.7, 0.5)}
DERIVED = ["step_id", "episode_id", "timestep", "init_obs", "return_to_go", "cost_to_go", "next_action"]
WINDOWS = {
    "plain": {},
    "n_step": {"n_step": 3, "gamma": 0.99},
    "stack": {"frame_stack": 4},
    "inside": {"sequence_length": 5, "boundary": "inside"},
    "pad": {"sequence_length": 7, "boundary": "pad", "n_step": 2, "gamma": 0.5, "frame_stack": 2},
    "cross": {"sequence_length": 9, "boundary": "cross"},
    "episode": {"sequence_length": "episode"},
    "derived": {"fields": ["obs", *DERIVED]},
    "large": {"batch_size": 2100, "fields": ["action", "reward", "step_id"]},
}
CASES = [f"{order} {window}" for order in ORDERS for window in WINDOWS] + ["uniform mix", "prioritized mix"]
PUBLIC_MODULES = [
    "rollstore",
    "rollstore.policies",
    *(f"rollstore.compat.{name}" for name in ("ding", "omnisafe", "openrl", "qlib")),
]


def write_dataset(path, episodes=300):
    """Values come from arithmetic, not from a generator whose stream a NumPy release may change."""
    observations = spaces.Dict(
        state=spaces.Box(-np.inf, np.inf, (3,), np.float64), image=spaces.Box(0, 255, (32, 32), np.uint8)
    )
    with rs.DatasetWriter(path, observations, spaces.Discrete(7), extras={"cost": ((), "float32")}) as writer:
        for number in range(episodes):
            t = np.arange(2 + number * 7 % 23)
            state = np.stack([t * 0 + number, t, t / 3], axis=1)
            image = (number + t[:, None, None] + np.arange(1024).reshape(32, 32)).astype(np.uint8)
            last = t[1:] == t[-1]
            episode = {
                "obs": {"state": state[:-1], "image": image[:-1]},
                "next_obs": {"state": state[1:], "image": image[1:]},
                "action": (number + t[1:]) % 7,
                "reward": (number * 31 + t[1:] * 17) % 101 / 7,
                "cost": np.float32(t[1:] % 3),
                "terminated": last & (number % 4 == 0),
                "truncated": last & (number % 4 == 1),
                "env": number % 3,
                "start": "unknown" if number % 11 == 5 else "reset",
                "has_final_obs": number % 13 != 6,
            }
            writer.add_episode(episode)
    return rs.Dataset(path)


def digest(value):
    """A short hash of a batch's keys, dtypes, shapes and bytes."""
    found = hashlib.sha256()
    for key, item in value.items():
        found.update(key.encode())
        found.update((digest(item) if isinstance(item, dict) else f"{item.dtype}{item.shape}").encode())
        found.update(b"" if isinstance(item, dict) else np.ascontiguousarray(item).tobytes())
    return found.hexdigest()[:16]


def sampler_of(source, order, window="plain"):
    return rs.Sampler(source, **{"batch_size": 600, **WINDOWS[window]}, order=ORDERS[order], seed=5, device=None)


def draw(sampler, count):
    """The digests of the next batches. Priorities are updated after each."""
    digests = []
    for _ in range(count):
        batch = sampler.sample()
        digests.append(digest(batch))
        if "weight" in batch:
            first = batch["step_id"].reshape(len(batch["weight"]), -1)[:, 0]
            sampler.update_priorities(batch["step_id"], first % 17 / 4 + 0.125)
    return digests


def _take_rows(batch, rows):
    return {key: _take_rows(item, rows) if isinstance(item, dict) else item[rows] for key, item in batch.items()}


def draw_sorted(sampler, count):
    """As `draw`, for a mix: without the order of its rows and the values of its ids, which 0.2.0 has changed."""
    digests = []
    for _ in range(count):
        batch = sampler.sample()
        episode, timestep, _ = batch["obs"]["state"].T
        if "weight" in batch:
            sampler.update_priorities(batch.pop("step_id"), (episode + timestep) % 17 / 4 + 0.125)
        digests.append(digest(_take_rows(batch, np.lexsort((timestep, episode)))))
    return digests


def draw_padded(sampler, count):
    """As `draw`, with the id -1 for padding. Before 0.2.0 that id was 0."""
    digests = []
    for _ in range(count):
        batch = sampler.sample()
        batch["step_id"] = np.where(batch["mask"], batch["step_id"], -1)
        digests.append(digest(batch))
        sampler.update_priorities(batch["step_id"], batch["step_id"][:, 0] % 17 / 4 + 0.125)
    return digests


def batches_of(data, case):
    """The digests of a case such as "uniform pad", which are the same in every release."""
    order, window = case.split()
    if window == "mix":
        return draw_sorted(sampler_of(mix_of(data), order), 8)
    if order == "prioritized" and window in ("pad", "episode"):
        return draw_padded(sampler_of(data, order, window), 8)
    return draw(sampler_of(data, order, window), 8)


def mix_of(data):
    return [(data.select(slice(0, 100)), 0.3), (data.select(slice(100, None)), 0.7)]


class Walk(gym.Env):
    """An episode's length and its observations follow from its seed."""

    observation_space, action_space = spaces.Box(0, 2**31, (2,), np.float64), spaces.Discrete(5)

    def __init__(self, fail_after=None):
        self.steps_left = fail_after

    def reset(self, *, seed=None, options=None):
        self.tag, self.t = seed, 0
        return np.array([seed, 0.0]), {}

    def step(self, action):
        if self.steps_left is not None:
            if self.steps_left == 0:
                raise RuntimeError("the simulator crashed")
            self.steps_left -= 1
        self.t += 1
        return np.array([self.tag, self.t], float), float(action), self.t > self.tag % 9, False, {"t": self.t}


def by_observation(obs):
    return obs.sum(axis=1).astype(np.int64) % 5


def table_of(source):
    return {key: source.episodes[key].tolist() for key in ("id", "seed", "length", "return", "env", "end")}


def runs(folder):
    """The episodes of each way to run a policy. A random policy's returns pin the workers' generators too."""
    found = {}
    for workers in (0, 2):
        options = {"num_envs": 4, "workers": workers, "seed": 11}
        for name, quota in {
            "steps": {"steps": 90},
            "episodes": {"episodes": 9},
            "each": {"episodes": [2, 0, 3, 1]},
        }.items():
            data = rs.collect(Walk, None, folder / f"{name}-{workers}", progress=False, **quota, **options)
            found[f"collect {name} {workers}"] = table_of(data)
        found[f"evaluate {workers}"] = table_of(rs.evaluate(Walk, None, episodes=9, **options))
        with rs.Collector(Walk, None, **options) as collector:
            for quota in ({"steps": 30}, {"episodes": 5}, {"steps": 7}, {"episodes": [1, 0, 2, 1]}):
                collector.collect(**quota)
            found[f"Collector {workers}"] = table_of(collector.totals)
    return found


def complete(path, env=Walk, **options):
    return rs.collect(env, by_observation, path, steps=200, num_envs=4, seed=3, progress=False, **options)


def _shown(default):
    return getattr(default, "__name__", None) or repr(default)


def _parameters(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [[p.name, p.kind.name, None if p.default is p.empty else _shown(p.default)] for p in parameters]


def rollout_options():
    """The keywords that `collect`, `evaluate` and `Collector` take through `**rollout`."""
    (options,) = typing.get_args(typing.get_type_hints(rs.evaluate)["rollout"])
    return sorted(options.__annotations__)


def signatures():
    """Each public name with its parameters, or None if it takes none that can be seen."""
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(thing) if callable(thing) else None
            for member, value in inspect.getmembers(thing) if inspect.isclass(thing) else ():
                home = getattr(getattr(value, "fget", value), "__module__", None) or ""
                if not member.startswith("_") and (home.startswith("rollstore") or member in ("add", "cut")):
                    found[f"{module.__name__}.{name}.{member}"] = _parameters(value) if callable(value) else None
    return found


def flags():
    """Each command's arguments in order, and its options by each spelling, with whether they take a value."""
    from rollstore.cli import main

    context = click.Context(main)
    commands = {"": main} | {name: main.get_command(context, name) for name in main.list_commands(context)}
    return {
        name: {
            "arguments": [p.name for p in command.params if isinstance(p, click.Argument)],
            "options": {
                spelling: not p.is_flag
                for p in command.params
                if isinstance(p, click.Option)
                for spelling in (*p.opts, *p.secondary_opts)
            },
        }
        for name, command in commands.items()
    }
