"""The contract of sampling in plain Python, and random histories that are written to it and to a real target alike.

Each observation and each step has a number of its own, from which all its values follow. 0 stands for zeros.
"""

from dataclasses import dataclass, field

import numpy as np
from gymnasium import spaces

from rollstore.nested import leaves

ACTIONS = spaces.Discrete(1 << 20)
STORED = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "cost", "hidden")
PIXELS = np.arange(32 * 33).reshape(32, 33) // 50


def vector(numbers):
    return np.stack([numbers, -0.5 * numbers], axis=-1).astype(np.float64)


def image(numbers):
    numbers = np.asarray(numbers)
    pixels = (PIXELS.astype(np.uint8) + numbers[..., None, None].astype(np.uint8)) * (numbers > 0)[..., None, None]
    pixels[..., -1, -1] = numbers >> 8
    return pixels


def nested(numbers):
    names = np.array([f"é{number}" if number else "" for number in np.ravel(numbers)], object)
    return {"camera": image(numbers), "rest": (np.asarray(numbers, np.int64), names.reshape(np.shape(numbers)))}


@dataclass(frozen=True)
class Kind:
    space: spaces.Space
    observe: object
    reward_shape: tuple = ()

    def arguments(self, envs):
        extras = {"cost": (self.reward_shape, "float64"), "hidden": ((2,), "int16")}
        return {"num_envs": envs, "extras": extras, "reward_shape": self.reward_shape}

    def per_agent(self, values):
        return np.multiply.outer(values, [1.0, -2.0]) if self.reward_shape else np.asarray(values, np.float64)

    def value(self, key, numbers):
        """What the model's number under a key stands for."""
        if key.endswith("is_pad"):
            return numbers
        if key == "episode_return":
            return -numbers if self.reward_shape else numbers
        if key.endswith("obs"):
            return self.observe(numbers)
        if key.endswith(("reward", "cost", "_to_go")):
            return self.per_agent(numbers)
        return np.stack([numbers, -numbers], axis=-1).astype(np.int16) if key.endswith("hidden") else numbers


CAMERA = spaces.Box(0, 255, PIXELS.shape, np.uint8)
KINDS = {
    "vector": Kind(spaces.Box(-np.inf, np.inf, (2,), np.float64), vector),
    "agents": Kind(spaces.Box(-np.inf, np.inf, (2,), np.float64), vector, (2,)),
    "image": Kind(CAMERA, image),
    "nested": Kind(spaces.Dict(camera=CAMERA, rest=spaces.Tuple((ACTIONS, spaces.Text(12, min_length=0)))), nested),
}


@dataclass
class Episode:
    id: int
    env: int
    origin: int  # The observations that its env had stored before.
    obs: list
    steps: list = field(default_factory=list)
    ended: bool = False
    unknown_start: bool = False
    in_buffer: bool = False
    lost: int = 0  # Its observations that were overwritten or cleared.


class History:
    """Writes random things to a buffer, whose lanes hold `lane` observations, or to a dataset's writer."""

    def __init__(self, rng, target, kind, lane=None):
        self.rng, self.target, self.kind, self.lane = rng, target, kind, lane
        self.episodes, self.open, self.count = [], {}, 0
        self.heads, self.floors = [0] * target.num_envs, [0] * target.num_envs
        self.paces = [1.0, *rng.uniform(0.1, 1, target.num_envs - 1)]
        self.ending = rng.choice([0.04, 0.15, 0.5])

    def advance(self, times):
        rare = self.clear if self.lane else self.target.flush
        odds = [0.85, 0.04, 0.04, 0.06, 0.01] if self.lane else [0.72, 0.04, 0.04, 0.1, 0.1]
        for choice in self.rng.choice(5, times, p=odds):
            (self.step, self.cut, self.jump, self.fragment, rare)[choice]()
        for episode in self.episodes if self.lane else ():
            oldest = max(self.floors[episode.env], self.heads[episode.env] - self.lane)
            episode.lost = max(0, oldest - episode.origin)

    def number(self):
        self.count += 1
        return self.count

    def begin(self, env):
        self.end(env)
        self.open[env] = Episode(len(self.episodes), env, self.heads[env], [self.number()], in_buffer=bool(self.lane))
        self.episodes.append(self.open[env])
        self.heads[env] += 1
        return self.open[env]

    def end(self, env):
        if env in self.open:
            self.open.pop(env).ended = True

    def extend(self, env, may_end=True):
        episode, number = self.open.get(env) or self.begin(env), self.number()
        ends = may_end and self.rng.random() < self.ending
        flags = [(True, False), (False, True), (True, True)][self.rng.integers(3)] if ends else (False, False)
        step = {"action": number, "reward": number % 7 / 4 - 0.5, "cost": float(number % 3), "hidden": number}
        episode.steps.append(step | {"terminated": flags[0], "truncated": flags[1]})
        episode.obs.append(number)
        self.heads[env] += 1
        if ends:
            self.end(env)
        return episode.steps[-1] | {"obs": episode.obs[-2], "next_obs": number}

    def columns(self, steps):
        return {key: self.kind.value(key, np.array([step[key] for step in steps])) for key in STORED}

    def step(self, envs=None):
        envs = envs or [env for env, pace in enumerate(self.paces) if self.rng.random() < pace]
        *values, cost, hidden = self.columns([self.extend(env) for env in envs]).values()
        self.target.add(*values, extras={"cost": cost, "hidden": hidden}, envs=envs)

    def some_env(self):
        return int(self.rng.integers(len(self.paces)))

    def cut(self):
        env = self.some_env()
        self.end(env)
        self.target.cut([env])
        return env

    def jump(self):
        """An `obs` that is not the last `next_obs`."""
        env = self.some_env()
        self.end(env)
        self.step([env])

    def fragment(self):
        """A whole episode, perhaps without its start or its final observation."""
        env, length = self.cut(), self.rng.integers(1, 7)
        if self.lane and len(self.heads) > 1:  # A buffer would put it elsewhere, or refuse it.
            env, length = int(np.argmin(self.heads)), min(length, self.lane - 1)
            self.target.cut([env])
        episode = self.begin(env)
        steps = self.columns([self.extend(env, may_end=step == length - 1) for step in range(length)])
        self.end(env)
        episode.unknown_start, has_final_obs = (self.rng.random(2) < 0.5).tolist()
        episode.obs[-1] *= has_final_obs
        start = "unknown" if episode.unknown_start else "reset"
        self.target.add_episode(steps | {"env": env, "start": start, "has_final_obs": has_final_obs})

    def clear(self):
        self.floors = [max(0, head - 1) for head in self.heads]
        self.target.clear()


def random_window(rng):
    """A sampler's arguments, but for the order. `action` is always there, because it names the step."""
    options = {"n_step": int(rng.choice([1, 1, 2, 4])), "frame_stack": int(rng.choice([1, 1, 2, 4]))}
    if options["n_step"] > 1 or rng.random() < 0.3:
        options["gamma"] = 0.5
    shape = rng.choice(["step", "inside", "pad", "cross", "episode"])
    if shape == "episode":
        options["sequence_length"] = "episode"
    elif shape != "step":
        options |= {"sequence_length": int(rng.integers(1, 7)), "boundary": str(shape)}
    odds = dict.fromkeys((*STORED[2:], "episode_id", "timestep"), 0.7)
    odds |= dict.fromkeys(("init_obs", "return_to_go", "cost_to_go", "next_action", "next_hidden", "next_reward"), 0.12)
    odds |= dict.fromkeys(("prev_action", "prev_hidden", "prev_reward", "prev_terminated", "prev_obs"), 0.1)
    odds |= dict.fromkeys(("steps_left", "final_obs", "episode_length", "episode_return", "episode_env"), 0.05)
    odds |= {"discounted_return_to_go": 0.15} if "gamma" in options else {}
    if rng.random() < 0.85:
        options["fields"] = ["obs", "action", "step_id", *(key for key, odd in odds.items() if rng.random() < odd)]
    if shape != "episode" and rng.random() < 0.2:
        options["stride"] = int(rng.integers(2, 4))
    if shape != "step" and "final_obs" not in options.get("fields", ()) and rng.random() < 0.25:
        options["include_final"] = True
    elif rng.random() < 0.35:
        options |= random_offsets(rng, options)
    return options


def random_offsets(rng, options):
    """Those of `action` start with 0."""

    def steps():
        return rng.integers(-4, 6, rng.integers(1, 5)).tolist()

    if rng.random() < 0.3:
        return {"offsets": [0, *steps()], "pad_mode": str(rng.choice(["edge", "zeros"]))}
    movable = [key for key in keys_of(options) if key.removeprefix("prev_") in (*STORED, "discount")]
    offsets = {key: [0] * (key == "action") + steps() for key in movable if key == "obs" or rng.random() < 0.4}
    return {"offsets": offsets, "pad_mode": {key: "zeros" for key in offsets if rng.random() < 0.5} or "edge"}


def keys_of(options):
    offsets = options.get("offsets")
    usual = [key for key in STORED if key != "next_obs" or offsets is None or key in offsets]
    keys = list(options.get("fields", usual))
    keys += ["has_next"] * any(key.startswith("next_") and key != "next_obs" for key in keys)
    keys += ["discount"] * ("gamma" in options) + ["is_last"] * ("include_final" in options)
    keys += ["mask"] * (options.get("boundary") == "pad" or options.get("sequence_length") == "episode")
    keys += [f"{key}_is_pad" for key in offsets] if isinstance(offsets, dict) else ["is_pad"] * (offsets is not None)
    return keys + ["is_first"] * (options.get("boundary") == "cross")


class Missing(Exception):
    """Something that was asked for does not exist, or not yet."""


def need(condition):
    if not condition:
        raise Missing


def value(episode, time, key, options):
    """The value of one key at a step, or at the final observation."""
    length, stack, gamma = len(episode.steps), options.get("frame_stack", 1), options.get("gamma", 1)
    taken = episode.steps[time : time + options.get("n_step", 1)]
    end, from_reset = time + len(taken), not episode.lost and not episode.unknown_start
    need(time >= episode.lost)

    def frames(newest):
        need(from_reset or time - (stack - 1) >= episode.lost)
        if time == length and key == "next_obs":
            return [0] * stack if stack > 1 else 0
        return (
            [episode.obs[max(0, newest - age)] for age in reversed(range(stack))] if stack > 1 else episode.obs[newest]
        )

    if key in ("next_obs", "reward", "cost", "terminated", "truncated", "discount", "has_next"):
        need(episode.ended or len(taken) == options.get("n_step", 1))
    if key.endswith("_to_go") or key in ("steps_left", "final_obs", "episode_length", "episode_return", "episode_env"):
        need(episode.ended)
    match key:
        case "obs":
            return frames(time)
        case "next_obs":
            need(not taken or episode.obs[end] or taken[-1]["terminated"])
            return frames(end)
        case "init_obs" | "final_obs":
            need(from_reset if key == "init_obs" else episode.obs[-1])
            return episode.obs[0 if key == "init_obs" else -1]
        case "prev_obs":
            need(from_reset or time > episode.lost)
            return episode.obs[time - 1] if time else 0
        case "prev_action" | "prev_hidden" | "prev_reward" | "prev_terminated":
            return episode.steps[time - 1][key[5:]] if time else type(episode.steps[0][key[5:]])()
        case "next_action" | "next_hidden" | "next_reward":
            return episode.steps[end][key[5:]] if end < length else 0
        case "has_next":
            need(end < length or episode.ended)
            return end < length
        case "action" | "hidden":
            return taken[0][key] if taken else 0
        case "terminated" | "truncated":
            return bool(taken) and taken[-1][key]
        case "reward" | "cost":
            return sum(gamma**age * step[key] for age, step in enumerate(taken))
        case "discount":
            return float(gamma ** len(taken)) if taken and not taken[-1]["terminated"] else 0.0
        case "return_to_go" | "cost_to_go":
            return sum(step["cost" if key == "cost_to_go" else "reward"] for step in episode.steps[time:])
        case "discounted_return_to_go":
            return sum(gamma**age * step["reward"] for age, step in enumerate(episode.steps[time:]))
        case "episode_return":
            need(from_reset or not episode.in_buffer)
            return sum(step["reward"] for step in episode.steps)
    plain = {"episode_id": episode.id, "episode_length": length, "episode_env": episode.env, "step_id": 0}
    plain |= {"timestep": time, "steps_left": length - time, "is_first": time == 0, "is_last": time == length}
    return (plain | {"mask": True})[key]


def around(episode, time, key, options):
    """The value of one key, with the axis of its offsets if it has any."""
    offsets, modes, length = options.get("offsets"), options.get("pad_mode", "edge"), len(episode.steps)
    is_pad = key.endswith("is_pad")
    if isinstance(offsets, dict):
        offsets = offsets.get(key.removesuffix("_is_pad"))
    if offsets is None or not (is_pad or key.removeprefix("prev_") in (*STORED, "discount")):
        return value(episode, time, key, options)
    need(all(max(time + by, 0) >= episode.lost and (time + by < length or episode.ended) for by in offsets))
    if is_pad:
        return [not 0 <= time + by < length for by in offsets]
    value(episode, time, key, options)  # The drawn step must have it too.
    nearest = [value(episode, min(max(time + by, 0), length - 1), key, options) for by in offsets]
    is_edge = (modes.get(key, "edge") if isinstance(modes, dict) else modes) == "edge"
    inside = [is_edge or 0 <= time + by < length for by in offsets]
    return [found if keep else np.zeros_like(found).tolist() for found, keep in zip(nearest, inside, strict=True)]


def cell(episode, time, options, keys):
    """The values of one position in a batch, or None if something that was asked for does not exist."""
    try:
        need(episode.ended or time + options.get("n_step", 1) <= len(episode.steps))
        values = {key: around(episode, time, key, options) for key in keys}
    except Missing:
        return None
    is_start = time < len(episode.steps) and time % options.get("stride", 1) == 0
    return values | {"number": episode.steps[time]["action"] if is_start else None}


def windows(episodes, options):
    """Every window that can be drawn, as a list of cells, under the number of its first step."""
    keys, length, boundary = keys_of(options), options.get("sequence_length", 1), options.get("boundary", "inside")
    chains, found = {}, {}
    for episode in episodes:
        cells = [cell(episode, time, options, keys) for time in range(len(episode.steps))]
        if (
            "include_final" in options
            and episode.ended
            and cells[-1]
            and (episode.obs[-1] or episode.steps[-1]["terminated"])
        ):
            cells.append(cell(episode, len(episode.steps), options, keys))
        if length != "episode" or episode.ended:
            chains.setdefault(episode.env if boundary == "cross" else (episode.id,), []).extend(cells)
    for chain in chains.values():
        for start in range(1 if length == "episode" else len(chain)):
            window = [*(chain if length == "episode" else chain[start : start + length]), None]
            window = window[: window.index(None)]
            if window and window[0]["number"] and (length == "episode" or boundary == "pad" or len(window) == length):
                found[window[0]["number"]] = window
    return found


def check_batch(batch, expected, options, kind):
    """Compare all of a batch with the model's windows, and return the number of each one's first step."""
    keys, length = keys_of(options), options.get("sequence_length")
    assert batch.keys() - {"step_id", "weight"} == set(keys) - {"step_id"}
    drawn = batch["action"].reshape(len(batch["action"]), -1)[:, 0]
    assert set(drawn.tolist()) <= expected.keys()
    numbers, rows = np.unique(drawn, return_inverse=True)
    chosen = [expected[number] for number in numbers.tolist()]
    width = max(map(len, chosen)) if length == "episode" else length or 1
    for key in set(keys) - {"step_id"}:
        zero = np.full_like(chosen[0][0][key], key.endswith("is_pad")).tolist()
        table = np.array([[step[key] for step in window] + [zero] * (width - len(window)) for window in chosen])
        wanted, got = leaves(kind.value(key, table[:, 0] if length is None else table), key), leaves(batch[key], key)
        assert got.keys() == wanted.keys()
        for name, values in wanted.items():
            assert got[name].dtype == (np.float32 if values.dtype == np.float64 else values.dtype), name
            is_rounded = name == "discounted_return_to_go"
            assert (np.allclose if is_rounded else np.array_equal)(got[name], values[rows]), name
    return drawn
