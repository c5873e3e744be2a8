"""rs.Collector: calls that build on each other."""

import itertools

import numpy as np
import pytest

import rollstore as rs
from helpers.toy_envs import Count, check_episodes, children, jobs, varied, varied_env, zeros
from rollstore import WorkerError
from rollstore.collection.loop import episodes

both = pytest.mark.parametrize("workers", [0, 2])


def buffer(num_envs=4, **options):
    return rs.ReplayBuffer(20_000, Count.observation_space, Count().action_space, num_envs=num_envs, **options)


@both
def test_steps_are_exact_and_episodes_stay_open(workers):
    into, total = buffer(), 0
    with rs.Collector(varied_env, None, into, workers=workers, seed=0) as collector:
        for steps in np.random.default_rng(0).integers(0, 14, 60).tolist():
            assert collector.collect(steps=steps).steps == steps
            total += steps
            assert len(into) == total
        totals = collector.totals
    check_episodes(into, varied)
    table = into.episodes
    assert (table["end"] == "cut").sum() <= 4
    assert totals.steps == total
    assert sorted(totals.episodes["seed"]) == sorted(table["seed"][table["end"] != "cut"])
    assert np.ptp(np.bincount(table["env"], table["length"])) <= 1


@both
def test_stats_equal_the_datasets_table(tmp_path, workers):
    def env():
        return Count(varied, on_step=lambda env: {"cost": env.t % 2})

    with rs.Collector(env, None, tmp_path / "data", num_envs=4, workers=workers, info=["t"]) as collector:
        collector.collect(steps=50)
        collector.collect(episodes=[1, 2, 3, 1])
        stats = collector.collect(episodes=5)
        table, totals = rs.Dataset(tmp_path / "data").episodes, collector.totals.episodes
    assert len(stats.episodes["id"]) == 5 and stats.steps == stats.episodes["length"].sum()
    assert totals["info"]["t"].tolist() == table["info"]["t"].tolist() == table["length"].tolist()
    for key in totals.keys() - {"info", "end_order"}:
        assert totals[key].tolist() == table[key].tolist(), key
    seconds = stats.seconds
    assert min(seconds.values()) > 0 and seconds["total"] > seconds["env"] + seconds["policy"] + seconds["reset"]


def test_an_episode_quota_also_finishes_those_that_were_open():
    with rs.Collector(Count, None, num_envs=2) as collector:
        assert len(collector.collect(steps=2).episodes["id"]) == 0
        paused = collector.collect(episodes=[1, 0])
        assert (paused.steps, paused.episodes["env"].tolist()) == (5, [0, 0])
        rest = collector.collect(episodes=0)
        assert (rest.steps, rest.episodes["return"].tolist()) == (2, [6])


@both
def test_tasks_over_several_calls(workers):
    into, stream = buffer(), ({"tag": tag, "length": varied(tag)} for tag in itertools.count())
    with rs.Collector(Count, None, into, workers=workers) as collector:
        for quota in [{"steps": 1}, {"episodes": [1, 0, 2, 0]}, {"steps": 33}, {"episodes": 3}, {"steps": 2}] * 2:
            collector.collect(tasks=stream, **quota)
        collector.collect(tasks=[])
        table = collector.totals.episodes
    drawn = next(stream)["tag"]
    assert sorted(table["task"]) == sorted(into.episodes["task"]) == list(range(drawn))
    assert table["length"].tolist() == [varied(task) for task in table["task"]]
    assert len(set(table["id"])) == drawn


@both
def test_a_list_of_tasks_is_carried_on_and_then_begins_again(workers):
    tasks = jobs([3, 5, 2, 4, 6, 1, 3])
    with rs.Collector(Count, None, num_envs=3, workers=workers) as collector:
        calls = [collector.collect(tasks=tasks, episodes=3).episodes["task"].tolist() for _ in range(3)]
        assert calls == [[0, 1, 2], [3, 4, 5], [6]]
        assert collector.collect(tasks=tasks).steps == 24
        assert collector.collect(tasks=tasks[:1]).episodes["length"].tolist() == [3]
        assert collector.collect(tasks=[]).steps == 0
        assert collector.collect(tasks=jobs([1, 30]), steps=20).steps == 20
        assert collector.collect(tasks=[], steps=20).steps == 11


@both
def test_each_call_uses_the_current_weights(workers):
    weight, into = np.zeros(1), buffer(2)
    with rs.Collector(lambda: Count(9), lambda obs: zeros(obs) + weight, into, workers=workers) as collector:
        for value in (0.25, 0.5):
            weight[0] = value
            collector.collect(steps=2)
        collector.update_policy(zeros)
        collector.collect(steps=2)
    assert into.episode(1)["action"].ravel().tolist() == [0.25, 0.5, 0]


@both
def test_reset_cuts_and_loses_nothing(tmp_path, workers):
    spaces = Count.observation_space, Count().action_space
    with (
        rs.DatasetWriter(tmp_path / "data", *spaces, num_envs=2) as writer,
        rs.Collector(Count, None, writer, workers=workers) as collector,
    ):
        collector.collect(steps=4)
        collector.reset()
        collector.collect(episodes=2)
    data = rs.Dataset(tmp_path / "data")
    assert data.episodes["length"].tolist() == [2, 2, 3, 3]
    check_episodes(data, lambda tag: 3)


def test_an_unbatched_buffer_and_a_handle():
    single, shared = buffer(None), buffer(4)
    with rs.Collector(Count, None, single) as one, rs.Collector(Count, None, shared.handle([1, 3])) as two:
        one.collect(steps=7)
        two.collect(steps=7)
    assert single.episodes["length"].tolist() == [3, 3, 1]
    assert set(shared.episodes["env"]) == {1, 3} and len(shared) == 7
    with pytest.raises(ValueError, match="num_envs=5"):
        rs.Collector(Count, None, shared, num_envs=5)


def test_random_actions_first_still_leave_room_for_the_policys_extras(tmp_path):
    class Valued(rs.Policy):
        def act(self, obs, state, context):
            return zeros(obs), None, {"value": np.ones(len(obs))}

    with rs.Collector(Count, Valued(), tmp_path / "data") as collector:
        collector.collect(steps=3, random=True)
        collector.collect(steps=3)
    data = rs.Dataset(tmp_path / "data")
    np.testing.assert_equal(data["value"], [np.nan] * 3 + [1] * 3)
    assert data["action"][:3].all() and not data["action"][3:].any()


def test_extras_and_costs_that_a_buffer_does_or_does_not_declare():
    def costly():
        return Count(on_step=lambda env: {"cost": 2.0} if env.t == 2 else {})

    declared = buffer(1, extras={"cost": ((), "float64")})
    rs.Collector(costly, None, declared).collect(episodes=1)
    assert declared.episode(0)["cost"].tolist() == [0, 2, 0]
    with pytest.raises(ValueError, match=r"cost: it cannot be stored.*exclude=\['cost'\]"):
        rs.Collector(costly, None, buffer(1)).collect(episodes=1)
    assert rs.Collector(costly, None, buffer(1), exclude=["cost"]).collect(episodes=1).episodes["cost"].tolist() == [2]
    with pytest.raises((ValueError, KeyError), match="log_prob"):
        rs.Collector(Count, zeros, buffer(1, extras={"log_prob": ((), "float32")})).collect(steps=1)


def test_preprocess_replaces_and_on_step_only_watches():
    calls, seen, into = [], [], buffer(2)

    def preprocess(fields):
        calls.append(set(fields))
        return {key: fields[key] + 10 for key in ("obs", "next_obs", "reward") if key in fields}

    def on_step(fields, infos):
        seen.append((fields["env"].tolist(), [info["t"] for info in infos]))
        fields["next_obs"][:] = fields["reward"][:] = -1

    stats = rs.Collector(Count, None, into, preprocess=preprocess, on_step=on_step).collect(episodes=2)
    assert calls[0] == {"obs"} and len(calls) == 4
    assert seen == [([0, 1], [t, t]) for t in (1, 2, 3)]
    assert into.episode(1)["obs"][:, 1].tolist() == [10, 11, 12]
    assert stats.episodes["return"].tolist() == into.episodes["return"].tolist() == [36, 36]


def test_preprocess_may_end_an_episode():
    def early(fields):
        return {"truncated": fields["next_obs"][:, 1] == 2} if "next_obs" in fields else None

    table = rs.Collector(Count, None, preprocess=early).collect(episodes=2).episodes
    assert table["length"].tolist() == [2, 2] and set(table["end"]) == {"truncated"}


def test_render_with_a_delay(monkeypatch):
    events = []

    class Shown(Count):
        def render(self):
            events.append(self.t)

    monkeypatch.setattr("time.sleep", events.append)
    rs.Collector(Shown, None).collect(steps=2, render=0.5)
    assert events == [1, 0.5, 2, 0.5]


def test_a_warning_about_an_episode_that_does_not_end(monkeypatch):
    monkeypatch.setattr(episodes, "SUSPICIOUS_LENGTH", 300)
    with pytest.warns(UserWarning, match="env 1 has run for 512 steps"):
        rs.Collector([Count(), Count(600)], None).collect(episodes=2)


@both
def test_a_collector_goes_on_after_an_error(tmp_path, workers):
    flag = tmp_path / "fail"

    def env():
        return Count(varied, on_step=lambda env: {"x": 1 / (not flag.exists())})

    before = children()
    with rs.Collector(env, None, tmp_path / "data", num_envs=4, workers=workers) as collector:
        collector.collect(steps=50)
        flag.touch()
        with pytest.raises(WorkerError if workers else ZeroDivisionError):
            collector.collect(steps=50)
        flag.unlink()
        collector.collect(steps=50)
    data = rs.Dataset(tmp_path / "data")
    assert len(data) == collector.totals.steps == 100
    check_episodes(data, varied)
    assert children() <= before


def test_closing(tmp_path):
    made, before = [], children()
    with rs.Collector(lambda: made.append(Count()) or made[-1], None, tmp_path / "data", num_envs=2) as collector:
        pass
    collector.close()
    assert [(env.closed, env.resets) for env in made] == [(True, 0)] * 2
    assert len(rs.Dataset(tmp_path / "data")) == 0
    with pytest.raises(RuntimeError, match="closed"):
        collector.collect(steps=1)
    with pytest.raises(FileExistsError):
        rs.Collector(Count, None, tmp_path / "data")
    rs.Collector(Count, None, workers=1).collect(steps=1)  # Dropped without being closed.
    assert children() <= before
