"""Every window and derived key, under each order and on each kind of source, against the model."""

import numpy as np
import pytest

import rollstore as rs
from helpers.replay_model import ACTIONS, KINDS, History, check_batch, random_window, windows

ORDERS = ["uniform", "epoch", "blocks", "sequential", rs.Prioritized()]
PASSES = ORDERS[1:4]
SOME_KINDS = ["vector", "vector", "agents", "vector", "image", "nested"]


def start(seed):
    return np.random.default_rng(seed), KINDS[SOME_KINDS[seed % len(SOME_KINDS)]]


def buffer_history(rng, kind):
    envs, lane = int(rng.integers(1, 4)), int(rng.choice([2, 3, 7, 12, 20]))
    return History(rng, rs.ReplayBuffer(envs * lane, kind.space, ACTIONS, **kind.arguments(envs)), kind, lane)


def drawn_from(sampler, order, expected, options, kind):
    """Check a pass, or enough batches to meet every window, and return the last batch."""
    if not expected:
        with pytest.raises(rs.NothingToSample):
            sampler.sample()
        return None
    seen = []
    for count, batch in enumerate(sampler):
        seen += check_batch(batch, expected, options, kind).tolist()
        if order not in PASSES and (count == 30 or set(seen) == expected.keys()):
            seen = set(seen)
            break
    assert sorted(seen) == sorted(expected)
    return batch


def check_source(rng, source, episodes, kind, rounds):
    for _ in range(rounds):
        options = random_window(rng)
        expected = windows(episodes, options)
        for order in ORDERS:
            size = int(rng.integers(20, 40)) if order in PASSES else 300
            sampler = rs.Sampler(source, size, order=order, device=None, seed=int(rng.integers(99)), **options)
            print(order, options)
            batch = drawn_from(sampler, order, expected, options, kind)
            if batch and "step_id" in batch and isinstance(source, rs.Dataset):
                real = batch["action"] > 0
                assert "offsets" in options or np.array_equal(
                    source["action"][batch["step_id"][real]], batch["action"][real]
                )


def check_table(source, episodes):
    held = [episode for episode in episodes if episode.lost < len(episode.steps)]
    lasts = [episode.steps[-1] for episode in held]
    expected = {
        "id": [episode.id for episode in held],
        "env": [episode.env for episode in held],
        "length": [len(episode.steps) - episode.lost for episode in held],
        "start": ["unknown" if episode.lost or episode.unknown_start else "reset" for episode in held],
        "end": ["terminated" if last["terminated"] else "truncated" if last["truncated"] else "cut" for last in lasts],
        "has_final_obs": [episode.obs[-1] != 0 for episode in held],
    }
    assert {key: source.episodes[key].tolist() for key in expected} == expected
    assert len(source) == sum(expected["length"])
    for position, episode in enumerate(held):
        read, steps = source.episode(position), episode.steps[episode.lost :]
        assert read["action"].tolist() == [step["action"] for step in steps]
        assert read["return"] == read["reward"].sum() == source.episodes["return"][position]


@pytest.mark.parametrize("seed", range(36))
def test_buffers(seed):
    rng, kind = start(seed)
    history = buffer_history(rng, kind)
    for _ in range(3):
        history.advance(rng.integers(1, 40))
        check_table(history.target, history.episodes)
        check_source(rng, history.target, history.episodes, kind, rounds=3)


@pytest.mark.parametrize("seed", range(18))
def test_datasets_and_their_views(seed, tmp_path):
    rng, kind = start(seed)
    arguments = kind.arguments(int(rng.integers(1, 4)))
    with rs.DatasetWriter(tmp_path / "data", kind.space, ACTIONS, compress=seed // 6 != 1, **arguments) as writer:
        history = History(rng, writer, kind)
        history.advance(35)
        # Episodes that are open at a flush read as cut.
        writer.flush()
        data = rs.Dataset(tmp_path / "data")
    for episode in history.episodes:
        episode.ended = True
    check_table(data, history.episodes)
    check_source(rng, data, history.episodes, kind, rounds=7)
    positions = rng.permutation(len(history.episodes))[: len(history.episodes) * 2 // 3 + 1]
    view = data.select(np.arange(len(history.episodes))[::-1]).select(len(history.episodes) - 1 - positions)
    check_source(rng, view, [history.episodes[position] for position in positions], kind, rounds=4)


@pytest.mark.parametrize("seed", range(24))
def test_samplers_follow_a_buffer_that_is_written(seed):
    rng, kind = start(seed)
    history = buffer_history(rng, kind)
    plans = [(order, random_window(rng)) for order in ORDERS]
    samplers = [rs.Sampler(history.target, 200, order=o, device=None, seed=seed, **options) for o, options in plans]
    for _ in range(12):
        history.advance(rng.choice([1, 1, 2, 5, 30]))
        for sampler, (order, options) in zip(samplers, plans, strict=True):
            print(order, options)
            drawn_from(sampler, order, windows(history.episodes, options), options, kind)


@pytest.mark.parametrize("seed", range(120))
def test_priorities_follow_a_buffer_that_is_written(seed):
    rng, kind = np.random.default_rng([seed, 1]), KINDS["vector"]
    history, options = buffer_history(rng, kind), random_window(rng)
    order = rs.Prioritized(alpha=0.5, beta=1)
    sampler = rs.Sampler(history.target, 400, order=order, device=None, seed=seed, **options)
    priorities, largest, ids = {}, 1.0, {}
    print(options)
    for _ in range(15):
        history.advance(rng.choice([1, 1, 1, 2, 5, 30]))
        expected = windows(history.episodes, options)
        priorities = {number: priorities.get(number, largest) for number in expected}
        drawable = {number: window for number, window in expected.items() if priorities[number]}
        if batch := drawn_from(sampler, order, drawable, options, kind):
            numbers, step_ids = (batch[key].reshape(400, -1)[:, 0].tolist() for key in ("action", "step_id"))
            least = min(priorities[number] for number in drawable)
            assert batch["weight"] == pytest.approx([(least / priorities[number]) ** 0.5 for number in numbers])
            for number, step_id in zip(numbers, step_ids, strict=True):
                assert ids.setdefault(number, step_id) == step_id
            assert len(set(ids.values())) == len(ids)
        # Some of these are stale by now.
        numbers = rng.choice(list(ids), 4).tolist() if ids else []
        values = rng.choice([0, 0.25, 0.5, 1, 2, 3], len(numbers)).tolist()
        sampler.update_priorities(np.array([ids[number] for number in numbers], np.int64), values)
        for number, value in zip(numbers, values, strict=True):
            if number in priorities:
                priorities[number], largest = value, max(largest, value)


@pytest.mark.parametrize(
    "options", [{"sequence_length": 1100, "boundary": "inside"}, {"sequence_length": 1100, "boundary": "cross"}]
)
def test_windows_of_over_a_thousand_steps(options):
    rng, kind = start(0)
    history = History(rng, rs.ReplayBuffer(1200, kind.space, ACTIONS, **kind.arguments(1)), kind, 1200)
    history.ending = 0
    for length in (300, 1110, 20):
        for _ in range(length):
            history.step()
        history.cut()
    history.advance(0)
    options = options | {"fields": ["obs", "action", "timestep"]}
    sampler = rs.Sampler(history.target, 200, order="epoch", device=None, **options)
    assert drawn_from(sampler, "epoch", windows(history.episodes, options), options, kind)
