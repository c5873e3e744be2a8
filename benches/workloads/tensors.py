"""Thousands of envs that are tensors: collecting, adding and sampling. With a GPU, the same rows on it."""

import itertools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

import rollstore as rs
from benches.harness import OURS, Bench, Contender, Measure, expect

_OBS, _ACTIONS, _LENGTH, _LANE, _BATCH = 48, 12, 200, 256, 32_768
_FEW_ENVS = 32
_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class _Linear:
    """A linear system in each env. Episodes end at different times, and it resets within the step."""

    metadata = {"autoreset_mode": "SameStep"}  # noqa: RUF012
    single_observation_space = spaces.Box(-np.inf, np.inf, (_OBS,), np.float32)
    single_action_space = spaces.Box(-1, 1, (_ACTIONS,), np.float32)

    def __init__(self, num_envs: int, device: str) -> None:
        self.num_envs, self._inputs = num_envs, torch.randn(_ACTIONS, _OBS, device=device) / 10
        self._first = torch.randn(num_envs, _OBS, device=device)
        self._time = torch.arange(num_envs, device=device) % _LENGTH

    def reset(self, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        self._state = self._first.clone()
        return self._state, {}

    def step(self, action: torch.Tensor) -> tuple[Any, ...]:
        final = torch.addmm(self._state, action, self._inputs, beta=0.95)
        self._time = (self._time + 1) % _LENGTH
        truncated = self._time == 0
        self._state = torch.where(truncated[:, None], self._first, final)
        return self._state, -final[:, 0].abs(), torch.zeros_like(truncated), truncated, {"final_obs": final}


class _Tables:
    """What people write by hand: a tensor of shape (steps, envs, ...) for each field."""

    def __init__(self, step: tuple[Any, ...]) -> None:
        self.tables = {key: torch.stack([values] * _LANE) for key, values in zip(_KEYS, step, strict=True)}
        self._at = 0

    def add(self, *step: Any) -> None:
        for table, values in zip(self.tables.values(), step, strict=True):
            table[self._at] = values
        self._at = (self._at + 1) % _LANE

    def add_in_place(self, before: Any, action: Any, result: tuple[Any, ...]) -> None:
        """Add what an env's step returned, and choose each `next_obs` straight into its table."""
        obs, reward, terminated, truncated, info = result
        tables, at = self.tables, self._at
        tables["obs"][at] = before
        tables["action"][at] = action
        tables["reward"][at] = reward
        tables["terminated"][at] = terminated
        tables["truncated"][at] = truncated
        torch.where((terminated | truncated)[:, None], info["final_obs"], obs, out=tables["next_obs"][at])
        self._at = (at + 1) % _LANE


def run(bench: Bench) -> None:
    envs = bench.size(4096, quick=128)
    cores = torch.get_num_threads()
    for device, threads in [("cpu", cores), ("cpu", 1), *[("cuda", 1)] * torch.cuda.is_available()]:
        torch.set_num_threads(threads)
        where = ", on the GPU" if device == "cuda" else ", torch on one thread" * (threads < cores)
        jobs = {
            f"a step of {envs:,} envs with its policy, stored{where}": _collecting,
            f"adding a step of {envs:,} envs{where}": _adding,
        }
        if device == "cuda" or threads == cores:  # Our sampler has threads of its own.
            jobs[f"a batch of {_BATCH:,}{where}"] = _sampling
            jobs[f"a step of {10 * envs:,} envs, beside one of {envs:,}{where}"] = _growth
        if device == "cuda" or threads == 1:
            jobs[f"adding a step of {_FEW_ENVS} envs to a buffer with device={device!r}{where}"] = _adding_on_device
        for title, contenders in jobs.items():
            if bench.wants(title):
                with bench.attempt(title), torch.no_grad():
                    bench.report(title, "µs", bench.alternate(contenders(bench, envs, device), rounds=11))


def _timed(bench: Bench, call: Callable[[], object], device: str, calls: int = 16, per: int = 1) -> Measure:
    def several() -> None:
        for _ in range(calls):
            call()
        if device == "cuda":
            torch.cuda.synchronize()

    return bench.timed(several, per=calls * per, length=0.1)


def _place(device: str) -> str | None:
    """A buffer's `device`: none on the CPU, where its own memory is faster than tensors."""
    return None if device == "cpu" else device


def _buffer(envs: int, place: str | None) -> rs.ReplayBuffer:
    both = _Linear.single_observation_space, _Linear.single_action_space
    return rs.ReplayBuffer(_LANE * envs, *both, num_envs=envs, device=place)


def _policy(device: str) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(_OBS, _ACTIONS), torch.nn.Tanh()).to(device)


def _stepper(envs: int, device: str) -> Callable[[], tuple[Any, ...]]:
    env, policy = _Linear(envs, device), _policy(device)
    obs = env.reset()[0]

    def step() -> tuple[Any, ...]:
        nonlocal obs
        before, action = obs, policy(obs)
        obs, reward, terminated, truncated, info = env.step(action)
        next_obs = torch.where((terminated | truncated)[:, None], info["final_obs"], obs)
        return before, action, reward, next_obs, terminated, truncated

    return step


def _collector(bench: Bench, envs: int, device: str) -> Measure:
    buffer = _buffer(envs, _place(device))
    collector = rs.Collector(_Linear(envs, device), _policy(device), buffer, arrays="torch")
    collector.collect(steps=_LANE * envs)
    batch = rs.Sampler(buffer, 4096, device=device).sample()
    expect(torch.equal(batch["reward"], -batch["next_obs"][:, 0].abs()), "each step's own next_obs")
    return _timed(bench, lambda: collector.collect(steps=16 * envs), device, calls=1, per=16)


def _torch_loop(bench: Bench, envs: int, device: str) -> Measure:
    tables = _Tables(_stepper(envs, device)())
    env, policy = _Linear(envs, device), _policy(device)
    obs = env.reset()[0]

    def step() -> None:
        nonlocal obs
        action = policy(obs)
        result = env.step(action)
        tables.add_in_place(obs, action, result)
        obs = result[0]

    return _timed(bench, step, device)


def _collecting(bench: Bench, envs: int, device: str) -> list[Contender]:
    return [
        Contender(OURS, _collector(bench, envs, device), "ours"),
        Contender("a torch loop", _torch_loop(bench, envs, device)),
    ]


def _growth(bench: Bench, envs: int, device: str) -> list[Contender]:
    return [
        *_collecting(bench, 10 * envs, device),
        Contender(f"rollstore with {envs:,}", _collector(bench, envs, device), "reference"),
    ]


def _filled(envs: int, device: str, place: str | None) -> tuple[list[tuple[Any, ...]], rs.ReplayBuffer, _Tables]:
    """Eight steps that follow on in a circle, and both stores full of them."""
    step = _stepper(envs, device)
    steps = [list(step()) for _ in range(8)]
    steps[-1][3] = steps[0][0].clone()
    buffer, tables = _buffer(envs, place), _Tables(tuple(steps[0]))
    for own in itertools.islice(itertools.cycle(steps), _LANE):
        buffer.add(*own)
        tables.add(*own)
    return [tuple(own) for own in steps], buffer, tables


def _adding(bench: Bench, envs: int, device: str) -> list[Contender]:
    return _adders(bench, envs, device, _place(device))


def _adding_on_device(bench: Bench, envs: int, device: str) -> list[Contender]:
    return _adders(bench, _FEW_ENVS, device, device)


def _adders(bench: Bench, envs: int, device: str, place: str | None) -> list[Contender]:
    steps, buffer, tables = _filled(envs, device, place)

    def adding(store: Any) -> Measure:
        stream = itertools.cycle(steps)
        return _timed(bench, lambda: store.add(*next(stream)), device)

    return [Contender(OURS, adding(buffer), "ours"), Contender("torch writes", adding(tables))]


def _sampling(bench: Bench, envs: int, device: str) -> list[Contender]:
    _, buffer, tables = _filled(envs, device, _place(device))
    sampler, flat = rs.Sampler(buffer, _BATCH, device=device), [t.flatten(0, 1) for t in tables.tables.values()]

    def by_hand() -> Any:
        rows = torch.randint(len(flat[0]), (_BATCH,), device=device)
        return [table.index_select(0, rows) for table in flat]

    expect([len(values) for values in sampler.sample().values()] == [_BATCH] * len(by_hand()), "the same fields")
    contenders = [
        Contender(OURS, _timed(bench, sampler.sample, device, calls=4), "ours"),
        Contender("index_select", _timed(bench, by_hand, device, calls=4)),
    ]
    if device == "cpu" and bench.wants_peer("flashbax"):
        with bench.attempt("flashbax", "peer"):
            contenders.append(Contender("flashbax", _timed(bench, _flashbax(tables), device, calls=4)))
    return contenders


def _flashbax(tables: _Tables) -> Callable[[], object]:
    """Its flat buffer, compiled. Like ours it stores each observation once, and the arrays that it gives stay JAX's."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    import flashbax
    import jax

    fields = {key: jax.numpy.asarray(table.numpy()) for key, table in tables.tables.items() if key != "next_obs"}
    envs = fields["reward"].shape[1]
    buffer = flashbax.make_flat_buffer(_LANE * envs, 2, _BATCH, add_sequences=True, add_batch_size=envs)
    state = buffer.init(jax.tree.map(lambda table: table[0, 0], fields))
    state = buffer.add(state, jax.tree.map(lambda table: table.swapaxes(0, 1), fields))

    def sample(state: Any, key: Any) -> Any:
        key, own = jax.random.split(key)
        pair = buffer.sample(state, own).experience
        return pair.first | {"next_obs": pair.second["obs"]}, key

    compiled, key = jax.jit(sample), jax.random.key(0)

    def draw() -> object:
        nonlocal key
        batch, key = jax.block_until_ready(compiled(state, key))
        return batch

    return draw
