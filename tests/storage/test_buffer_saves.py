"""`buffer.save` and `load`, compressed buffers, and values that are written again."""

import os
import pickle
import signal
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollstore as rs
from helpers.dataset_model import assert_same, episodes_of
from helpers.interpreter import run_script
from helpers.systems import PROCESSES, WINDOWS, linux_only

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
SAMPLE = Path(__file__).parents[1] / "data" / "rollstore" / "saved-buffer-v1"
NUMBERS, NOISE = spaces.Discrete(1 << 40), np.random.default_rng(0).integers(256, size=2048, dtype=np.uint8)
SPACE = spaces.Dict(frame=spaces.Box(0, 255, (2048,), np.uint8), number=NUMBERS, word=spaces.Text(13))


def frames(numbers):
    """A background that compresses only as a difference, and that changes now and then; every fifth is noise."""
    numbers = np.asarray(numbers)[..., None]
    made = NOISE[(np.arange(2048) + numbers // 50) % 2048] ^ np.where(numbers % 5, 0, NOISE * NOISE[numbers % 2048])
    made[..., :8] = numbers.astype("<i8").view(np.uint8)
    return made.astype(np.uint8)


def observe(numbers):
    return {"frame": frames(numbers), "number": numbers, "word": [str(number) for number in numbers]}


def buffer_of(capacity, **options):
    return rs.ReplayBuffer(
        capacity, SPACE, NUMBERS, num_envs=2, extras={"z": ((300,), "int64")}, mutable=["z"], **options
    )


def play(target, steps):
    for step in steps:
        numbers = np.array([2 * step, 2 * step + 1])
        extras = {"z": numbers[:, None].repeat(300, axis=1)}
        target.add(
            observe(numbers), numbers, numbers, observe(numbers + 2), numbers % 23 == 22, [False] * 2, extras=extras
        )


def check(batch):
    assert np.array_equal(batch["obs"]["frame"], frames(batch["action"]))
    assert np.array_equal(batch["next_obs"]["frame"], frames(batch["action"] + 2))
    assert (batch["z"] == batch["z"][:, :1]).all() and np.array_equal(batch["z"][:, 0] % 2**32, batch["action"])


def everything(buffer):
    return rs.Sampler(
        buffer, 10**5, order="sequential", fields=["obs", "action", "next_obs", "z", "step_id"], device=None
    ).sample()


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("capacity", "steps"), [(4, 9), (600, 0), (600, 100), (600, 1000)])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_loaded_buffer_goes_on_as_the_one_that_was_saved(tmp_path, compress, capacity, steps, in_file):
    buffer, plain = buffer_of(capacity, compress=compress), buffer_of(capacity)
    for each in (buffer, plain):
        play(each, range(steps))
        if steps == 100:
            ids = everything(each)["step_id"][::3]
            each.update(ids, {"z": everything(each)["z"][::3] + 2**32})
    buffer.save(tmp_path / "saved")
    loaded = rs.ReplayBuffer.load(tmp_path / "saved", file=tmp_path / "ring" if in_file else None)
    for more in (range(0), range(steps, steps + 5), range(steps + 5, steps + 400)):
        play(loaded, more), play(plain, more)
        assert_same(episodes_of(loaded), episodes_of(plain))
        assert not len(plain) or np.array_equal(
            everything(pickle.loads(ForkingPickler.dumps(loaded)))["step_id"], everything(plain)["step_id"]
        )
    assert (loaded.capacity, loaded.path) == (capacity, tmp_path / "ring" if in_file else None)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["ring", "saved"][not in_file :]


def test_a_cut_and_a_clear_are_kept_and_an_open_episode_can_be_cut(tmp_path):
    play(buffer := buffer_of(99), range(3))
    buffer.clear(), play(buffer, [3]), buffer.cut([0]), buffer.save(tmp_path / "saved")
    first, second = (rs.ReplayBuffer.load(tmp_path / "saved") for _ in range(2))
    second.cut()
    play(first, [4]), play(second, [4])
    assert first.episodes["length"].tolist() == [1, 2, 1] and second.episodes["length"].tolist() == [1, 1, 1, 1]


def play_for_ever(buffer, first=0):
    play(buffer, range(first, 2**30))


def update_for_ever(buffer):
    sampler = rs.Sampler(buffer, 32, fields=["step_id", "action"], device=None)
    for count in range(1, 2**30):
        batch = sampler.sample(timeout=None)
        buffer.update(batch["step_id"], {"z": (batch["action"] + count * 2**32)[:, None].repeat(300, axis=1)})


@pytest.mark.parametrize("compress", [False, True])
def test_nothing_is_torn_while_writers_and_updaters_run_and_are_killed(tmp_path, compress):
    buffer, updated = buffer_of(300, compress=compress), 0
    sampler = rs.Sampler(buffer, 64, device=None)
    for attempt in range(6):
        jobs = [(play_for_ever, (buffer, attempt * 10**6)), (update_for_ever, (buffer,)), (update_for_ever, (buffer,))]
        processes = [PROCESSES.Process(target=job, args=arguments) for job, arguments in jobs]
        try:
            for process in processes:
                process.start()
            for _ in range(10):
                for _ in range(10):
                    check(batch := sampler.sample(timeout=60.0))
                    updated += np.count_nonzero(batch["z"][:, 0] >> 32)
                buffer.save(tmp_path / "saved")
                if len(loaded := rs.ReplayBuffer.load(tmp_path / "saved")):
                    check(everything(loaded))
                play(loaded, range(10**8, 10**8 + 60))
                check(everything(loaded))
                assert len(loaded) == loaded.episodes["length"].sum() == len(everything(loaded)["z"])
        finally:
            for process in processes:
                process.kill(), process.join()
        check(everything(buffer))
    assert updated


def test_updates_of_slices_stale_ids_and_mistakes():
    play(buffer := buffer_of(40), range(14))
    batch = rs.Sampler(
        buffer, 99, order="sequential", sequence_length=4, boundary="pad", fields=["step_id", "z"]
    ).sample()
    buffer.update(batch["step_id"], {"z": batch["z"] + 2**32})
    check(now := everything(buffer))
    assert (now["z"] >> 32 == 1).all()
    for step_id, values, message in [
        ([0], {"action": [1]}, r"mutable=\['z'\], got \['action'\]"),
        ([0], {"z": np.zeros((1, 3))}, r"z: expected the shape \(1, 300\)"),
        ([0], {"z": np.full((1, 300), 0.5)}, "z: expected int64"),
        ([0, 999], {"z": np.zeros((2, 300))}, "step_id"),
        ([-2], {"z": np.zeros((1, 300))}, "step_id"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.update(step_id, values)
    assert np.array_equal(everything(buffer)["z"], now["z"])
    play(buffer, range(14, 40))
    buffer.update(now["step_id"], {"z": torch.full(now["z"].shape, -1)})
    assert not (everything(buffer)["z"] >> 32).any()
    with pytest.raises(ValueError, match="mutable: expected extras"):
        rs.ReplayBuffer(9, NUMBERS, NUMBERS, mutable=["reward"])


@linux_only
def test_a_compressed_buffer_touches_little_memory_however_long_it_runs():
    buffer, frame = (
        rs.ReplayBuffer(2000, spaces.Box(0, 255, (84, 84), np.uint8), NUMBERS, compress=True),
        np.zeros((84, 84), np.uint8),
    )
    frame.flat[:2048] = NOISE
    for step in range(20_000):
        after = frame.copy()
        after.flat[step % 64 * 100] ^= 255
        buffer.add(frame, 0, 0, frame := after, False, False)
    assert os.stat(buffer._ring.path).st_blocks * 512 < 2000 * 84 * 84 / 4
    assert np.array_equal(buffer.episode(0)["next_obs"][-1], frame)


def save_for_ever(buffer, path):
    while True:
        buffer.save(path)


def save_on_a_small_disk(buffer, path):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    with pytest.raises(OSError, match="too large"):
        buffer.save(path)


def test_a_save_that_is_killed_or_fails_leaves_the_one_before(tmp_path):
    play(buffer := buffer_of(2000), range(500))
    buffer.save(path := tmp_path / "saved")
    for delay in np.linspace(0.01, 0.08, 6):
        processes = [PROCESSES.Process(target=save_for_ever, args=(buffer, path)) for _ in range(2)]
        saved = path.stat().st_mtime_ns
        [process.start() for process in processes]
        while path.stat().st_mtime_ns == saved:
            time.sleep(0.001)
        time.sleep(delay)
        for process in processes:
            process.kill(), process.join()
        assert len(rs.ReplayBuffer.load(path)) == 1000 and len(list(tmp_path.iterdir())) <= 2
    if WINDOWS:  # It has no limit on a file's size.
        return
    (process := PROCESSES.Process(target=save_on_a_small_disk, args=(buffer, path))).start(), process.join()
    assert process.exitcode == 0 and len(rs.ReplayBuffer.load(path)) == 1000 and list(tmp_path.iterdir()) == [path]


def test_other_files_are_left_alone_and_damage_is_found(tmp_path):
    buffer = rs.ReplayBuffer(9, NUMBERS, NUMBERS, path=tmp_path / "ring")
    buffer.add(0, 0, 0, 1, False, False)
    for path in (tmp_path / "ring", tmp_path):
        with pytest.raises(FileExistsError, match="not a saved buffer"):
            buffer.save(path)
    with pytest.raises(rs.FormatError, match="not a file that buffer"):
        rs.ReplayBuffer.load(tmp_path / "ring")
    buffer.save(path := tmp_path / "saved")
    with pytest.raises(FileExistsError):
        rs.ReplayBuffer.load(path, file=tmp_path / "ring")
    whole = path.read_bytes()
    for at in range(len(whole)):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]):
            path.write_bytes(content)
            with pytest.raises(rs.FormatError, match="saved"):
                rs.ReplayBuffer.load(path)


def test_a_pickled_handle_whose_buffer_is_gone_names_save(tmp_path):
    script = """
        import pickle, gymnasium, rollstore
        space = gymnasium.spaces.Discrete(2)
        open("buffer.pkl", "wb").write(pickle.dumps(rollstore.ReplayBuffer(9, space, space).handle([0])))
    """
    run_script(tmp_path, script)
    with pytest.raises(FileNotFoundError, match=r"buffer\.save\(path\)"):
        pickle.loads((tmp_path / "buffer.pkl").read_bytes())


def test_the_kept_sample_loads_and_goes_on():
    play(buffer := rs.ReplayBuffer.load(SAMPLE), [3])
    check(found := everything(buffer))
    assert buffer.episodes["length"].tolist() == [4, 4] and (found["z"][:, 0] >> 32).tolist() == [1] + [0] * 7
