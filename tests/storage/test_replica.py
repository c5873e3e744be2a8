"""Streaming a share from one folder to another. Ray is not started here."""

import contextlib
import subprocess

import numpy as np
import pytest

import rollstore as rs
from helpers.cluster_envs import Walk, assert_same
from helpers.rows import Rows
from helpers.systems import not_portable
from rollstore._core import Receiver, Replica, committed_steps
from rollstore.errors import Fenced, FormatError
from rollstore.storage.folder import create_dataset
from rollstore.storage.shares import ShareWriter, fence


def make(path, compress=False):
    create_dataset(path, Walk.observation_space, Walk.action_space, compress=compress)
    return path


def join(path):
    return ShareWriter(path, share=0, num_envs=None)


def play(writer, *ids):
    rows = Rows(writer)
    for episode in ids:
        env = Walk()
        obs, done = env.reset(seed=episode)[0], False
        rows.start(0, obs, id=episode)
        while not done:
            next_obs, reward, done, *_ = env.step(None)
            rows.step(0, [0.0], reward, next_obs, done)
    writer.flush()


class Remote:
    """An attempt on another machine."""

    def __init__(self, path, scratch):
        self.receiver = Receiver(path, 0)
        scratch.mkdir()
        self.replica = Replica(scratch, 0, self.receiver.history())
        self.writer = join(scratch)

    def pieces(self, max_bytes):
        while (piece := self.replica.next_piece(max_bytes)) is not None:
            assert piece.size <= max_bytes or piece[:8].view("<u8") == 1
            yield piece

    def send(self, max_bytes=1 << 20):
        for piece in self.pieces(max_bytes):
            with contextlib.suppress(Fenced):
                self.receiver.append(piece)
        assert self.replica.backlog() == 0


def ids(path):
    return rs.Dataset(path).episodes["id"].tolist()


@pytest.mark.parametrize("seed", range(6))
def test_any_history_of_attempts_reads_like_one_writer(tmp_path, seed):
    rng, path = np.random.default_rng(seed), make(tmp_path / "data", compress=seed % 2)
    model, next_id, stale = {}, 0, []
    with join(make(tmp_path / "plain")) as plain:
        for attempt in range(4):
            remote = Remote(path, tmp_path / f"scratch{attempt}") if rng.random() < 0.75 else None
            writer = remote.writer if remote else join(path)
            inherited = writer.inherited()
            assert dict(zip(inherited["id"].tolist(), inherited["length"].tolist(), strict=True)) == model
            for old in stale:
                play(old.writer, next_id)
                old.send()
            for _ in range(rng.integers(3)):
                new = range(next_id, next_id := next_id + int(rng.integers(1, 6)))
                model |= {episode: 3 + episode % 9 for episode in new}
                episode = int(rng.choice(list(model)))
                length, keep = model.pop(episode), int(rng.integers(3))
                model |= {episode: min(keep, length)} if keep else {}
                for each in (writer, plain):
                    play(each, *new)
                    each.trim(episode, length, min(keep, length))
                    each.flush()
                if remote:
                    remote.send(int(rng.choice([1, 20_000, 1 << 20])))
            stale = [remote] if remote else []
            next_id += 1
            if not remote:
                writer.close()
    assert committed_steps(path, 0) == sum(model.values())
    assert_same(rs.Dataset(path), rs.Dataset(tmp_path / "plain"))


def test_nothing_counts_until_its_commit_has_arrived(tmp_path):
    remote = Remote(path := make(tmp_path / "data"), tmp_path / "scratch")
    play(remote.writer, 0, 1, 2)
    assert remote.replica.backlog() > 15 * 33 * 33
    seen = [(remote.receiver.append(piece), ids(path))[1] for piece in remote.pieces(1)]
    assert seen == [[], [], [0, 1, 2]]


def test_a_damaged_missing_or_repeated_piece_is_refused_and_changes_nothing(tmp_path):
    remote = Remote(path := make(tmp_path / "data"), tmp_path / "scratch")
    play(remote.writer, 0, 1, 2)
    first, second, last = remote.pieces(1)

    def refused(piece):
        before = {file: file.read_bytes() for file in path.iterdir()}
        with pytest.raises(FormatError, match="arrived damaged"):
            remote.receiver.append(piece)
        assert before == {file: file.read_bytes() for file in path.iterdir()}

    remote.receiver.append(first)
    refused(first)
    refused(last)
    remote.receiver.append(second)
    for at in [*range(160), *range(160, len(last), 37)]:
        last[at] ^= 0x80
        refused(last)
        last[at] ^= 0x80
    refused(last[:-1])
    refused(np.append(last, np.uint8(0)))
    remote.receiver.append(last)
    rs.Dataset(path).verify()
    assert ids(path) == [0, 1, 2]


def test_a_replica_inherits_only_what_was_committed_when_it_took_over(tmp_path):
    old = Remote(path := make(tmp_path / "data"), tmp_path / "old")
    play(old.writer, 0)
    old.send()
    receiver = Receiver(path, 0)
    play(old.writer, 1)
    old.send()
    (tmp_path / "new").mkdir()
    Replica(tmp_path / "new", 0, receiver.history())
    assert ids(tmp_path / "new") == ids(path) == [0]


def test_the_loss_of_a_whole_streamed_segment_shows(tmp_path):
    remote = Remote(path := make(tmp_path / "data"), tmp_path / "scratch")
    play(remote.writer, 0)
    remote.send()
    for file in path.glob("0000-*"):
        file.unlink()
    with pytest.raises(FormatError, match="missing"):
        rs.Dataset(path)


@not_portable
def test_what_was_sent_no_longer_takes_space_on_the_worker(tmp_path):
    trial = tmp_path / "trial"
    trial.write_bytes(b"x" * (1 << 20))
    subprocess.run(["fallocate", "--punch-hole", "--length", "1M", trial])
    if any(trial.read_bytes()):
        pytest.skip("this file system cannot punch holes")
    remote = Remote(path := make(tmp_path / "data"), tmp_path / "scratch")
    play(remote.writer, *range(100))
    remote.send(50_000)
    plane = (tmp_path / "scratch/0000-0000-00.plane0").stat()
    assert plane.st_blocks * 512 < plane.st_size / 10
    rs.Dataset(path).verify()


def test_a_fenced_writer_is_told_apart_from_a_failed_one(tmp_path):
    writer = join(path := make(tmp_path / "data"))
    play(writer, 0)
    fence(path, 0)
    with pytest.raises(Fenced), writer:
        play(writer, 1)
    assert ids(path) == [0]
