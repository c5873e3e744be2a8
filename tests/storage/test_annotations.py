"""`Dataset.annotate`: its values, what lacks them, and what a kill or damage does."""

import gc
import json
import pickle
import shutil
import struct
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import rollstore as rs
from helpers import second_reader
from helpers.dataset_model import CHOICE, NUMBER, add_counting, assert_same, checksums, counting_dataset
from helpers.systems import WINDOWS, unix_only

SAMPLE = Path(__file__).parents[1] / "data" / "rollstore" / "annotated"


@pytest.fixture
def data(tmp_path):
    """Two envs whose episodes are committed in pieces, so that the order of the rows is not that of the steps."""
    with rs.DatasetWriter(tmp_path / "data", NUMBER, CHOICE, num_envs=2) as writer:
        for step in range(12):
            obs, ends = np.array([step, 100 + step]), [step % 5 == 4, step % 4 == 3]
            writer.add(obs, obs, obs / 2, obs + 1, ends, [False, False])
            if step % 3 == 1:
                writer.flush()
    return rs.Dataset(tmp_path / "data")


def annotated(data):
    steps = {
        "double": lambda episode: 2 * episode["obs"],
        "parts": {"wide": torch.as_tensor(data["action"])[:, None].expand(-1, 300), "odd": data["action"] % 2 == 1},
        "word": [f"é{action % 3}" for action in data["action"]],
    }
    episodes = {"success": lambda episode: episode["return"] > 99, "label": [f"no. {id}" for id in data.episodes["id"]]}
    return data.annotate(steps=steps, episodes=episodes)


def check(steps):
    action = np.asarray(steps["action"])
    assert np.array_equal(steps["double"], 2 * np.asarray(steps["obs"]))
    assert np.array_equal(steps["parts"]["wide"][..., 299], action) and np.array_equal(
        steps["parts"]["odd"], action % 2
    )
    assert np.ravel(steps["word"]).tolist() == [f"é{each % 3}" for each in action.ravel()]


def test_annotations_work_as_extras_and_as_columns(data, tmp_path):
    before, stored = checksums(data.path), second_reader.read(data.path)
    new = annotated(data)
    assert before.items() <= checksums(data.path).items() and "double" not in data
    assert_same(second_reader.read(data.path)[1], stored[1])
    views = [new.select([4, 0, 2]), pickle.loads(pickle.dumps(new.select([3, 1])))]
    for each in (new, rs.Dataset(data.path), *views, rs.save([new, views[0]], tmp_path / "saved")):
        each.verify()
        check(each[:]), check(each[[3, 1]]), check(each.episode(1))
        assert np.array_equal(each.episodes["success"], each.episodes["return"] > 99)
        assert each.episode(1)["label"] == each.episodes["label"][1] and list(each.extras) == [
            "double",
            "parts",
            "word",
        ]
        for options in ({"offsets": [-1, 0, 2]}, {"order": "blocks", "sequence_length": 2}, {"n_step": 2, "gamma": 1}):
            check(rs.Sampler(each, 16, **options).sample())
        batch = rs.Sampler(each, 16, fields=["episode_success", "episode_return", "episode_label"]).sample()
        assert (
            torch.equal(batch["episode_success"], batch["episode_return"] > 99)
            and batch["episode_label"][0][:3] == "no."
        )
    assert new.statistics(["double"])["double"]["max"] == 222 and new["parts/odd"].dtype == bool


def test_a_name_is_replaced_or_removed_and_older_snapshots_keep_theirs(data):
    first = data.annotate(steps={"x": np.arange(24)}, episodes={"z": np.ones(6), "y": np.ones(6)})
    handle = pickle.dumps(first)
    second = data.annotate(steps={"x": np.ones((24, 2), np.float16)}, episodes={"y": None})
    assert first["x"].tolist() == list(range(24)) and second["x"].shape == (24, 2)
    assert "y" in first.episodes and "y" not in second.episodes and "z" in second.episodes
    assert "x" not in second.annotate(steps={"x": None}, episodes={"z": None})
    if WINDOWS:  # The files stay while they are mapped, and until the next change.
        del first, second
        gc.collect()
        data.annotate()
    with pytest.raises(KeyError, match="was replaced since"):
        pickle.loads(handle)["x"]
    assert not list(data.path.glob("annotation-*"))


def test_steps_that_come_later_lack_it_and_say_so(tmp_path):
    writer = rs.DatasetWriter(tmp_path / "data", NUMBER, CHOICE)
    add_counting(writer, 0, 3), add_counting(writer, 10, 2, end=None), writer.flush()
    rs.Dataset(writer.path).annotate(steps={"x": np.arange(5)}, episodes={"won": [True, False]})
    add_counting(writer, 12, 1), add_counting(writer, 20, 2), writer.close()
    data = rs.Dataset(writer.path)
    for ask in (lambda: data["x"], lambda: data[0]["x"], lambda: data.episode(2)["x"], lambda: data.episodes["won"]):
        with pytest.raises(KeyError, match="2 episodes lack the annotation"):
            ask()
    for key in ("x", "prev_x", "episode_won"):
        with pytest.raises(ValueError, match="2 episodes lack the annotation"):
            rs.Sampler(data, 2, fields=[key])
    assert data.select([0])["x"].tolist() == [0, 1, 2] and data.select([0]).episodes["won"].tolist() == [True]
    assert data.annotate(steps={"x": lambda episode: episode["obs"]})["x"].tolist() == data["obs"].tolist()


def test_a_view_is_annotated_in_its_own_order(data):
    view = data.select([5, 1]).annotate(steps={"x": lambda episode: episode["obs"]}, episodes={"place": [0, 1]})
    assert np.array_equal(view["x"], view["obs"]) and "x" not in rs.Dataset(data.path)
    assert rs.Dataset(data.path).select([1, 5]).episodes["place"].tolist() == [1, 0]


def fails_late(episode):
    return episode["obs"][: 3 if episode["id"] == 4 else None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": {"x": np.arange(23)}}, r"x: expected a value for each of 24 steps, got the shape \(23,\)"),
        ({"steps": {"x": 3}}, "each of 24 steps"),
        ({"steps": {"x": fails_late}}, "steps of episode 4"),
        (
            {"steps": {"x": lambda episode: episode["obs"] / 4 if episode["id"] else episode["action"]}},
            "expected int64",
        ),
        ({"steps": {"x": lambda episode: np.ones((episode["length"], episode["length"]))}}, "as at first"),
        ({"steps": {"x": [1] * 23 + ["a"]}}, "numbers of one shape, or text"),
        ({"steps": {"x": np.ones(24, complex)}}, "numbers of one shape, or text"),
        ({"steps": {"reward": np.ones(24)}}, "stored or reserved"),
        ({"steps": {"obs/x": np.ones(24)}}, "without a slash"),
        ({"steps": {"x": None}}, "None removes"),
        ({"steps": {"task": np.ones(24)}}, "stored or reserved"),
        ({"episodes": {"kept": np.ones(6)}}, "is an annotation of steps"),
        ({"steps": {"x": np.ones(24)}, "episodes": {"x": np.ones(6)}}, "is an annotation of episodes"),
        ({"steps": {"x": np.ones((24, *[1] * 17))}}, "at most 16 axes"),
        ({"steps": {"x": {"a": {"b": np.ones(24)}, "a/b": np.ones(24)}}}, "a name for each leaf"),
        ({"steps": {"x": {"\udcff": np.ones(24)}}}, "UTF-8"),
        ({"steps": {"x": {str(leaf): np.ones(24) for leaf in range(1019)}}}, "at most 1,024 fields"),
        ({"steps": {"x": np.ma.masked_less(np.arange(24), 3)}}, "masked"),
        ({"episodes": {"x": lambda episode: 2**60 + 1 if episode["id"] else 0.5}}, "would round"),
        ({"steps": [np.ones(24)]}, "expected a dict"),
        ({"episodes": {"x": np.ones(24)}}, "each of 6 episodes"),
        ({"episodes": {"x": lambda episode: episode["obs"]}}, "like the first"),
        ({"episodes": {"x": lambda episode: None}}, "numbers of one shape, or text"),
        ({"episodes": {"length": np.ones(6)}}, "stored or reserved"),
        ({"steps": {"kept": np.ones(24)}, "episodes": {"x": lambda episode: 1 / (3 - episode["id"])}}, "division"),
    ],
)
def test_a_mistake_raises_and_changes_nothing(data, arguments, message):
    data = data.annotate(steps={"kept": np.arange(24)})
    before = checksums(data.path)
    with pytest.raises((ValueError, TypeError, ZeroDivisionError), match=message):
        data.annotate(**arguments)
    assert checksums(data.path) == before


def test_a_cost_can_be_added_to_what_collect_made(tmp_path):
    data = rs.collect("CartPole-v1", None, tmp_path / "data", episodes=3, progress=False)
    data = data.annotate(steps={"cost": lambda episode: episode["action"] * 0.5})
    assert data.episodes["cost"].sum() == data["action"].sum() / 2
    with pytest.raises(ValueError, match="save stores it"):
        rs.Sampler(data, 2, n_step=2, gamma=1)
    assert np.array_equal(rs.save(data, tmp_path / "copy").episodes["cost"], data.episodes["cost"])


@unix_only
def test_every_damaged_byte_is_found(data):
    data.annotate(steps={"x": np.arange(24, dtype=np.uint8)}, episodes={"y": np.ones(6)})
    for file in [data.path / "annotations", *data.path.glob("annotation-*")]:
        whole = file.read_bytes()
        flipped = [whole[:at] + bytes([whole[at] ^ 64]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
        for content in (*flipped, whole[:-1], whole[:9], b""):
            file.unlink(), file.write_bytes(content)
            with pytest.raises(rs.FormatError, match=file.name):
                rs.Dataset(data.path).verify()
            if file.name != "annotations":
                assert len(rs.Dataset(data.path)) == 24
        file.unlink(), file.write_bytes(whole)


def test_several_may_annotate_at_once(data):
    def add(number):
        data.annotate(steps={f"x{number}": lambda episode: time.sleep(0.002) or episode["obs"] + number})

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(12)))
    new = rs.Dataset(data.path)
    assert all(np.array_equal(new[f"x{number}"], new["obs"] + number) for number in range(12))


def test_a_dataset_that_was_replaced_is_not_annotated(data):
    rs.save(annotated(data).select([0]), data.path, overwrite=True, extras=[])
    with pytest.raises(FileNotFoundError, match="was replaced"):
        data.annotate(steps={"x": np.ones(24)})
    assert len(list(data.path.rglob("annotation-*"))) == 2 and not rs.Dataset(data.path).extras


ANNOTATE_FOR_EVER = """
import itertools, sys, numpy as np, rollstore as rs
data = rs.Dataset(sys.argv[1])
for n in itertools.count():
    data.annotate(steps={"a": np.full((len(data), 64), n), "b": np.full(len(data), n)}, episodes={"c": [n, n]})
    print(n, flush=True)
"""


def test_a_kill_leaves_the_old_annotations_or_the_new(tmp_path):
    path = counting_dataset(tmp_path / "data", [500, 300]).path
    for delay in np.linspace(0, 0.02, 12):
        with subprocess.Popen([sys.executable, "-c", ANNOTATE_FOR_EVER, path], stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            assert rs.Dataset(path)["b"].std() == 0
            time.sleep(delay)
            process.kill()
            finished = len(process.stdout.readlines())
        data = rs.Dataset(path)
        data.verify()
        assert len({*np.unique(data["a"]), *data["b"], *data.episodes["c"]}) == 1 and data["b"][0] >= finished
    data.annotate()
    assert len(list(path.glob("annotation-*"))) == 5


def test_the_kept_sample_opens_and_is_as_the_format_page_says(tmp_path):
    data = rs.Dataset(shutil.copytree(SAMPLE, tmp_path / "data"))
    data.verify()
    assert data["x"].tolist() == [10, 11, 12] and data["word"].tolist() == ["é", "é", "b"]
    assert data.episodes["won"].tolist() == [True, False] and data.tasks == [{"level": 1}, (2, 3)]

    def after_header(name):
        content = (SAMPLE / name).read_bytes()
        magic, size, segments = struct.unpack_from("<8sQQ", content)
        assert magic == b"rsannot1" and content[-4:] == struct.pack("<I", zlib.crc32(content[:-4]))
        return size, content[24 + 24 * segments : -4]

    entry = next(entry for entry in json.loads(after_header("annotations")[1])["entries"] if entry["name"] == "x")
    assert after_header(entry["files"][1]) == (2, struct.pack("<5h", 0, 10, 11, 0, 12))


def test_no_change_drops_annotations_that_its_caller_did_not_ask_about(data):
    data.annotate(episodes={"label": np.arange(6)})
    with pytest.raises(FileExistsError, match="has changed since it was opened"):
        rs.save(data.select([0]), data.path, overwrite=True)
    with pytest.raises(ValueError, match=r"label: expected a view with all .* without 5 of them"):
        data.select([0]).annotate(episodes={"label": [9]})
    assert rs.Dataset(data.path).episodes["label"].tolist() == list(range(6))
