"""select, split, save, statistics, reprs and pickling."""

import copy
import importlib
import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.dataset_model import (
    CHOICE,
    NUMBER,
    Run,
    add_counting,
    assert_same,
    box,
    checksums,
    counting_dataset,
    episodes_of,
    pick,
)
from helpers.systems import overwrite, unix_only


@pytest.mark.parametrize("seed", range(300, 320))
def test_views_and_their_copies_agree_with_the_model(tmp_path, seed, monkeypatch):
    # Saving then takes episodes in several pieces.
    monkeypatch.setattr("rollstore.storage.save._CHUNK_BYTES", 3000)
    run = Run(seed)
    data, episodes, rng = run.dataset(tmp_path / "data"), run.model.episodes(), run.rng
    mask = rng.random(len(episodes)) < 0.7
    mask[0] = True
    positions = rng.integers(-mask.sum(), mask.sum(), size=6)
    view, chosen = data.select(mask).select(positions), np.flatnonzero(mask)[positions]
    owners = np.repeat(np.arange(len(episodes)), [episode["length"] for episode in episodes])
    steps = pick(run.model.steps(), np.concatenate([np.flatnonzero(owners == at) for at in chosen]))
    for same in view, pickle.loads(pickle.dumps(view)), copy.deepcopy(view):
        assert_same(episodes_of(same), [episodes[at] for at in chosen])
        assert_same(same[:], steps)
        assert_same(same.episodes, pick(data.episodes, chosen))
    merged = rs.save([view, data], tmp_path / "merged", compress=[None, True, False][seed % 3])
    merged.verify()
    expected = [episodes[at] for at in chosen] + episodes
    assert_same(episodes_of(merged), [episode | {"id": number} for number, episode in enumerate(expected)])


saving = importlib.import_module("rollstore.storage.save")


def test_a_view_writes_nothing_and_is_sampled_alone(tmp_path):
    data = counting_dataset(tmp_path, [2, 3, 4, 1])
    before, view = checksums(tmp_path), data.select(data.episodes["length"] % 2 == 1)
    assert sorted(rs.Sampler(view, 4, order="epoch", device=None).sample()["obs"]) == [100, 101, 102, 300]
    assert view.episode(0)["obs"].tolist() == data.episode(1)["obs"].tolist()
    assert_same(data.select(slice(1, None, 2))[:], view[:])
    assert checksums(tmp_path) == before


@pytest.mark.parametrize("info", [(), ["x"], True])
def test_a_dataset_or_view_may_be_empty(tmp_path, info):
    full = counting_dataset(tmp_path / "full", [2], info=info)
    for number, data in enumerate([counting_dataset(tmp_path / "empty", [], info=info), full.select([])]):
        data.verify()
        assert len(data) == len(data.episodes["return"]) == len(pickle.loads(pickle.dumps(data))) == 0
        assert_same(data[:], full[0:0])
        assert [len(part) for part in data.split([0.5, 0.5])] == [0, 0]
        assert len(rs.save(data, tmp_path / f"saved {number}")) == 0
        with pytest.raises(ValueError, match="empty"):
            data.statistics()


def test_split_deals_out_whole_episodes_by_its_seed(tmp_path):
    data = counting_dataset(tmp_path, [1, 2, 3, 4, 5] * 4)

    def ids(seed):
        return [part.episodes["id"].tolist() for part in data.split([0.7, 0.2, 0.1], seed=seed)]

    assert [len(part) for part in ids(0)] == [14, 4, 2]
    assert sorted(number for part in ids(0) for number in part) == list(range(20))
    assert all(part == sorted(part) for part in ids(0))
    assert ids(0) == ids(0) != ids(1)
    assert sum(map(len, data.split([1 / 3] * 3))) == len(data)


def test_split_is_the_same_without_a_seed_and_leaves_no_part_empty(tmp_path):
    data = counting_dataset(tmp_path, [1] * 20)
    parts = [[part.episodes["id"].tolist() for part in rs.Dataset(tmp_path).split([0.5, 0.5])] for _ in range(2)]
    assert parts[0] == parts[1]
    assert [len(part) for part in data.split([0.98, 0, 0.01, 0.01])] == [18, 0, 1, 1]
    with pytest.raises(ValueError, match="an episode for each of 2 parts"):
        data.select([0]).split([0.5, 0.5])
    with pytest.raises(ValueError, match="each episode once"):
        data.select([0, 0, 1]).split([0.5, 0.5])


def test_an_assignment_is_refused(tmp_path):
    data = counting_dataset(tmp_path, [1, 2])
    for each in data, data.select([1]):
        for name in "metadata", "path", "tasks", "observation_space", "extras", "episodes", "transform":
            with pytest.raises(AttributeError, match=f"{name}: a Dataset is read-only"):
                setattr(each, name, None)
        with pytest.raises(TypeError, match="annotate"):
            each.episodes["success"] = True

    class Scaled(rs.Dataset):
        def __init__(self, path):
            super().__init__(path)
            self.scale = 2

    assert Scaled(tmp_path).scale == 2


@unix_only
@pytest.mark.parametrize("moment", ["_core.Snapshot", "storage.manifest.read"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_dataset_that_is_replaced_while_it_is_opened_is_opened_again(tmp_path, monkeypatch, moment, fails):
    new = counting_dataset(tmp_path / "new", [3]).annotate(episodes={"label": [7]})
    path = counting_dataset(tmp_path / "data", [1, 1]).path
    original = operator.attrgetter(moment)(rs)

    def replace_first(*arguments):
        monkeypatch.undo()
        rs.save(new, path, overwrite=True)
        if fails:
            raise rs.FormatError("an index belongs to another dataset")
        return original(*arguments)

    monkeypatch.setattr(f"rollstore.{moment}", replace_first)
    data = rs.Dataset(path)
    assert len(data) == 3 and data.episodes["label"].tolist() == [7]


def test_a_copy_names_its_source_without_the_folders_above(tmp_path):
    copied = rs.save(counting_dataset(tmp_path / "someone" / "raw", [1]), tmp_path / "copy")
    assert copied.metadata["saved_from"][0]["path"] == "raw"
    assert b"someone" not in (copied.path / "dataset.json").read_bytes()


def test_a_merge_keeps_each_episodes_policy(tmp_path):
    def dataset(name, policies, used, **metadata):
        named = {"policies": [{"name": policy} for policy in policies]} if policies else {}
        with rs.DatasetWriter(tmp_path / name, NUMBER, CHOICE, metadata=metadata | named, overwrite=True) as writer:
            for policy in used:
                writer.add_episode(episode | {"policy": policy})
        return rs.Dataset(tmp_path / name)

    episode = counting_dataset(tmp_path / "one", [2]).episode(0)
    first, unnamed = dataset("first", "ab", [1, 0], env="E", seed=1), dataset("unnamed", "", [0, 1], env="E")
    replaced, second = dataset("second", "x", [0], env="E"), dataset("second", "c", [0], env="E", seed=2)
    sources = [first.select([0]), unnamed.select([0]), second, replaced, first.select([1]), unnamed.select([1])]
    merged = rs.save(sources, tmp_path / "merged")
    names = [merged.metadata["policies"][policy]["name"] for policy in merged.episodes["policy"]]
    assert names == ["b", "unknown", "c", "x", "a", "unknown"]
    assert len(merged.metadata["policies"]) == 6
    assert merged.metadata["env"] == "E" and "seed" not in merged.metadata
    assert merged.metadata["saved_from"][2] == {"path": "second", "metadata": second.metadata}


def test_saving_keeps_what_is_unknown_unknown(tmp_path):
    buffer = rs.ReplayBuffer(8, NUMBER, CHOICE)
    add_counting(buffer, 0, 9)
    buffer.add_episode(counting_dataset(tmp_path / "one", [1]).episode(0) | {"has_final_obs": False})
    add_counting(buffer, 50, 2, end=None)
    saved = rs.save(buffer, tmp_path / "saved")
    for data in saved, rs.save(saved, tmp_path / "again"):
        assert data["obs"].tolist() == [7, 8, 0, 50, 51]
        assert data.episodes["start"].tolist() == ["unknown", "reset", "reset"]
        assert data.episodes["end"].tolist() == ["terminated", "terminated", "cut"]
        assert data.episodes["has_final_obs"].tolist() == [True, False, True]


def test_saving_keeps_compression_unless_told(tmp_path):
    with rs.DatasetWriter(tmp_path / "data", box("uint8", (99, 99)), CHOICE, compress=True) as writer:
        writer.add(np.zeros((99, 99)), 0, 1, np.ones((99, 99)), True, False)
    data = rs.Dataset(tmp_path / "data")
    assert list(rs.save(data, tmp_path / "same").path.glob("*.heap"))
    assert not list(rs.save(data, tmp_path / "plain", compress=False).path.glob("*.heap"))


def test_a_dataset_can_be_edited_in_place_under_its_readers(tmp_path):
    data = counting_dataset(tmp_path / "data", [1, 2, 3])
    handle, edited = pickle.dumps(data), rs.save(data.select([2, 0]), data.path, overwrite=True)
    assert edited["obs"].tolist() == [200, 201, 202, 0]
    assert data["obs"].tolist() == [0, 100, 101, 200, 201, 202]
    assert list(tmp_path.iterdir()) == [data.path]
    with pytest.raises(rs.FormatError, match="replaced"):
        pickle.loads(handle)
    with pytest.raises(rs.FormatError, match="replaced"):
        data.verify()


def test_a_failed_edit_leaves_the_source_as_it_was(tmp_path, monkeypatch):
    data = counting_dataset(tmp_path / "data", [40, 40, 40])
    before, add_steps, calls = checksums(data.path), saving.add_steps, []
    with pytest.raises(IndexError, match="below 3, got 9"):
        rs.save(data.select([0, 9]), data.path, overwrite=True)

    def fail_halfway(writer, *arguments, **options):
        calls.append(add_steps(writer, *arguments, **options))
        if len(calls) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("rollstore.storage.save._CHUNK_BYTES", 3000)
    monkeypatch.setattr(saving, "add_steps", fail_halfway)
    with pytest.raises(KeyboardInterrupt):
        rs.save(data, data.path, overwrite=True)
    assert checksums(data.path) == before and list(tmp_path.iterdir()) == [data.path]


def test_saving_does_not_launder_damage(tmp_path):
    data = counting_dataset(tmp_path / "data", [2, 2])
    rows = next(data.path.glob("*.rows"))
    overwrite(rows, rows.read_bytes().replace(np.float64(101).tobytes(), np.float64(-1).tobytes()))
    with pytest.raises(rs.FormatError, match="episode 1 "):
        rs.save(rs.Dataset(data.path), data.path, overwrite=True)
    assert rs.save(rs.Dataset(data.path).select([0]), tmp_path / "rescued")["obs"].tolist() == [0, 1]


def test_statistics_are_numpys_also_far_from_zero(tmp_path):
    rng, count = np.random.default_rng(0), 3000
    space = spaces.Dict({"far": box("float64", (2,)), "image": box("uint8", (40, 30)), "word": spaces.Text(1)})
    seen = {"far": 1e9 + rng.normal(size=(count + 1, 2)), "word": np.array(["a"] * (count + 1), object)}
    seen["image"] = rng.integers(256, size=(count + 1, 40, 30), dtype=np.uint8)
    steps = {"obs": pick(seen, slice(-1)), "next_obs": pick(seen, slice(1, None)), "reward": rng.normal(size=count)}
    steps |= {"action": rng.integers(9, size=count), "cost": rng.random(count) < 0.2}
    steps |= {"terminated": rng.random(count) < 0.01, "truncated": np.zeros(count, bool)}
    with rs.DatasetWriter(tmp_path, space, CHOICE, extras={"cost": ((), bool)}, compress=True) as writer:
        writer.add_episode(steps)
    for data in rs.Dataset(tmp_path), rs.Dataset(tmp_path).select([5, 2]):
        found, steps = data.statistics(), data[:]
        for name in "mean", "std", "min", "max":
            pairs = [(found[key][name], steps[key]) for key in ("action", "reward", "cost")]
            pairs += [(found[key][name][leaf], steps[key][leaf]) for key in ("obs", "next_obs") for leaf in space][::3]
            pairs += [(found["obs"][name]["image"], steps["obs"]["image"])]
            for value, column in pairs:
                assert value.shape == column.shape[1:]
                np.testing.assert_allclose(value, getattr(np, name)(column.astype(float), axis=0), rtol=1e-6)
            assert found["obs"][name]["word"] is None


def test_a_pickle_is_small_and_stays_the_same_snapshot(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = counting_dataset("data", [1] * 5000)
    handles = pickle.dumps(data), pickle.dumps(data.select(np.arange(0, 5000, 2)))
    assert max(map(len, handles)) < 1000
    counting_dataset("data", [7], append=True)
    monkeypatch.chdir("/")
    assert [len(pickle.loads(handle)) for handle in handles] == [5000, 2500]
    assert (len(data), len(rs.Dataset(tmp_path / "data"))) == (5000, 5007)


def test_a_dataset_is_a_sequence_of_steps(tmp_path):
    data = counting_dataset(tmp_path, [2, 1])
    assert [step["obs"] for step in data] == [0, 1, 100]
    assert_same(data.__getitems__([2, 0]), [data[2], data[0]])
    assert "obs" in data and "cost" not in data


def test_reprs_say_what_is_there(tmp_path):
    data, buffer = counting_dataset(tmp_path, [1000, 234]), rs.ReplayBuffer(5000, box("uint8", (4, 4)), CHOICE)
    fields = "obs float64, action int64, reward float64"
    assert repr(data) == f"Dataset({str(tmp_path)!r}: 1,234 steps in 2 episodes; {fields})"
    assert "a view of" in repr(data.select([1])) and "234 steps in 1 episode;" in repr(data.select([1]))
    assert "0 steps, capacity=5,000" in repr(buffer) and "obs uint8[4, 4]" in repr(buffer)
    with rs.DatasetWriter(tmp_path, NUMBER, CHOICE, num_envs=2, append=True) as writer:
        assert repr(writer) == f"DatasetWriter({str(tmp_path)!r}, num_envs=2)"
    assert repr(writer).endswith("closed)")


def test_torch_is_not_imported_to_write_read_save_or_sample(tmp_path):
    counting_dataset(tmp_path / "data", [3])
    script = """
import sys, rollstore as rs
data = rs.Dataset("data")
data.verify(), data[:], data.episode(0), data.statistics(), repr(data)
assert "gymnasium" not in sys.modules
with rs.DatasetWriter("data", data.observation_space, data.action_space, append=True) as writer:
    writer.add_episode(data.episode(0))
rs.Sampler(rs.save(rs.Dataset("data"), "saved"), 2, device=None).sample()
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert len(rs.Dataset(tmp_path / "saved")) == 6


def test_sources_with_unlike_extras_merge_on_those_that_are_named(tmp_path):
    buffers = []
    for other in "log_prob", "value":
        options = {"extras": {other: NUMBER, "cost": NUMBER}, "dtypes": {other: "float16", "cost": "float32"}}
        buffers.append(rs.ReplayBuffer(9, NUMBER, CHOICE, **options))
        add_counting(buffers[-1], 0, 1, extras={other: 1, "cost": len(buffers)})
    merged = rs.save(buffers, tmp_path / "merged", extras=["cost"])
    assert list(merged.extras) == ["cost"]
    assert_same(merged["cost"], np.float32([1, 2]))
    assert rs.save(buffers, tmp_path / "bare", extras=[]).extras == {}
    with pytest.raises(ValueError, match=r"^extras: .*'value', 'cost'.*log_prob"):
        rs.save(buffers, tmp_path / "never", extras=["log_prob"])


def test_a_buffer_is_saved_while_it_is_overwritten(tmp_path, monkeypatch):
    buffer, add_steps = rs.ReplayBuffer(201, NUMBER, CHOICE), saving.add_steps
    add_counting(buffer, 0, 200)

    def overtake(writer, steps, **options):
        add_steps(writer, steps, **options)
        add_counting(buffer, 1000, 39)

    monkeypatch.setattr("rollstore.storage.save._CHUNK_BYTES", 3000)
    monkeypatch.setattr(saving, "add_steps", overtake)
    saved = rs.save(buffer, tmp_path / "saved")
    assert saved.episodes["start"].tolist() == ["reset"] + ["unknown"] * (len(saved.episodes["id"]) - 1)
    assert len(saved.episodes["id"]) > 1 and (np.diff(saved["obs"]) > 0).all() and saved["obs"].max() < 200
    assert np.array_equal(saved["next_obs"], saved["obs"] + 1) and np.array_equal(saved["reward"], saved["obs"])
