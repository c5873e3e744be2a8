"""What imitation and goal-reaching ask for: action chunks, goals, and some leaves of an observation."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.lib.stride_tricks import sliding_window_view
from stable_baselines3 import HerReplayBuffer

import rollstore as rs
from benches import ours
from benches.harness import OURS, Bench, Contender, expect
from benches.results import Role
from benches.steps import KEYS, Array, Steps
from benches.store import Batch
from benches.tables import count

_SIZE, _CHUNK = 256, 16
_RELABELLED = 0.8  # Stable-Baselines3's default of four new goals for each real one.
Draw = Callable[[], Batch]


def run(bench: Bench) -> None:
    torch.set_num_threads(1)
    rows = bench.size(10**6, quick=10**4)
    for title, compare in {
        f"2 observations and {_CHUNK} actions with masks, {_SIZE} of {count(rows)}": _chunks,
        f"a future goal, {_SIZE} of {count(rows)}": _goals,
        f"hindsight replay with rewards, {_SIZE} of {count(rows // 5)}": _hindsight,
        f"the state beside a camera, {_SIZE} of {count(rows // 20)}": _leaf,
    }.items():
        if bench.wants(title):
            with bench.attempt(title):
                draws = compare(bench, rows)
                contenders = [Contender(name, bench.timed(draw), role, config) for name, role, config, draw in draws]
                bench.report(title, "µs", bench.alternate(contenders))


def _chunks(_bench: Bench, rows: int) -> list[tuple[str, Role, str, Draw]]:
    steps, integers = Steps.make(rows, length=200), np.random.default_rng(0).integers
    obs, action, length = steps["obs"], steps["action"], steps.length
    back, on = np.arange(-1, 1), np.arange(_CHUNK)
    sampler = rs.Sampler(ours.ring(steps), _SIZE, fields=["obs", "action"], offsets={"obs": back, "action": on})

    def as_batch(*arrays: Array) -> Batch:
        return dict(zip(("obs", "action", "obs_is_pad", "action_is_pad"), map(torch.from_numpy, arrays), strict=True))

    def clipped() -> Batch:
        at = integers(rows, size=(_SIZE, 1))
        first = at - at % length
        before, after = at + back, at + on
        inside = np.maximum(before, first), np.minimum(after, first + (length - 1))
        return as_batch(obs.take(inside[0], 0), action.take(inside[1], 0), inside[0] != before, inside[1] != after)

    # Each episode is padded beforehand, so that a window is one stretch of memory, and its mask a row of a table.
    def windows(column: Array, padding: tuple[int, int]) -> Array:
        padded = np.pad(column.reshape(-1, length, column.shape[1]), ((0, 0), padding, (0, 0)), "edge")
        return np.moveaxis(sliding_window_view(padded, sum(padding) + 1, axis=1), -1, 2)

    tables, times = (windows(obs, (1, 0)), windows(action, (0, _CHUNK - 1))), np.arange(length)[:, None]
    masks = times + back < 0, times + on >= length

    def padded() -> Batch:
        episode, time = np.divmod(integers(rows, size=_SIZE), length)
        return as_batch(tables[0][episode, time], tables[1][episode, time], *(mask.take(time, 0) for mask in masks))

    for draw in (sampler.sample, clipped, padded):
        batch = {key: values.numpy() for key, values in draw().items()}
        at = batch["action"][:, :1, 0].astype(int)
        expect(
            np.array_equal(batch["action"], action[np.minimum(at + on, at // length * length + length - 1)]), "chunks"
        )
        expect(np.array_equal(batch["obs"], obs[np.maximum(at + back, at // length * length)]), "histories")
        expect(np.array_equal(batch["action_is_pad"], at % length + on >= length), "masks")
    return [
        (OURS, "ours", "", sampler.sample),
        ("NumPy", "peer", "", clipped),
        ("NumPy", "peer", "padded copy", padded),
    ]


def _goals(_bench: Bench, rows: int) -> list[tuple[str, Role, str, Draw]]:
    steps, rng = Steps.make(rows, length=200), np.random.default_rng(0)
    buffer = ours.ring(steps)
    sampler = rs.Sampler(buffer, _SIZE, goals={"goal": rs.Goals(future=1)})

    def by_hand() -> Batch:
        at = rng.integers(rows, size=_SIZE)
        ahead = (rng.random(_SIZE) * (steps.length - at % steps.length)).astype(np.int64)
        arrays = {key: column.take(at, 0) for key, column in steps.columns.items()}
        arrays |= {"goal": steps["next_obs"].take(at + ahead, 0), "goal_steps": ahead + 1}
        return {key: torch.from_numpy(values) for key, values in arrays.items()}

    for batch in (sampler.sample(), by_hand()):
        reached = batch["action"][:, 0].long() + batch["goal_steps"] - 1
        expect(np.array_equal(batch["goal"], steps["next_obs"][reached]), "a later observation")
    plain = rs.Sampler(buffer, _SIZE).sample
    return [(OURS, "ours", "", sampler.sample), ("NumPy", "peer", "", by_hand), ("no goal", "reference", "", plain)]


def _reward(achieved: Array, desired: Array, _info: Any = None) -> Array:
    return -(np.linalg.norm(achieved - desired, axis=-1) > 0.05).astype(np.float32)


def _hindsight(_bench: Bench, rows: int) -> list[tuple[str, Role, str, Draw]]:
    """The shapes of FetchPush. Both sides call the same function for the rewards."""
    envs, length, rng = 100, 50, np.random.default_rng(0)
    sizes = {"achieved_goal": 3, "desired_goal": 3, "observation": 25}
    space = spaces.Dict({key: spaces.Box(0, 1, (size,)) for key, size in sizes.items()})
    action, times = spaces.Box(0, 1, (4,)), rows // 5 // envs // length * length or length
    env: Any = SimpleNamespace(env_method=lambda _name, *arguments, indices: [_reward(*arguments)])
    theirs = HerReplayBuffer((times + 1) * envs, space, action, env, "cpu", envs, handle_timeout_termination=False)
    buffer = rs.ReplayBuffer(2 * times * envs, space, action, num_envs=envs)
    observed = [{key: rng.random((envs, size), np.float32) for key, size in sizes.items()} for _ in range(times + 1)]
    for time in range(times):
        acted, reward, done = (
            rng.random((envs, 4), np.float32),
            -np.ones(envs),
            np.full(envs, time % length == length - 1),
        )
        buffer.add(observed[time], acted, reward, observed[time + 1], done, np.zeros(envs, bool))
        theirs.add(observed[time], observed[time + 1], acted, reward, done, [{}] * envs)  # type: ignore[arg-type]

    def relabel(batch: dict[str, Any]) -> Batch:
        some, goal = slice(int(_RELABELLED * _SIZE)), batch["goal"].numpy()
        for key in ("obs", "next_obs"):
            batch[key]["desired_goal"].numpy()[some] = goal[some]
        batch["reward"].numpy()[some] = _reward(batch["next_obs"]["achieved_goal"].numpy()[some], goal[some])
        return batch

    sampler = rs.Sampler(buffer, _SIZE, goals={"goal": rs.Goals("obs/achieved_goal", future=1)}, transform=relabel)
    for draw, key in ((sampler.sample, "reward"), (lambda: theirs.sample(_SIZE)._asdict(), "rewards")):
        reached = np.mean([(draw()[key] == 0).float().mean() for _ in range(100)])
        expect(abs(reached - _RELABELLED * np.mean(1 / np.arange(1, length + 1))) < 0.01, "the share of goals reached")
    return [
        (OURS, "ours", "", sampler.sample),
        ("SB3", "peer", "HerReplayBuffer", lambda: theirs.sample(_SIZE)._asdict()),
    ]


def _leaf(bench: Bench, rows: int) -> list[tuple[str, Role, str, Draw]]:
    steps = Steps.make(rows // 20, length=100)
    camera = spaces.Box(0, 255, (64, 64, 3), np.uint8)

    def sampler(name: str, more: dict[str, spaces.Box]) -> Draw:
        space = spaces.Dict({"state": steps.space("obs"), **more})
        with rs.DatasetWriter(bench.scratch / name, space, steps.space("action")) as writer:
            pictures = {key: np.ones((steps.length, *camera.shape), np.uint8) for key in more}
            for episode in steps.episodes():
                nested = {key: {"state": episode[key], **pictures} for key in ("obs", "next_obs")}
                writer.add_episode({key: episode[key] for key in KEYS} | nested)
        return rs.Sampler(rs.Dataset(bench.scratch / name), _SIZE, fields=["obs/state", "action"]).sample

    return [
        (OURS, "ours", "", sampler("with", {"top": camera})),
        ("no camera", "reference", "", sampler("without", {})),
    ]
