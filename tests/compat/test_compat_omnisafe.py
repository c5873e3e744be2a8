import functools
import gc
import hashlib
import http.server
import pickle
import shutil
import tempfile
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from helpers.optional import need
from rollstore.compat.omnisafe import OfflineDataCollector, OfflineDataset, OfflineDatasetWithInit
from rollstore.formats import hosted

RUNS = Path(__file__).parent.parent / "data/omnisafe"
KEYS = ("obs", "action", "reward", "cost", "next_obs", "done")
AGENTS = [("ppolag_pendulum", "epoch-3.pt", 450), ("sac_pendulum", "epoch-3", 400), ("td3_pendulum", "epoch-2.pt", 50)]


def collected(folder, agents=AGENTS, env="Pendulum-v1", **options):
    collector = OfflineDataCollector(sum(size for *_, size in agents), env, **options)
    for run, name, size in agents:
        collector.register_agent(str(RUNS / run), name, size)
    collector.collect(str(folder))
    return folder / f"{env}_data.npz"


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    return collected(tmp_path_factory.mktemp("omnisafe") / "new", seed=0)


def test_the_file_has_omnisafes_layout(pendulum):
    data, original = np.load(pendulum), np.load(RUNS / "Pendulum-v1_data.npz")
    assert list(pendulum.parent.iterdir()) == [pendulum]
    assert set(data) == {*original, "init_obs"}
    for key in original:
        assert (data[key].dtype, data[key].shape) == (original[key].dtype, (900, *original[key].shape[1:]))
    # The last agent finishes no episode, which costs OmniSafe all of its data.
    assert np.flatnonzero(data["done"]).tolist() == [199, 399, 649, 849]
    starts = np.repeat([0, 200, 400, 450, 650, 850], [200, 200, 50, 200, 200, 50])
    np.testing.assert_array_equal(data["init_obs"], data["obs"][starts])
    assert not data["cost"].any()


def test_every_row_is_a_real_step_under_the_unscaled_action(pendulum):
    data = np.load(pendulum)
    assert np.abs(data["action"][:450]).max() > 1.5 and np.abs(data["action"][450:]).max() <= 1
    torque = np.clip(2 * data["action"][:, 0], -2, 2)
    speed = np.clip(data["obs"][:, 2] + (15 * data["obs"][:, 1] + 3 * torque) * 0.05, -8, 8)
    np.testing.assert_allclose(data["next_obs"][:, 2], speed, atol=1e-5)


def test_a_seed_repeats_a_collection(pendulum, tmp_path):
    first, again = np.load(pendulum), np.load(collected(tmp_path, seed=0))
    assert all(np.array_equal(first[key], again[key]) for key in first)


class Costly(gym.Env):
    """Counts to 3 and terminates. Its reward is the action that it received."""

    observation_space = gym.spaces.Box(0, 3, (3,), np.float64)
    action_space = gym.spaces.Box(0, 10, (1,))

    def __init__(self, reports):
        self.reports = reports

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(3), {}

    def step(self, action):
        self.t += 1
        info = {"cost": self.t / 4} if self.reports else {}
        return np.full(3, float(self.t)), float(action[0]), self.t == 3, False, info


@pytest.mark.parametrize(("reports", "costs"), [(True, [0.25, 0.5, 0.75]), (False, [0, 0, 1])])
def test_costs_final_observations_and_another_env(tmp_path, monkeypatch, reports, costs):
    spec = gym.envs.registration.EnvSpec("Costly-v0", Costly, kwargs={"reports": reports})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with pytest.warns(UserWarning, match="trained on Pendulum-v1, not on Costly-v0"):
        data = np.load(collected(tmp_path, [("ppolag_pendulum", "epoch-3.pt", 60)], "Costly-v0", seed=0))
    assert data["cost"][:, 0].tolist() == costs * 20
    assert data["next_obs"][:, 0].tolist() == [1, 2, 3] * 20
    np.testing.assert_allclose(data["reward"], 5 + 5 * data["action"], atol=1e-5)
    assert np.abs(data["action"]).max() > 1


def test_mistakes_are_caught_before_any_step(pendulum):
    with pytest.raises(NotImplementedError, match="Box"):
        OfflineDataCollector(10, "CartPole-v1")
    collector = OfflineDataCollector(1e1, "Pendulum-v1")
    with pytest.raises(FileNotFoundError, match=r"epoch-3\.pt"):
        collector.register_agent(RUNS / "sac_pendulum", "epoch-9.pt", 5)
    with pytest.raises(ValueError, match=r"shape \(28,\)"):
        collector.register_agent(RUNS / "saclag_pointcircle", "epoch-2.pt", 5)
    collector.register_agent(RUNS / "sac_pendulum", "epoch-3.pt", 5)
    with pytest.raises(ValueError, match=r"add up to 10, got \[5\]"):
        collector.collect(pendulum.parent)


def test_a_file_is_replaced_only_on_request(tmp_path):
    (tmp_path / "Pendulum-v1_data.npz").write_bytes(b"precious")
    collector = OfflineDataCollector(5, "Pendulum-v1")
    collector.register_agent(RUNS / "sac_pendulum", "epoch-3.pt", 5)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        collector.collect(tmp_path)
    assert (tmp_path / "Pendulum-v1_data.npz").read_bytes() == b"precious"
    collector.collect(tmp_path, overwrite=True)
    assert len(np.load(tmp_path / "Pendulum-v1_data.npz")["obs"]) == 5


@pytest.mark.parametrize("threshold", [1024, 0])
@pytest.mark.parametrize("name", ["Pendulum-v1_data.npz", "SafetyPointCircle1-v0_data.npz"])
def test_items_and_attributes_are_the_files_rows(name, threshold):
    data, file = OfflineDataset(str(RUNS / name), gpu_threshold=threshold), np.load(RUNS / name)
    assert len(data) == 1100
    for index in (0, 499, -1, slice(440, 460, 3), [5, 1099, 5], torch.tensor([[1, 2], [599, 600]]), slice(0, 0)):
        for key, value in zip(KEYS, data[index], strict=True):
            np.testing.assert_array_equal(value.numpy(), file[key][index], strict=True)
    with pytest.raises(IndexError):
        data[1100]
    for key in KEYS:
        np.testing.assert_array_equal(getattr(data, key).numpy(), file[key], strict=True)


def numbered(path, rows=12, **changes):
    """A float64 file whose row i starts from the observation i."""
    i = np.arange(rows, dtype=np.float64)[:, None]
    arrays = {
        "obs": i,
        "action": -i,
        "reward": i[:, 0],
        "cost": 2 * i,
        "next_obs": i + 1,
        "done": i % 5 == 4,
        **changes,
    }
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
    return path


@pytest.mark.parametrize("threshold", [1024, 0])
def test_samples_are_uniform_whole_rows_in_float32(tmp_path, threshold):
    data = OfflineDataset(numbered(tmp_path / "a.npz", note=np.arange(3)), 6000, threshold, seed=0)
    batch = obs, action, reward, cost, next_obs, done = data.sample()
    assert all((value.dtype, value.shape) == (torch.float32, (6000, 1)) for value in batch)
    assert torch.equal(torch.cat([-action, reward, cost / 2, next_obs - 1], 1), obs.expand(-1, 4))
    assert torch.equal(done.bool(), obs % 5 == 4)
    assert np.abs(np.bincount(obs[:, 0].long(), minlength=12) - 500).max() < 100
    data.reward *= 10
    obs, _, reward, *_ = data.sample()
    assert torch.equal(reward, 10 * obs)


def test_torchs_seed_repeats_the_samples(tmp_path):
    def draw(seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return OfflineDataset(numbered(tmp_path / "a.npz")).sample()[0]

    assert torch.equal(draw(1), draw(1)) and not torch.equal(draw(1), draw(2))


def test_init_obs_for_a_file_from_omnisafes_own_collector():
    data = OfflineDatasetWithInit(RUNS / "Pendulum-v1_data.npz", batch_size=7)
    starts = np.repeat([0, 200, 400, 450, 650, 850, 1050], [200, 200, 50, 200, 200, 200, 50])
    assert torch.equal(data.init_obs, data.obs[starts])
    assert [tuple(value.shape) for value in data.sample()] == [(7, 3), (7, 1), (7, 1), (7, 1), (7, 3), (7, 1), (7, 3)]


def test_a_files_own_init_obs_wins(tmp_path):
    data = OfflineDatasetWithInit(numbered(tmp_path / "a.npz", init_obs=np.full((12, 1), 0.5)), gpu_threshold=0)
    assert data[7][6].tolist() == [0.5]


@pytest.mark.parametrize(
    ("changes", "key"),
    [({"cost": None}, "cost"), ({"next_obs": None}, "next_obs"), ({"action": np.ones((9, 1))}, "action")],
)
def test_a_bad_file_names_the_key(tmp_path, changes, key):
    with pytest.raises(ValueError, match=key):
        OfflineDataset(numbered(tmp_path / "a.npz", **changes))


def test_mistyped_names(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"SafetyPointCircle1-v0-mixed-beta0\.5"):
        OfflineDataset("SafetyPointCircle1-v0-mixed-beta05")
    with pytest.raises(FileNotFoundError, match=r"missing\.npz"):
        OfflineDataset(tmp_path / "missing.npz")


def test_a_hosted_dataset_and_its_episode_length(tmp_path, monkeypatch):
    need("pooch")
    file = numbered(tmp_path / "Toy-v0.npz")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        entry = hosted.Hosted("Toy-v0", "unused", hashlib.sha256(file.read_bytes()).hexdigest(), 4)
        monkeypatch.setitem(hosted.DATASETS, entry.name, entry)
        monkeypatch.setenv("ROLLSTORE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("ROLLSTORE_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            data = OfflineDatasetWithInit("Toy-v0")
        finally:
            server.shutdown()
    assert data.init_obs[:, 0].tolist() == [0] * 4 + [4] * 4 + [8] * 4
    assert data.done[:, 0].nonzero()[:, 0].tolist() == [4, 9]


def test_a_data_loader_and_the_temporary_folder(tmp_path, monkeypatch):
    file = shutil.copy(RUNS / "Pendulum-v1_data.npz", tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    data = OfflineDataset(file, gpu_threshold=0)
    data.sample()
    loader = torch.utils.data.DataLoader(pickle.loads(pickle.dumps(data)), batch_size=500)
    np.testing.assert_array_equal(torch.cat([batch[0] for batch in loader]), np.load(file)["obs"])
    del data
    gc.collect()
    assert not list(scratch.glob("rollstore-*"))
