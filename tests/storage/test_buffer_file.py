"""Buffers that live in a file."""

import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.stamped import EPISODE, SPACE, STAMPS, add, check, holding, make, running, write

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

VERSION_1 = Path(__file__).parents[1] / "data" / "rollstore" / "buffer-v1.ring"
# Byte offsets in the header.
VERSION, DIRTY_IN, DESCRIPTION = 8, 40, 128


@pytest.fixture
def path(tmp_path):
    """A closed buffer that has wrapped."""
    with make(path=tmp_path / "ré play" / "ring") as buffer:
        write(buffer, 1, episodes=20)
    return buffer.path


def word(path, offset):
    return struct.unpack_from("<Q", path.read_bytes(), offset)[0]


def set_word(path, offset, value):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(struct.pack("<Q", value))


def test_it_opens_again_after_a_move_and_ids_go_on(path):
    before = make(path=path).episodes
    buffer = make(path=path.rename(path.with_name("moved")))
    np.testing.assert_equal(buffer.episodes, before)
    write(buffer, 2, episodes=1)
    assert buffer.episodes["id"][-2:].tolist() == [19, 20]
    check(rs.Sampler(buffer, 200, device=None).sample())
    assert [file.name for file in path.parent.iterdir()] == ["moved"]


def create_and_write(path):
    write(make(path=path), 1)


def test_it_opens_after_its_creator_was_killed_while_writing(tmp_path):
    with running(create_and_write, tmp_path / "ring"):
        # Both processes may find that there is no file yet.
        rs.Sampler(make(path=tmp_path / "ring"), 1, sequence_length=13, boundary="cross", device=None).sample(
            timeout=60
        )
    buffer = make(path=tmp_path / "ring")
    assert len(buffer) >= 13
    check(rs.Sampler(buffer, 99, order="epoch", device=None).sample())
    write(buffer, 2, episodes=3)
    assert buffer.episodes["length"][-3:].tolist() == [1, 2, 3]


def test_every_added_step_survives_a_kill(tmp_path):
    with holding(make(path=tmp_path / "ring"), *range(12 * EPISODE, 12 * EPISODE + 5)):
        pass
    assert make(path=tmp_path / "ring").episode(0)["action"].tolist() == [12 * EPISODE + time for time in range(5)]


def test_a_clear_is_kept(path):
    make(path=path).clear()
    assert len(make(path=path)) == 0


@pytest.mark.parametrize(
    "change",
    [
        {"capacity": 65},
        {"num_envs": 2},
        {"observation_space": spaces.Discrete(3)},
        {"action_space": spaces.Discrete(3)},
        {"extras": {"cost": ((), "float32")}},
        {"reward_shape": (2,)},
        {"dtypes": {"reward": "float32"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_arguments_are_refused_by_name(path, change):
    before, arguments = path.read_bytes(), {"observation_space": SPACE, "action_space": STAMPS, "num_envs": 1}
    with pytest.raises(ValueError, match=f"another {next(iter(change))}"):
        rs.ReplayBuffer(**{"capacity": 64, "path": path} | arguments | change)
    assert path.read_bytes() == before


@pytest.mark.parametrize(("size", "message"), [(-1, "truncated"), (5000, "truncated"), (200, "damaged"), (0, "not a")])
def test_a_truncated_file_is_refused(path, size, message):
    kept = path.read_bytes()[:size]
    path.write_bytes(kept)
    with pytest.raises(rs.FormatError, match=message):
        make(path=path)
    assert path.read_bytes() == kept


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (0, 1, "not a rollstore replay buffer"),
        (VERSION, 2, "version 2"),
        (24, 2**63, "damaged"),
        (DESCRIPTION, 0, "dam"),
    ],
)
def test_a_foreign_newer_or_damaged_header_is_refused(path, offset, value, message):
    set_word(path, offset, value)
    with pytest.raises(rs.FormatError, match=message):
        make(path=path)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(OSError, match=tmp_path.name):
        make(path=tmp_path)


def test_a_file_that_was_open_in_another_boot_is_refused(path):
    with holding(make(path=path), 0):
        pass
    set_word(path, DIRTY_IN, word(path, DIRTY_IN) + 1)
    with pytest.raises(rs.FormatError, match=r"not closed before the machine restarted.*recover=True"):
        make(path=path)
    assert len(make(path=path, recover=True)) == len(make(path=path)) > 0


@pytest.mark.parametrize("steps", [700, 1500])
@pytest.mark.parametrize("seed", range(8))
def test_recovery_keeps_true_steps_whichever_pages_reached_the_disk(tmp_path, seed, steps):
    def open_buffer(name, **options):
        return rs.ReplayBuffer(1000, STAMPS, STAMPS, path=tmp_path / name, **options)

    def play(buffer, times):
        for time in times:
            buffer.add(2 * time, time, 1, 2 * time + 2, time % 37 == 36, False)

    buffer = open_buffer("ring")
    play(buffer, range(steps - 200))
    older = np.fromfile(buffer.path, np.uint8)
    play(buffer, range(steps - 200, steps))
    mixed = np.fromfile(buffer.path, np.uint8)
    is_lost = np.random.default_rng(seed).random(len(mixed) // 4096 + 1) < 0.5
    np.where(is_lost.repeat(4096)[: len(mixed)], older, mixed).tofile(tmp_path / "after")
    set_word(tmp_path / "after", DIRTY_IN, word(buffer.path, DIRTY_IN) + 1)

    after = open_buffer("after", recover=True)
    assert len(after) >= min(steps, 970) - 300
    play(after, range(5000, 5010))
    batch = rs.Sampler(after, 2000, order="sequential", device=None).sample()
    assert (batch["obs"] == 2 * batch["action"]).all() and (batch["next_obs"] == batch["obs"] + 2).all()
    assert len(batch["obs"]) == len(after) and (np.diff(after.episodes["id"]) > 0).all()


def test_recovery_leaves_a_closed_file_alone_and_needs_a_path(path):
    before = path.read_bytes()
    make(path=path, recover=True)
    assert path.read_bytes() == before
    with pytest.raises(ValueError, match="recover: expected a path"):
        make(recover=True)


def test_the_last_writer_to_close_marks_the_file_clean(tmp_path):
    buffer = make(envs=2, path=tmp_path / "ring")
    handles = buffer.handle([0]), buffer.handle([1])
    for handle in handles:
        add(handle, 0)
    for handle in handles:
        assert word(buffer.path, DIRTY_IN) != 0
        handle.close()
    assert word(buffer.path, DIRTY_IN) == 0


def test_a_handle_does_not_open_another_buffer_at_the_same_path(path):
    handle = pickle.dumps(make(path=path).handle([0]))
    path.unlink()
    make(path=path)
    with pytest.raises(FileNotFoundError, match="gone"):
        pickle.loads(handle)


@pytest.mark.parametrize("seed", range(40))
def test_damaged_counters_and_rows_never_crash_or_hang(tmp_path, seed):
    rng, path = np.random.default_rng(seed), shutil.copy(VERSION_1, tmp_path)
    words = np.fromfile(path, np.uint64)
    # The pages after the header's are the lanes' counters, the episodes' records and the rows.
    for place in rng.choice(512 + np.flatnonzero(words[512 : 3 * 512 + 64]), 3):
        words[place] = [0, 1, int(words[place]) ^ 1 << int(rng.integers(64)), 2**64 - 1][rng.integers(4)]
    words.tofile(path)
    buffer = version_1(path)
    assert len(buffer) <= 16 and (buffer.episodes["length"] <= 8).all()
    windows = [{}, {"sequence_length": "episode"}, {"sequence_length": 3, "boundary": "cross", "frame_stack": 2}]
    windows += [{"fields": ["action", "init_obs", "return_to_go", "episode_id"], "n_step": 2, "gamma": 1}]
    for order in ("uniform", "epoch", rs.Prioritized()):
        for window in windows:
            try:
                assert len(rs.Sampler(buffer, 8, order=order, device=None, seed=0, **window).sample()["action"]) <= 8
            except rs.NothingToSample:
                continue


def version_1(path):
    space = spaces.Dict(image=spaces.Box(0, 255, (32, 32), np.uint8), speed=spaces.Box(-99, 99, (2,), np.float32))
    extras = {"cost": ((), "float32"), "note": spaces.Text(4, min_length=0, charset="abé")}
    return rs.ReplayBuffer(16, space, spaces.Discrete(99), num_envs=2, extras=extras, path=path)


def fill_version_1(buffer):
    """How the kept file was written. Env 0 has wrapped."""

    def observe(number):
        return {"image": np.full((1, 32, 32), number, np.uint8), "speed": np.float32([[number, -number]])}

    for env, numbers in enumerate([[0, 1, 2, 3, 4, 10, 11, 12], [20, 30, 31]]):
        for n in numbers:
            extras = {"cost": [n % 2], "note": ["é" * (n % 3)]}
            buffer.add(observe(n), [n], [n / 2], observe(n + 1), [n == 4], [n == 20], extras=extras, envs=[env])
    buffer.close()


def test_a_file_of_format_version_1_opens(tmp_path):
    buffer = version_1(shutil.copy(VERSION_1, tmp_path))
    assert {key: buffer.episodes[key].tolist() for key in ("id", "env", "length", "start", "end")} == {
        "id": [0, 1, 2, 3],
        "env": [0, 0, 1, 1],
        "length": [3, 3, 1, 2],
        "start": ["unknown", "reset", "reset", "reset"],
        "end": ["terminated", "cut", "truncated", "cut"],
    }
    steps, numbers = rs.save(buffer, tmp_path / "data")[:], np.array([2, 3, 4, 10, 11, 12, 20, 30, 31])
    assert (steps["action"] == numbers).all() and (steps["reward"] == numbers / 2).all()
    assert (steps["obs"]["speed"][:, 1] == -numbers).all() and (numbers + 1 == steps["next_obs"]["image"].T).all()
    assert steps["note"].tolist() == ["é" * (n % 3) for n in numbers] and (steps["cost"] == numbers % 2).all()
    fill_version_1(buffer)
    assert buffer.episodes["id"][-1] == 7
