"""Goals: their values against the model, and their frequencies."""

import numpy as np
import pytest

import rollstore as rs
from helpers.counting import NUMBERS, assert_frequencies, buffer_of, play, take
from helpers.optional import need
from helpers.replay_model import ACTIONS, KINDS, History, check_batch, random_window, windows
from helpers.systems import PROCESSES
from rollstore.nested import leaves

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def possible_goals(episodes, stack):
    """The stacks that a goal may be, under a step's number and a distance. Under None, those of a random goal."""
    found = {None: set()}
    for episode in episodes:
        stacks = [
            tuple(episode.obs[max(0, at - age)] for age in reversed(range(stack))) for at in range(len(episode.obs))
        ]
        from_reset = not episode.lost and not episode.unknown_start
        for time, step in list(enumerate(episode.steps))[episode.lost :]:
            if from_reset or time - (stack - 1) >= episode.lost:
                found[None].add(stacks[time])
                found[step["action"]] = [each for each in stacks[time:] if each[-1]]
    return found


@pytest.mark.parametrize("seed", range(40))
def test_goals_are_observations_of_the_model_in_any_window(seed, tmp_path):
    rng, kind = np.random.default_rng([seed, 2]), KINDS[["vector", "image", "nested"][seed % 3]]
    lane, is_buffer = int(rng.choice([5, 12, 30])), seed % 4 > 0
    arguments = (kind.space, ACTIONS)
    if is_buffer:
        target = rs.ReplayBuffer(2 * lane, *arguments, **kind.arguments(2))
    else:
        target = rs.DatasetWriter(tmp_path / "data", *arguments, compress=True, **kind.arguments(2))
    history = History(rng, target, kind, lane if is_buffer else None)
    history.advance(40)
    if not is_buffer:
        target.close()
        target = rs.Dataset(tmp_path / "data")
        for episode in history.episodes:
            episode.ended = True
    for order in ("uniform", "epoch", rs.Prioritized()):
        options = {key: value for key, value in random_window(rng).items() if key != "include_final"}
        if not (expected := windows(history.episodes, options)):
            continue
        goals = {
            "mixed": rs.Goals(current=1, future=2, random=1, gamma=[None, 0.6][seed % 2]),
            "last": rs.Goals(final=1),
        }
        batch = rs.Sampler(target, 60, order=order, goals=goals, device=None, prefetch=seed % 2, **options).sample()
        drawn = {name: (batch.pop(name), batch.pop(f"{name}_steps")) for name in goals}
        check_batch(batch, expected, options, kind)
        possible = possible_goals(history.episodes, options["frame_stack"])
        for name, (values, distances) in drawn.items():
            first = next(iter(leaves(values).values()))
            steps = batch["action"].reshape(distances.size, -1)[:, 0].tolist()
            rows = first.reshape(distances.size, -1).tolist()
            for step, distance, row in zip(steps, distances.ravel().tolist(), rows, strict=True):
                stacks = (
                    [(0,) * options["frame_stack"]]
                    if not step
                    else possible[None]
                    if distance < 0
                    else [possible[step][distance]]
                )
                assert any(
                    row == next(iter(leaves(kind.observe(np.array(s))).values())).ravel().tolist() for s in stacks
                )
                assert name == "mixed" or not step or distance == len(possible[step]) - 1


def draws(source, goals, step=1):
    batch = rs.Sampler(source, 4096, goals={"goal": goals}, fields=["obs"], device=None, seed=0)
    batches = [batch.sample() for _ in range(60)]
    obs, goal, steps = (np.concatenate([batch[key] for batch in batches]) for key in ("obs", "goal", "goal_steps"))
    assert np.array_equal((goal - obs)[steps >= 0], steps[steps >= 0])
    return goal[obs == step], steps[obs == step]


def test_shares_and_uniform_futures(either):
    goal, steps = draws(either(buffer_of(5, 3)), rs.Goals(current=2, future=4, final=1, random=3))
    assert_frequencies(steps, {-1: 3, 0: 2, 1: 1, 2: 1, 3: 1, 4: 2})
    assert_frequencies(goal[steps < 0], dict.fromkeys([0, 1, 2, 3, 4, 100, 101, 102], 1))


def test_an_open_episodes_goals_are_among_those_stored():
    assert_frequencies(draws(play(buffer_of(), 0, 4, end=None), rs.Goals(future=1))[0], {2: 1, 3: 1, 4: 1})


def test_the_frequencies_are_ogbenchs(tmp_path):
    """OGBench's value goals: 0.2 current, 0.5 geometric up to the episode's last row, and 0.3 any row with a step."""
    ends = np.isin(np.arange(12), [6, 11])
    np.savez(tmp_path / "maze.npz", observations=np.arange(12.0)[:, None], actions=np.zeros((12, 1)), terminals=ends)
    theirs = need("ogbench").load_dataset(tmp_path / "maze.npz", compact_dataset=True)
    steps, last = np.flatnonzero(theirs["valids"]), np.flatnonzero(theirs["valids"] == 0)[0]
    odds = np.bincount(steps, minlength=12) * 0.3 / len(steps)
    odds[1] += 0.2
    np.add.at(odds, np.minimum(1 + np.arange(1, 200), last), 0.5 * 0.3 * 0.7 ** np.arange(199))
    data = rs.convert(tmp_path / "maze.npz", tmp_path / "data", format="ogbench", progress=False)
    goals = {"goal": rs.Goals(current=0.2, future=0.5, random=0.3, gamma=0.7)}
    drawn = rs.Sampler(data, 1, goals=goals, device=None, seed=0).gather(np.ones(100_000, int))["goal"][:, 0]
    assert_frequencies(drawn, {row: odd for row, odd in enumerate(odds) if odd})


def test_a_seed_repeats_the_goals_with_prefetch_and_in_a_mix(tmp_path):
    mix = [(rs.save(buffer_of(9, 9), tmp_path / "data"), 1), (buffer_of(9, first=1000), 1)]
    options = {"goals": {"goal": rs.Goals(future=1, random=1)}, "seed": 3}
    assert take(rs.Sampler(mix, 3000, **options), 3) == take(rs.Sampler(mix, 3000, prefetch=2, **options), 3)
    batch = rs.Sampler(mix, 500, **options).sample()
    assert ((batch["goal"] >= 1000) == (batch["obs"] >= 1000)).all()


def write_for_ever(handle):
    for first in range(0, 10**12, 100):
        play(handle, first, 1 + first // 100 % 23)


def test_goals_and_offsets_are_never_torn_while_a_writer_laps_the_buffer():
    buffer = rs.ReplayBuffer(64, NUMBERS, NUMBERS)
    writer = PROCESSES.Process(target=write_for_ever, args=(buffer,))
    writer.start()
    options = {"goals": {"goal": rs.Goals(future=3, final=1, random=1)}, "offsets": {"action": [-2, 0, 3]}}
    sampler = rs.Sampler(buffer, 64, device=None, **options)
    try:
        for _ in range(3000):
            batch = sampler.sample(timeout=60.0)
            obs, steps, length = batch["obs"], batch["goal_steps"], 1 + batch["obs"] // 100 % 23
            assert np.array_equal(batch["goal"][steps > 0], (obs + steps)[steps > 0])
            assert (obs % 100 + steps <= length).all() and steps.all()
            wanted = obs[:, None] % 100 + [-2, 0, 3]
            assert np.array_equal(batch["action"] - obs[:, None] // 100 * 100, wanted.clip(0, length[:, None] - 1))
            assert np.array_equal(batch["action_is_pad"], (wanted < 0) | (wanted >= length[:, None]))
    finally:
        writer.kill()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "positive"),
        ({"future": -1}, "future"),
        ({"future": 1, "gamma": 1}, "gamma"),
        ({"field": "action"}, "field"),
    ],
)
def test_goals_without_a_meaning_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        rs.Goals(**arguments)
