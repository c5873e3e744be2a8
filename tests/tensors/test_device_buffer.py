"""A buffer on a device gives what the ordinary one does."""

import os
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollstore as rs
from helpers.counting import NUMBERS, plain, play
from helpers.replay_model import ACTIONS, KINDS, History, random_window
from helpers.rows import Rows
from helpers.systems import linux_only
from rollstore.arrays import upload
from rollstore.nested import leaves, map_leaves
from rollstore.sampling import lookup
from rollstore.storage.block import START, Block
from rollstore.storage.bulk import writer_of

ORDERS = ["uniform", "epoch", "blocks", "sequential", rs.Prioritized()]


class Both:
    """Passes each call to an ordinary buffer, and with tensors to one on a device."""

    def __init__(self, device, *args, **kwargs):
        self.usual, self.ours = rs.ReplayBuffer(*args, **kwargs), rs.ReplayBuffer(*args, **kwargs, device=device)
        self.num_envs = self.usual.num_envs

    def __getattr__(self, name):
        def send(leaf):
            return torch.from_numpy(leaf.copy()).to(self.ours.device) if isinstance(leaf, np.ndarray) else leaf

        def call(*args, **kwargs):
            getattr(self.usual, name)(*args, **kwargs)
            getattr(self.ours, name)(*map_leaves(send, args), **map_leaves(send, kwargs))

        return call


def random_buffers(seed, device):
    rng, kind = np.random.default_rng(seed), KINDS[["vector", "agents", "image"][seed % 3]]
    envs, lane = int(rng.integers(1, 4)), int(rng.choice([2, 3, 7, 12, 20]))
    both = Both(device, envs * lane, kind.space, ACTIONS, **kind.arguments(envs), mutable=["hidden"])
    return rng, both, History(rng, both, kind, lane)


def assert_same_batches(usual, ours, device, **options):
    expected, got = rs.Sampler(usual, 9, seed=0, **options), rs.Sampler(ours, 9, seed=0, device=device, **options)
    for _ in range(2):
        try:
            wanted = leaves(expected.sample())
        except rs.NothingToSample:
            with pytest.raises(rs.NothingToSample):
                got.sample()
            return 0
        batch = leaves(got.sample())
        assert list(batch) == list(wanted)
        for key, values in wanted.items():
            if key == "step_id" and isinstance(ours, list):  # In a mix, they are particular to each buffer.
                continue
            if isinstance(values, np.ndarray):
                assert batch[key].tolist() == values.tolist()
                continue
            assert batch[key].device.type == device
            exact = {} if key.startswith("discounted") else {"rtol": 0, "atol": 0}
            torch.testing.assert_close(batch[key].cpu(), values, **exact, msg=f"{key} with {options}")
    return 1


def assert_same_episodes(usual, ours):
    np.testing.assert_equal(ours.episodes, usual.episodes)
    np.testing.assert_equal(*([own.episode(i) for i in range(len(own.episodes["id"]))] for own in (ours, usual)))


@pytest.mark.parametrize("seed", range(12))
def test_every_order_and_window(monkeypatch, device, seed):
    monkeypatch.setattr(lookup, "_SUM_ELEMENTS", 40)
    (rng, both, history), compared = random_buffers(seed, device), 0
    for _ in range(4):
        history.advance(12)
        assert_same_episodes(both.usual, both.ours)
        for order in ORDERS:
            compared += assert_same_batches(both.usual, both.ours, device, order=order, **random_window(rng))
        goals = {"goal": rs.Goals(current=1, future=1, final=1, random=1)}
        fields = ["obs", "episode_end", "episode_cost"]
        compared += assert_same_batches(both.usual, both.ours, device, goals=goals, fields=fields, frame_stack=2)
    assert compared


@pytest.mark.parametrize("seed", range(3))
def test_in_a_mix(tmp_path, device, seed):
    rng, both, history = random_buffers(seed + 3, device)
    history.advance(40)
    data = rs.save(both.ours, tmp_path / "ours")
    np.testing.assert_equal(data[:], rs.save(both.usual, tmp_path / "usual")[:])
    mixes = [[(data, 1), (own, 2), (both.usual, 1), (own, 1)] for own in (both.usual, both.ours)]
    assert sum(assert_same_batches(*mixes, device, **random_window(rng)) for _ in range(8))


def test_agents_flags_over_n_steps(device):
    rng, flags = np.random.default_rng(0), ["agent_terminated", "agent_truncated", "agent_present"]
    both = Both(device, 80, NUMBERS, NUMBERS, reward_shape=(3,), extras=dict.fromkeys(flags, ((3,), "bool")))
    for step in range(60):
        extras = {name: rng.random(3) < odds for name, odds in zip(flags, (0.1, 0.2, 0.9), strict=True)}
        both.add(step, 0, rng.random(3) + 1, step + 1, step % 11 == 10, step % 7 == 6, extras=extras)
    for more in ({}, {"sequence_length": 4, "boundary": "pad"}, {"offsets": [-1, 2]}):
        assert assert_same_batches(both.usual, both.ours, device, n_step=3, gamma=0.5, **more)


@pytest.mark.parametrize("seed", range(4))
def test_save_load_and_update(tmp_path, device, seed):
    rng, both, history = random_buffers(seed, device)
    history.advance(30)
    history.step([0])
    ids = rs.Sampler(both.usual, 20, fields=["step_id"], device=None).sample()["step_id"]
    for name in ("usual", "ours"):
        getattr(both, name).save(tmp_path / name)
        setattr(both, name, rs.ReplayBuffer.load(tmp_path / name))
    assert both.ours.device.type == device
    assert_same_episodes(both.usual, rs.ReplayBuffer.load(tmp_path / "ours", device="cpu"))
    history.advance(3)
    both.update(ids, {"hidden": rng.integers(99, size=(20, 2))})
    assert_same_episodes(both.usual, both.ours)


def test_a_damaged_snapshot_is_refused(tmp_path):
    play(rs.ReplayBuffer(9, NUMBERS, NUMBERS, device="cpu"), 0, 4).save(path := tmp_path / "buffer")
    whole = path.read_bytes()
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        with pytest.raises(rs.FormatError):
            rs.ReplayBuffer.load(path)
    rs.ReplayBuffer(9, NUMBERS, NUMBERS).save(tmp_path / "usual")
    with pytest.raises(ValueError, match="host's memory"):
        rs.ReplayBuffer.load(tmp_path / "usual", device="cpu")


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint32", "uint64", "float16", "float64"])
def test_each_dtype_comes_back_bit_for_bit(tmp_path, device, dtype):
    values = np.frombuffer(np.random.default_rng(0).bytes(80), np.uint8)
    values = (values & 1 if dtype == "bool" else values).view(dtype)[:10].reshape(5, 2)
    both = Both(device, 9, NUMBERS, NUMBERS, extras={"x": ((2,), dtype), "none": ((0,), "float32")})
    for step, x in enumerate(values):
        both.add(step, 0, 1.0, step + 1, False, False, extras={"x": x, "none": np.zeros(0, np.float32)})
    both.ours.save(tmp_path / "buffer")
    assert rs.ReplayBuffer.load(tmp_path / "buffer").episode(0)["x"].tobytes() == values.tobytes()
    options = {"order": "sequential", "dtypes": {"x": dtype}}
    assert plain(rs.Sampler(both.ours, 5, device=device, **options).sample()) == plain(
        rs.Sampler(both.usual, 5, **options).sample()
    )


def test_bad_steps_are_refused_and_store_nothing(device):
    space = spaces.Box(0, 255, (2,), np.uint8)
    buffer = rs.ReplayBuffer(20, space, spaces.Box(-1, 1, ()), num_envs=2, extras={"x": ((), "int8")}, device=device)
    ones, no = torch.ones(2, device=device), torch.zeros(2, dtype=torch.bool, device=device)
    obs = torch.ones(2, 2, device=device)
    good = {"obs": obs, "action": ones, "reward": ones, "next_obs": obs, "terminated": no, "truncated": no}
    buffer.add(**good, extras={"x": ones})
    for change, message in [
        ({"obs": obs / 2}, "obs: expected uint8 values, got 0.5"),
        ({"next_obs": -obs.long()}, "next_obs: expected uint8 values, got -1"),
        ({"action": ones.double() * 1e99}, "action: expected float32 values"),
        ({"reward": obs}, r"reward: expected shape \(2,\), got \(2, 2\)"),
        ({"terminated": 2 * ones}, "terminated: expected bool values, got 2"),
        ({"truncated": obs}, r"truncated: expected shape \(2,\)"),
        ({"extras": None}, r"extras: expected a dict with the keys \['x'\]"),
        ({"extras": {"x": ["a", "b"]}}, "x: expected int8 values"),
        ({"envs": [1, 1]}, "each env once"),
        ({"envs": [0, 2]}, "envs: expected"),
        ({"info": {}}, "nothing here stores infos"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.add(**good | {"extras": {"x": ones}} | change)
    with pytest.warns(UserWarning, match="action: expected values that float32 holds"):
        buffer.add(**good | {"action": ones.double() / 3}, extras={"x": ones})
    assert buffer.episodes["length"].tolist() == [2, 2] and buffer.episode(1)["next_obs"].tolist() == [[1, 1]] * 2
    buffer.add(**good | {"next_obs": 200 * obs}, extras={"x": ones})
    with pytest.raises(ValueError, match="next_obs has values that int8 cannot hold"):
        rs.Sampler(buffer, 99, dtypes={"obs": "int8"}, device=device).sample()


def test_steps_that_never_follow_on_draw_the_usual_warning():
    buffer = play(rs.ReplayBuffer(99, NUMBERS, NUMBERS, device="cpu"), 0, 2)
    with pytest.warns(UserWarning, match="never the last next_obs"):
        for _ in range(5):
            buffer.add(7, 0, 1.0, 8, False, False)


@linux_only
def test_what_a_device_cannot_do_is_refused(tmp_path):
    for options, message in [({"path": tmp_path / "file"}, "has no file"), ({"compress": True}, "not compressed")]:
        with pytest.raises(ValueError, match=message):
            rs.ReplayBuffer(9, NUMBERS, NUMBERS, device="cpu", **options)
    with pytest.raises(ValueError, match=r"got the text \['action'\]"):
        rs.ReplayBuffer(9, NUMBERS, spaces.Text(3), device="cpu")
    with pytest.raises(ValueError, match="device: expected"):
        rs.ReplayBuffer(9, NUMBERS, NUMBERS, device="cuda:99")
    buffer = play(rs.ReplayBuffer(9, NUMBERS, NUMBERS, device="cpu"), 0, 2)
    with pytest.raises(ValueError, match="prefetch"):
        rs.Sampler(buffer, 1, prefetch=1)
    for thing in (buffer, buffer.handle([0]), sampler := rs.Sampler(buffer, 1)):
        with pytest.raises(TypeError, match="belongs to one process"):
            pickle.dumps(thing)
    if not (child := os.fork()):
        try:
            sampler.sample()
        except RuntimeError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_handles_and_subclasses():
    class Mine(rs.ReplayBuffer):
        pass

    buffer = Mine(20, NUMBERS, NUMBERS, num_envs=3, device="cpu")
    with buffer.handle([2, 0]) as handle:
        handle.add([1, 5], [0, 0], [1.0, 2.0], [2, 6], [False, False], [False, False])
    assert isinstance(buffer, Mine) and "device='cpu'" in repr(buffer)
    assert [(e["env"], e["obs"][0], e["return"]) for e in map(buffer.episode, range(2))] == [(2, 1, 1), (0, 5, 2)]


def test_add_sends_only_flags_to_the_host_and_sampling_nothing(copies):
    buffer = rs.ReplayBuffer(40, spaces.Box(0, 99, (3,)), NUMBERS, num_envs=4, device="cuda")
    sampler = rs.Sampler(buffer, 8, order=rs.Prioritized(), n_step=2, gamma=0.9, frame_stack=2, device="cuda")
    for step in range(20):
        obs, flags = torch.full((4, 3), float(step), device="cuda"), torch.arange(4, device="cuda") == step % 7
        buffer.add(obs, flags.long(), obs[:, 0] + 1, obs + 1, flags, flags)
    assert sampler.sample()["obs"].is_cuda and copies == [(torch.bool, 16)] * 20
    with pytest.warns(UserWarning, match="pass device=buffer.device") as caught:
        on_host = rs.Sampler(buffer, 8)
        assert on_host.sample()["obs"].is_cpu and on_host.sample()["obs"].is_cpu
    assert [warning.filename for warning in caught] == [__file__]


def test_the_fake_device_notes_blocking_uploads(copies):
    table, rows = torch.zeros(4, device="cuda"), np.arange(2)
    torch.zeros(3).to("cuda", non_blocking=True), table[1:], table[upload(rows, table.device)]
    assert not copies
    torch.zeros(3).to("cuda"), torch.as_tensor(rows, device="cuda"), table[rows], table.copy_(torch.ones(4))
    assert copies == [(torch.float32, 3), (torch.int64, 2), (torch.int64, 2), (torch.float32, 4)]


def test_rows_samples_and_minibatches_wait_for_nothing(copies):
    buffer = rs.ReplayBuffer(40, spaces.Box(0, 99, (3,), np.uint16), NUMBERS, num_envs=4, device="cuda")
    write, lanes = writer_of(buffer), np.arange(4)
    for step in range(20):
        obs, ends = torch.full((4, 3), step, dtype=torch.uint16, device="cuda"), lanes == step % 7
        columns = {"obs": obs, "action": lanes, "reward": lanes + 1.0, "terminated": ends, "truncated": ends & False}
        write(Block(lanes, columns, marks=np.full(4, START * (step == 0), np.uint8)))
        write(Block(lanes[ends], {"obs": obs[: ends.sum()]}, marks=np.full(ends.sum(), START, np.uint8)))
    fields = ["obs", "next_obs", "return_to_go"]
    for options in ({}, {"order": rs.Prioritized(), "n_step": 2, "gamma": 0.9}, {"sequence_length": 3}):
        batch = rs.Sampler(buffer, 8, fields=fields, device="cuda", **options).sample()
    parts = list(rs.minibatches(batch, 4, seed=0)) + list(rs.minibatches(batch, 4, sequence_length=3, seed=0))
    assert not copies
    assert all((part["next_obs"].cpu().numpy() == part["obs"].cpu().numpy() + 1).all() for part in parts[:6])


def test_it_goes_on_outside_inference_mode(real_device):
    with torch.inference_mode():
        buffer = play(rs.ReplayBuffer(20, NUMBERS, NUMBERS, device=real_device), 0, 2)
        rows, sampler = Rows(buffer), rs.Sampler(buffer, 4, device=real_device)
        rows.start(0, 5)
        sampler.sample()
    rows.step(0, 0, 1.0, 6)
    buffer.add(6, 0, 1.0, 7, False, False)
    assert buffer.episode(-1)["obs"].tolist() == [5, 6] and not sampler.sample()["obs"].is_inference()
