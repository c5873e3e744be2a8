"""What the dataset tests share: random spaces and values, exact comparison, and a plain model of a writer."""

import hashlib

import numpy as np
from gymnasium import spaces

import rollstore as rs

DTYPES = ["bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]
STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
NUMBER = spaces.Box(-np.inf, np.inf, (), np.float64)
CHOICE = spaces.Discrete(1000)


def box(dtype, shape):
    if dtype == "bool":
        return spaces.Box(0, 1, shape, bool)
    low, high = (-np.inf, np.inf) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, np.dtype(dtype).type)


def random_space(rng, depth=0):
    match rng.integers(9 if depth < 2 else 7):
        case 0 | 1:
            return box(DTYPES[rng.integers(12)], [(), (1,), (3,), (2, 3), (1, 2, 2)][rng.integers(5)])
        case 2:
            return box(DTYPES[rng.integers(12)], [(1025,), (33, 35)][rng.integers(2)])
        case 3:
            return spaces.Discrete(5, start=-2)
        case 4:
            return spaces.MultiDiscrete([[2, 3], [4, 5]])
        case 5:
            return spaces.MultiBinary([2, 3])
        case 6:
            return spaces.Text(12, min_length=0, charset='aé漢🙂\0" ')
        case 7:
            return spaces.Dict([(key, random_space(rng, depth + 1)) for key in ("z", "a é")[: rng.integers(1, 3)]])
    return spaces.Tuple([random_space(rng, depth + 1) for _ in range(rng.integers(1, 4))])


def random_value(space, rng):
    """For a Box, any bits at all, NaNs with payloads too; half of them are mostly zeros, and so compress."""
    if isinstance(space, spaces.Dict):
        return {key: random_value(item, rng) for key, item in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(random_value(item, rng) for item in space.spaces)
    if isinstance(space, spaces.Text):
        characters = sorted(space.character_set)
        return "".join(characters[at] for at in rng.integers(len(characters), size=rng.integers(space.max_length + 1)))
    if isinstance(space, spaces.Discrete):
        return np.array(space.start + rng.integers(space.n), space.dtype)
    if not isinstance(space, spaces.Box) or space.dtype == bool:
        return rng.integers(2, size=space.shape).astype(space.dtype)
    data = rng.integers(256, size=int(np.prod(space.shape)) * space.dtype.itemsize, dtype=np.uint8)
    data[40:] *= np.uint8(rng.integers(2))
    return data.view(space.dtype).reshape(space.shape)


def stack(values):
    first = values[0]
    if isinstance(first, dict):
        return {key: stack([value[key] for value in values]) for key in first}
    if isinstance(first, tuple):
        return tuple(stack(items) for items in zip(*values, strict=True))
    return np.array(values, object) if isinstance(first, str) else np.stack(values)


def pick(tree, index):
    if isinstance(tree, dict):
        return {key: pick(item, index) for key, item in tree.items()}
    return tuple(pick(item, index) for item in tree) if isinstance(tree, tuple) else tree[index]


def bits(value):
    """Something that is equal only for values of the same structure, dtype, shape and bits."""
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(bits(item) for item in value)
    if isinstance(value, np.ndarray | np.generic):
        return str(value.dtype), value.shape, bits(value.tolist()) if value.dtype == object else value.tobytes()
    return type(value).__name__, repr(value)


def assert_same(found, expected):
    assert bits(found) == bits(expected)


def episodes_of(source, without=()):
    episodes = (source.episode(position) for position in range(len(source.episodes["id"])))
    return [{key: value for key, value in episode.items() if key not in without} for episode in episodes]


def checksums(folder):
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}


def add_counting(target, start, length, end="terminated", **options):
    """An episode that sees start, start + 1, …, and is paid its observation."""
    for at in range(start, start + length):
        flags = [at == start + length - 1 and end == flag for flag in ("terminated", "truncated")]
        target.add(float(at), at % 1000, float(at), float(at + 1), *flags, **options)


def counting_dataset(path, lengths, **options):
    """Episode k starts at 100 k."""
    with rs.DatasetWriter(path, NUMBER, CHOICE, **options) as writer:
        for number, length in enumerate(lengths):
            add_counting(writer, 100 * number, length)
    return rs.Dataset(path)


class Model:
    """The contract's rules for episodes, on lists."""

    def __init__(self):
        self.started, self.open = [], {}

    def add(self, env, step):
        if env not in self.open or bits(self.open[env][-1]["next_obs"]) != bits(step["obs"]):
            self.open[env] = []
            self.started.append((env, self.open[env]))
        self.open[env].append(step)
        if step["terminated"] or step["truncated"]:
            self.cut(env)

    def cut(self, env):
        self.open.pop(env, None)

    def steps(self):
        return stack([step for _, steps in self.started for step in steps])

    def episodes(self):
        def episode(number, env, steps):
            end = next((flag for flag in ("terminated", "truncated") if steps[-1][flag]), "cut")
            total = float(sum(step["reward"].sum() for step in steps))
            line = {"id": number, "length": len(steps), "return": total, "start": "reset", "end": end, "env": env}
            return (
                stack(steps) | line | {"seed": None, "has_seed": False, "policy": 0, "task": -1, "has_final_obs": True}
            )

        return [episode(number, *found) for number, found in enumerate(self.started)]


class Run:
    """A random writer with random spaces, and its model."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.spaces = random_space(rng), random_space(rng)
        self.options = {
            "extras": {name: random_space(rng) for name in ("state", "log_prob")[: rng.integers(3)]},
            "reward_shape": [(), (), (3,), (2, 1)][rng.integers(4)],
        }
        self.num_envs = [None, 1, 3, 5][rng.integers(4)]
        self.compress = bool(rng.integers(2))
        self.model, self.last = Model(), {}

    def writer(self, path, **options):
        options = {"num_envs": self.num_envs, "compress": self.compress, **self.options, **options}
        return rs.DatasetWriter(path, *self.spaces, **options)

    def step(self, env):
        rng = self.rng
        follows = env in self.last and rng.random() < 0.9
        step = {
            "obs": self.last[env] if follows else random_value(self.spaces[0], rng),
            "action": random_value(self.spaces[1], rng),
            # Eighths add up exactly in any order.
            "reward": np.asarray(rng.integers(1, 99, size=self.options["reward_shape"]) / 8),
            "next_obs": random_value(self.spaces[0], rng),
            "terminated": np.array(rng.random() < 0.1),
            "truncated": np.array(rng.random() < 0.1),
        }
        self.last[env] = step["next_obs"]
        step |= {name: random_value(space, rng) for name, space in self.options["extras"].items()}
        self.model.add(env, step)
        return step

    def play(self, writer, rounds):
        rng, count = self.rng, self.num_envs or 1
        for _ in range(rounds):
            some = rng.permutation(count)[: rng.integers(1, count + 1)]
            envs = some if self.num_envs and rng.random() < 0.5 else None
            steps = [self.step(int(env)) for env in (range(count) if envs is None else envs)]
            given = stack(steps) if self.num_envs else steps[0]
            extras = {name: given[name] for name in self.options["extras"]}
            writer.add(*(given[key] for key in STEP_KEYS), extras=extras or None, envs=envs, autoreset="disabled")
            if rng.random() < 0.05:
                writer.cut(some)
                for env in some:
                    self.model.cut(env)
            if rng.random() < 0.05:
                writer.flush()

    def dataset(self, path, rounds=30):
        with self.writer(path) as writer:
            self.play(writer, rounds)
        return rs.Dataset(path)
