"""`rs.save(map=, metadata=)`, and the tasks that copies keep."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollstore as rs
from helpers.dataset_model import assert_same, checksums, episodes_of
from helpers.toy_envs import Count
from rollstore.storage.bulk import add_steps

STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def data(tmp_path):
    tasks = [{"low": -0.01 * number, "high": np.float32(0.01)} for number in range(4)]
    options = {"tasks": tasks, "seed": 0, "info": True, "progress": False, "dtypes": {"reward": "float32"}}
    data = rs.collect("CartPole-v1", None, tmp_path / "data", **options)
    return data.annotate(steps={"word": lambda e: ["ab"] * e["length"]}, episodes={"rank": [3, 1, 2, 0]})


def sliced(episode, steps):
    return {key: episode[key][steps] for key in (*STEP_KEYS, "word")}


@pytest.mark.parametrize("function", [lambda episode: episode, lambda episode: sliced(episode, slice(None))])
def test_what_is_not_changed_is_kept(data, tmp_path, function):
    copy = rs.save(data, tmp_path / "copy", map=function, metadata={"licence": "MIT"})
    assert_same(episodes_of(copy), episodes_of(data))
    assert (copy.observation_space, copy.action_space, copy.extras) == (
        data.observation_space,
        data.action_space,
        data.extras,
    )
    assert copy.tasks == data.tasks and copy.metadata["licence"] == "MIT" and copy["reward"].dtype == np.float32
    assert all(copy.metadata[key] == data.metadata[key] for key in ("env", "policies", "seed"))


def test_spaces_and_extras_follow_what_is_returned(data, tmp_path):
    def change(episode):
        for key in ("obs", "next_obs"):
            episode[key] = {"cart": torch.tensor(episode[key][:, :2]).double(), "pair": (episode[key][:, 2] > 0,) * 2}
        episode["action"] = episode["action"] + (episode["id"] == 3)
        episode["said"], episode["long"] = ["é" * (1 + 99 * episode["id"])] * episode["length"], episode["length"] > 15
        del episode["word"]
        return None if episode["id"] == 1 else episode

    new, old = rs.save(data, data.path, map=change, overwrite=True), data.select([0, 2, 3])
    new.verify()
    assert np.array_equal(new["next_obs/cart"], old["next_obs"][:, :2]) and new.observation_space["cart"].dtype == float
    assert isinstance(new.action_space, spaces.Box) and new["action"].max() == 2
    assert (
        list(new.extras) == ["said"]
        and new.extras["said"].max_length == 298
        and new.extras["said"].contains(new["said"][-1])
    )
    assert np.array_equal(new.episodes["long"], old.episodes["length"] > 15)
    assert all(np.array_equal(new.episodes[key], old.episodes[key]) for key in ("seed", "task", "rank", "end"))


def test_bounds_stay_only_while_they_hold(data, tmp_path):
    def scaled(factor):
        return lambda episode: episode | {key: episode[key] * factor for key in ("obs", "next_obs")}

    assert rs.save(data, tmp_path / "a", map=scaled(0.5)).observation_space == data.observation_space
    assert np.isinf(rs.save(data, tmp_path / "b", map=scaled(100)).observation_space.high).all()


def test_parts_of_an_episode_know_where_they_came_from(tmp_path):
    data = rs.collect(Count, None, tmp_path / "data", episodes=2, info=True, progress=False)

    def halves(episode):
        return [episode | {key: episode[key][part] for key in STEP_KEYS} for part in (slice(2), slice(2, None))]

    new = rs.save(data, tmp_path / "new", map=halves)
    assert (
        new.episodes["start"].tolist() == ["reset", "unknown"] * 2
        and new.episodes["has_seed"].tolist() == [True, False] * 2
    )
    assert new.episodes["end"].tolist()[:2] == ["cut", data.episodes["end"][0]]
    assert_same(new.episode(1)["infos"], data.episode(0)["infos"][2:])
    assert_same(new[:], data[:])


@pytest.fixture
def swings(tmp_path):
    return rs.collect("Pendulum-v1", None, tmp_path / "swings", episodes=1, seed=0, progress=False)


def part_of(episode, steps):
    return episode | {key: episode[key][steps].copy() for key in STEP_KEYS}


def with_other_numbers(episode):
    return episode | {key: episode[key] + 9 for key in ("obs", "next_obs", "action")}


def skipping(episode):
    return part_of(episode, slice(None, None, 2)) | {"next_obs": episode["next_obs"][1::2]}


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda episode: episode | {"end": "terminated"}, ("reset", "terminated", True)),
        (lambda episode: episode | {"end": "cut", "seed": None}, ("reset", "cut", False)),
        (lambda episode: episode | {"terminated": episode["truncated"]}, ("reset", "terminated", True)),
        (lambda episode: part_of(episode, slice(50)), ("reset", "cut", True)),
        (lambda episode: part_of(episode, slice(50)) | {"end": "truncated"}, ("reset", "truncated", True)),
        (lambda episode: part_of(episode, slice(50, 100)), ("unknown", "cut", False)),
        (lambda episode: part_of(episode, slice(50, None)) | {"seed": 3}, ("unknown", "truncated", True)),
        (lambda episode: part_of(with_other_numbers(episode), slice(50)), ("unknown", "cut", False)),
        (lambda episode: part_of(with_other_numbers(episode), slice(50)) | {"start": "reset"}, ("reset", "cut", True)),
        (skipping, ("reset", "cut", True)),
    ],
)
def test_start_end_and_seed_are_true_of_what_is_returned(swings, tmp_path, function, expected):
    episode = rs.save(swings, tmp_path / "new", map=function).episode(0)
    assert (episode["start"], episode["end"], episode["has_seed"]) == expected


def test_a_copied_slice_has_its_own_infos_and_deleted_ones_are_gone(tmp_path):
    def deleting(episode):
        del episode["infos"]
        return episode

    data = rs.collect(Count, None, tmp_path / "data", episodes=1, info=True, progress=False)
    tail = rs.save(data, tmp_path / "tail", map=lambda episode: part_of(episode, slice(2, None)))
    assert_same(tail.episode(0)["infos"], data.episode(0)["infos"][2:])
    assert not any(rs.save(data, tmp_path / "bare", map=deleting).episode(0)["infos"])


def test_infos_that_cannot_be_stored_are_refused(swings, tmp_path):
    with pytest.raises(ValueError, match="the source stores none"):
        rs.save(swings, tmp_path / "new", map=lambda episode: episode | {"info": {"x": episode["reward"]}})
    data = rs.collect(Count, None, tmp_path / "data", episodes=1, info=["t"], progress=False)
    with pytest.raises(ValueError, match=r"info keys among \['t'\]"):
        rs.save(data, tmp_path / "new", map=lambda episode: episode | {"info": {"x": episode["reward"]}})


def test_a_column_that_an_extra_hides_is_kept(swings, tmp_path):
    extras = {"seed": ((), "int8")}
    with rs.DatasetWriter(tmp_path / "data", swings.observation_space, swings.action_space, extras=extras) as writer:
        steps = swings[:] | {"seed": np.ones(200, np.int8)}
        add_steps(writer, steps, seed=7)
    new = rs.save(rs.Dataset(writer.path), tmp_path / "new", map=lambda episode: episode)
    assert new.episodes["seed"].tolist() == [7] and new["seed"].all()


def test_a_buffer_and_a_dataset_are_mapped_into_one(tmp_path):
    data = rs.collect("CartPole-v1", None, tmp_path / "data", episodes=2, progress=False)
    buffer = rs.ReplayBuffer(999, data.observation_space, data.action_space, extras={"x": ((), "int8")})
    buffer.add(np.zeros(4, np.float32), 0, 1, np.ones(4, np.float32), True, False, extras={"x": 1})
    new = rs.save([data, buffer], tmp_path / "new", map=lambda episode: {key: episode[key] for key in STEP_KEYS})
    assert len(new) == len(data) + 1 and new.episodes["policy"].tolist() == [0, 0, 1]
    assert len(rs.save(data, tmp_path / "none", map=lambda episode: None)) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "new", "none"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda episode: 3, "an episode, a list of them or None"),
        (lambda episode: {"obs": episode["obs"]}, "with the keys"),
        (lambda episode: episode | {"obs": episode["obs"] + 1}, "change both alike"),
        (lambda episode: episode | {"terminated": episode["reward"] > 0}, "only at an episode's last step"),
        (lambda episode: episode | {"x": [1, 2]}, "x: expected a value for each"),
        (lambda episode: episode | {"mask": episode["reward"]}, "names that batches do not use"),
        (lambda episode: episode | {f"x{episode['id']}": episode["reward"]}, "as the first had"),
        (
            lambda episode: episode | {"action": episode["action"] / 2 if episode["id"] else episode["action"]},
            "as at first",
        ),
        (lambda episode: episode | {"reward": {"a": episode["reward"]}}, "reward: expected an array"),
        (lambda episode: episode | {"id": 99}, "no new id"),
        (lambda episode: episode | {"length": 1}, "length to be the"),
        (lambda episode: episode | {"return": -1.0}, "the sum of the rewards"),
        (lambda episode: episode | {"return": episode["reward"].cumsum()}, "one value as 'return'"),
        (lambda episode: episode | {"task": "pick"}, "task: expected a whole number"),
        (lambda episode: episode | {"end": "done"}, "end to be one of"),
        (lambda episode: episode | {"end": "truncated", "terminated": episode["truncated"]}, "agree with the flags"),
        (lambda episode: episode | {"cost": 1.0}, "a cost for each step"),
        (lambda episode: sliced(episode, [0, 2]), "its own infos"),
    ],
)
def test_a_mistake_raises_and_changes_nothing(data, function, message):
    before = checksums(data.path)
    with pytest.raises((ValueError, TypeError), match=message):
        rs.save(data, data.path, map=function, overwrite=True)
    assert checksums(data.path) == before and len(list(data.path.parent.iterdir())) == 1


def run(path, tasks, **options):
    return rs.collect(Count, None, path, tasks=tasks, progress=False, **options)


def tasks_of(data):
    return [data.tasks[number] if number >= 0 else None for number in data.episodes["task"]]


@pytest.mark.parametrize("function", [None, lambda episode: episode])
def test_merges_keep_each_episodes_task(tmp_path, function):
    one, other = [{"tag": 0, "length": 2}, {"tag": 0, "length": 3}], [{"tag": 0, "length": 4, "goal": (1, b"x")}]
    sources = [
        run(tmp_path / "a", one),
        run(tmp_path / "b", iter(other), workers=2),
        run(tmp_path / "c", one).select([1]),
    ]
    sources.append(run(tmp_path / "d", None, episodes=1))
    merged = rs.save(sources, tmp_path / "merged", map=function)
    assert tasks_of(merged) == [*one, *other, one[1], None] and merged.episodes["task"].tolist() == [0, 1, 2, 1, -1]
    assert sources[3].tasks == [] and sources[2].tasks == one


def test_a_map_cannot_give_an_episode_another_sources_task(tmp_path):
    sources = [run(tmp_path / name, [{"tag": 0, "length": length}]) for name, length in (("a", 2), ("b", 3))]
    with pytest.raises(ValueError, match="a task that source 0 has, got 1"):
        rs.save(sources, tmp_path / "merged", map=lambda episode: episode | {"task": 1})


def test_a_label_keeps_its_form(swings, tmp_path):
    data = swings.annotate(episodes={"pair": (np.ones(1), ["a"])})
    assert_same(rs.save(data, tmp_path / "new", map=dict).episodes["pair"], data.episodes["pair"])


def test_a_task_that_cannot_be_stored_never_stops_a_run(tmp_path):
    circle = {"tag": 0, "length": 2}
    circle["self"] = circle
    with pytest.warns(UserWarning, match="repr"):
        data = run(tmp_path / "data", [{"tag": 0, "length": 2, "call": len}, circle])
    assert data.tasks == [{"tag": 0, "length": 2, "call": repr(len)}, repr(circle)]


def test_tasks_outlast_a_failure_and_a_resume(tmp_path):
    def failing():
        yield from ({"tag": 0, "length": length} for length in (2, 3))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "data", failing(), episodes=4)
    assert tasks_of(rs.Dataset(tmp_path / "data")) == [{"tag": 0, "length": 2}, {"tag": 0, "length": 3}]
    tasks = ({"tag": 0, "length": length} for length in (2, 3, 5, 5, 5))
    data = run(tmp_path / "data", tasks, episodes=4, resume=True)
    assert [task["length"] for task in tasks_of(data)] == data.episodes["length"].tolist() == [2, 3, 5, 5]


def test_a_map_that_returns_nothing_replaces_nothing(data):
    with pytest.raises(ValueError, match="expected it to return some episode"):
        rs.save(data, data.path, map=lambda episode: None, overwrite=True)
    assert len(rs.Dataset(data.path)) == len(data)
