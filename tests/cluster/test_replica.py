"""Streaming a share from one folder to another, and the driver's last check. Ray is not started here."""

import numpy as np
import pytest
from cluster_envs import Walk, assert_same

import rollstore as rs
from optional import need
from rollstore.errors import FormatError
from rollstore.storage import replica
from rollstore.storage.bulk import begin_episodes
from rollstore.storage.folder import create_dataset
from rollstore.storage.replica import Receiver, Replica, committed_steps, fence, is_fenced
from rollstore.storage.shares import ShareWriter


def make(path, compress=False):
    create_dataset(path, Walk.observation_space, Walk.action_space, compress=compress)
    return path


def join(path):
    return ShareWriter(path, share=0, num_envs=None)


def play(writer, *ids):
    for episode in ids:
        env = Walk()
        obs, done = env.reset(seed=episode)[0], False
        begin_episodes(writer, [0], ids=np.array([episode]))
        while not done:
            next_obs, reward, done, *_ = env.step(None)
            writer.add(obs, [0.0], reward, next_obs, done, False)
            obs = next_obs
    writer.flush()


class Remote:
    """An attempt on another machine."""

    def __init__(self, path, scratch):
        self.receiver = Receiver(path, 0)
        self.replica = Replica(scratch, self.receiver.handover, self.receiver.read_index)
        self.writer = join(scratch)

    def send(self, max_bytes=1 << 20):
        for piece in self.replica.pieces(max_bytes):
            assert piece.size <= max_bytes or len(piece.records) == 80
            self.receiver.append(piece)
        assert self.replica.backlog() == 0


def ids(path):
    return rs.Dataset(path).episodes["id"].tolist()


@pytest.mark.parametrize("seed", range(6))
def test_any_history_of_attempts_reads_like_one_writer(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(replica, "_INDEX_PIECE", 700)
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
    seen = [(remote.receiver.append(piece), ids(path))[1] for piece in remote.replica.pieces(1)]
    assert seen == [[], [], [0, 1, 2]]


def test_data_and_records_are_written_before_the_commit_that_names_them(tmp_path, monkeypatch):
    remote = Remote(make(tmp_path / "data"), tmp_path / "scratch")
    play(remote.writer, 0)
    synced = []
    monkeypatch.setattr(replica, "_write", lambda path, offset, _: synced.append((path.suffix, offset)))
    remote.send()
    assert synced == [(".rows", 0), (".plane0", 0), (".heap", 0), (".index", 1536), (".index", 512), (".index", 1024)]


def test_a_damaged_missing_or_repeated_piece_is_refused_and_changes_nothing(tmp_path):
    remote = Remote(path := make(tmp_path / "data"), tmp_path / "scratch")
    play(remote.writer, 0, 1, 2)
    first, second, last = remote.replica.pieces(1)

    def refused(piece):
        before = {file: file.read_bytes() for file in path.iterdir()}
        with pytest.raises(FormatError, match="arrived damaged"):
            remote.receiver.append(piece)
        assert before == {file: file.read_bytes() for file in path.iterdir()}

    remote.receiver.append(first)
    refused(first)
    refused(last)
    remote.receiver.append(second)
    for data in (last.records, *last.parts):
        for at in range(0, len(data), max(1, len(data) // 80)):
            data[at] ^= 0x80
            refused(last)
            data[at] ^= 0x80
    refused(last._replace(commit=b"\1" + last.commit[1:]))
    refused(last._replace(records=last.records[:-1]))
    refused(last._replace(parts=last.parts[:-1]))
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
    Replica(tmp_path / "new", receiver.handover, receiver.read_index)
    assert ids(tmp_path / "new") == ids(path) == [0]


def test_a_writer_may_join_a_replica_again_before_it_adds(tmp_path):
    remote = Remote(path := make(tmp_path / "data"), tmp_path / "scratch")
    remote.writer.close()
    remote.send()
    play(join(tmp_path / "scratch"), 4, 5)
    remote.send()
    rs.Dataset(path).verify()
    assert ids(path) == [4, 5]


def test_the_loss_of_a_whole_streamed_segment_shows(tmp_path):
    remote = Remote(path := make(tmp_path / "data"), tmp_path / "scratch")
    play(remote.writer, 0)
    remote.send()
    for file in path.glob("0000-*"):
        file.unlink()
    with pytest.raises(FormatError, match="missing"):
        rs.Dataset(path)


def test_what_was_sent_no_longer_takes_space_on_the_worker(tmp_path):
    trial = tmp_path / "trial"
    trial.write_bytes(b"x" * (1 << 20))
    replica._discard(trial, 0, 1 << 20)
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
    with pytest.raises(RuntimeError) as caught, writer:
        play(writer, 1)
    assert is_fenced(caught.value) and not is_fenced(RuntimeError("out of memory"))
    assert ids(path) == [0]


def test_the_driver_checks_at_the_end_that_the_dataset_holds_the_results(tmp_path):
    need("ray")
    from rollstore.collection.ray_engine.desk import Desk

    desk = Desk(1, path := make(tmp_path / "data"), None, print, print, stream=False)
    desk.begin(slot := desk.slot_of(0, "only", "begin"))
    with join(path) as writer:
        play(writer, 0, 1)
    desk.finish(slot, "result", 7)
    assert desk.results() == ["result"]
    with join(path) as writer:
        writer.trim(1, 4, 0)
    with pytest.raises(rs.WorkerError, match=r"finished with 7 steps, but the dataset holds 3.*resume=True"):
        desk.results()
