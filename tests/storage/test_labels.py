"""Annotations stay with their own steps, and no call drops one unless it is told to."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.dataset_model import CHOICE, NUMBER, add_counting, checksums, counting_dataset
from rollstore.cli.conditions import choose, id_ranges

STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
pytestmark = pytest.mark.filterwarnings("error")


def append(path, first, length):
    with rs.DatasetWriter(path, NUMBER, CHOICE, append=True) as writer:
        add_counting(writer, first, length)
    return rs.Dataset(path)


@pytest.fixture
def grown(tmp_path):
    """Three episodes with labels, and a fourth without."""
    data = counting_dataset(tmp_path / "data", [2, 3, 1])
    data.annotate(steps={"double": 2 * data["obs"]}, episodes={"success": [True, False, True]})
    return append(data.path, 300, 2)


def labels(data, name):
    return [data.select([position]).episodes.get(name, [None])[0] for position in range(len(data.episodes["id"]))]


def doubled(data):
    views = [data.select([position]) for position in range(len(data.episodes["id"]))]
    return ["double" in view and np.array_equal(view["double"], 2 * view["obs"]) for view in views]


def test_a_copy_keeps_what_only_some_episodes_have(grown, tmp_path):
    buffer = rs.ReplayBuffer(9, NUMBER, CHOICE)
    add_counting(buffer, 500, 2), add_counting(buffer, 600, 1)
    merged = rs.save([buffer, grown.select([1]), grown.select([3, 0, 0])], tmp_path / "merged")
    merged.verify()
    assert labels(merged, "success") == [None, None, False, None, True, True]
    assert doubled(merged) == [False, False, True, False, True, True]
    saved = rs.save(grown.select(slice(1, None)), grown.path, overwrite=True)
    assert labels(saved, "success") == [False, True, None] and doubled(saved) == [True, True, False]


def test_annotations_names_those_to_keep(grown, tmp_path):
    copy = rs.save(grown, tmp_path / "copy", annotations=["double"])
    assert labels(copy, "success") == [None] * 4 and doubled(copy) == [True, True, True, False]
    assert doubled(rs.save(grown.select([0]), grown.path, annotations=[], overwrite=True)) == [False]
    with pytest.raises(ValueError, match=r"annotations: expected a list of names among \['double'\]"):
        rs.save(copy, tmp_path / "other", annotations=["success"])


@pytest.mark.parametrize("other", [["yes"], [[1, 2]], [2**60 + 1]])
def test_labels_that_cannot_be_merged_are_refused(tmp_path, other):
    sources = [
        counting_dataset(tmp_path / name, [1]).annotate(episodes={"score": values})
        for name, values in (("a", [0.5]), ("b", other))
    ]
    with pytest.raises(ValueError, match=r"cannot copy the annotation 'score'.*annotations="):
        rs.save(sources, tmp_path / "merged")
    assert len(rs.save(sources, tmp_path / "merged", annotations=[])) == 2


def test_texts_of_any_length_are_merged(tmp_path):
    texts = {"a": "go", "b": "put the cup on the shelf"}
    sources = [counting_dataset(tmp_path / name, [1]).annotate(steps={"say": [text]}) for name, text in texts.items()]
    merged = rs.save(sources, tmp_path / "merged")
    assert merged["say"].tolist() == list(texts.values())
    assert all(merged.extras["say"].contains(text) for text in texts.values())


def test_a_map_sees_and_keeps_what_only_some_episodes_have(grown, tmp_path):
    with pytest.raises(ValueError, match=r"'double': a map needs it for all steps.*annotations="):
        rs.save(grown, tmp_path / "copy", map=lambda episode: episode)
    options = {"annotations": ["success"], "overwrite": True}
    twice = rs.save(grown, tmp_path / "copy", map=lambda episode: [episode, episode], **options)
    assert labels(twice, "success") == [True, True, False, False, True, True, None, None]
    filled = rs.save(grown, tmp_path / "copy", map=lambda episode: {"success": False} | episode, **options)
    assert filled.episodes["success"].tolist() == [True, False, True, False]


def test_a_map_drops_the_only_copy_of_a_label_only_if_it_deletes_it(grown):
    def fresh(episode):
        return {key: episode[key] for key in STEP_KEYS}

    def deleting(episode):
        del episode["double"], episode["success"]
        return episode

    view = grown.select([0, 1])
    with pytest.raises(ValueError, match=r"return the annotations \['double'\].*only copy"):
        rs.save(view, view.path, map=fresh, overwrite=True)
    saved = rs.save(view, view.path, map=deleting, overwrite=True)
    assert "double" not in saved and "success" not in saved.episodes


def test_damage_is_never_saved_over(grown):
    listing = grown.path / "annotations"
    listing.write_bytes(listing.read_bytes()[:-1])
    before = checksums(grown.path)
    for use in (lambda: rs.Dataset(grown.path), lambda: rs.save(grown, grown.path, overwrite=True)):
        with pytest.raises(rs.FormatError, match="move it away"):
            use()
    assert checksums(grown.path) == before


def test_a_damaged_annotation_is_left_out_only_on_request(tmp_path):
    path = counting_dataset(tmp_path / "data", [2]).annotate(episodes={"bad": [1]}).path
    next(path.glob("annotation-*")).write_bytes(b"")
    data = rs.Dataset(path).annotate(episodes={"good": [2]})
    with pytest.raises(rs.FormatError, match=r"cannot copy the annotation 'bad'.*annotations="):
        rs.save(data, path, overwrite=True)
    assert rs.save(data, path, annotations=["good"], overwrite=True).episodes["good"].tolist() == [2]


def test_a_snapshot_does_not_replace_a_dataset_that_has_taken_its_place(grown):
    rs.save(grown, grown.path, overwrite=True).annotate(episodes={"rank": [1, 2, 3, 4]})
    with pytest.raises(FileExistsError, match="has changed since it was opened"):
        rs.save(grown, grown.path, overwrite=True)


@pytest.mark.parametrize("values", [[7, 8], None])
def test_an_old_snapshot_takes_no_label_from_later_episodes(tmp_path, values):
    old = counting_dataset(tmp_path / "data", [1, 1])
    append(old.path, 200, 1).annotate(episodes={"label": [0, 1, 2]})
    with pytest.raises(ValueError, match="without 1 of them"):
        old.annotate(episodes={"label": values})
    assert rs.Dataset(old.path).episodes["label"].tolist() == [0, 1, 2]


def test_labels_that_are_committed_meanwhile_are_not_replaced_by_a_view(tmp_path):
    data = counting_dataset(tmp_path / "data", [1, 1])
    with pytest.raises(ValueError, match="without 1 of them"):
        data.select([0]).annotate(episodes={"label": lambda _: len(data.annotate(episodes={"label": [5, 6]}))})
    assert rs.Dataset(data.path).episodes["label"].tolist() == [5, 6]


def test_labels_stay_with_their_episodes_when_ids_shift(tmp_path):
    def add(writer, obs):
        writer.add(obs, 0, 0.0, obs + 1, True, False)
        writer.flush()

    with rs.DatasetWriter(tmp_path, NUMBER, CHOICE) as first:
        with rs.DatasetWriter(tmp_path, NUMBER, CHOICE, append=True) as second:
            add(first, 10), add(second, 20)
        rs.Dataset(tmp_path).annotate(steps={"double": [20, 40]}, episodes={"first": [10, 20]})
        add(first, 30)
    data = rs.Dataset(tmp_path)
    assert data["obs"].tolist() == [10, 30, 20]
    assert labels(data, "first") == [10, None, 20] and doubled(data) == [True, False, True]


class Idle(gym.Env):
    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return action, 0.0, False, self.steps == 10, {}


def test_an_episode_that_was_run_again_lacks_the_old_ones_labels(tmp_path):
    def run(steps):
        return rs.collect(Idle, None, tmp_path / "data", steps=steps, seed=0, resume=True, progress=False)

    run(25).annotate(steps={"one": np.ones(25)}, episodes={"rank": [1, 2, 3]})
    run(27)
    data = run(25)
    assert labels(data, "rank") == [1, 2, None] and "one" not in data.select([2])[0]
    assert data.select([0, 1]).annotate(episodes={"rank": [5, 6]}).episodes["rank"].tolist() == [5, 6]


def test_an_appended_cost_does_not_hide_an_annotated_one(tmp_path):
    data = rs.collect(Idle, None, tmp_path / "data", episodes=1, progress=False).annotate(steps={"cost": np.ones(10)})
    with pytest.raises(ValueError, match="'cost' is an annotation"):
        rs.DatasetWriter(
            data.path, Idle.observation_space, Idle.action_space, extras={"cost": ((), float)}, append=True
        )
    assert rs.Dataset(data.path).episodes["cost"].tolist() == [10]


def test_filter_reads_a_label_of_the_episodes_that_it_considers(grown):
    with pytest.raises(ValueError, match=r"1 episodes lack the annotation 'success'.*ids 3.*--drop-episode"):
        choose(grown, {"where": ["success"]})
    assert choose(grown, {"where": ["success"], "drop_episode": [[[3, 3]]]})[0].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [("length", "a comparison such as"), ("end=done", "one of cut, terminated"), ("seed=0", "none of the 4")],
)
def test_filter_takes_no_condition_for_another(grown, text, message):
    with pytest.raises(ValueError, match=message):
        choose(grown, {"where": [text]})


def test_a_thousands_separator_does_not_make_two_ids():
    assert id_ranges("1,0,10-20") == [[1, 1], [0, 0], [10, 20]]
    with pytest.raises(ValueError, match="such as 1000"):
        id_ranges("1,000")
