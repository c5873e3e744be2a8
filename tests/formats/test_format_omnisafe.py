"""OmniSafe's npz files, and its hosted datasets."""

import functools
import hashlib
import json
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import gymnasium as gym
import numpy as np
import pytest

import rollstore as rs
from helpers.foreign import DATA, assert_same, convert, counting, export, notes, outline
from helpers.optional import need
from rollstore.formats import hosted

EXPECTED = json.loads((DATA / "omnisafe" / "expected.json").read_text())["datasets"]
PENDULUM = DATA / "omnisafe" / "Pendulum-v1_data.npz"


@pytest.mark.parametrize("name", EXPECTED)
def test_the_collectors_files_convert_and_come_back(tmp_path, name):
    data = convert(DATA / "omnisafe" / name, tmp_path / "data", done="truncated")
    segments = EXPECTED[name]["segments"]
    assert outline(data) == [(s["length"], "truncated" if s["complete"] else "cut") for s in segments]
    np.testing.assert_allclose(data.episodes["return"], [s["ret"] for s in segments], rtol=1e-5)
    assert data.episodes["cost"].tolist() == [s["cost"] for s in segments]
    assert data.metadata["env"]["id"] == EXPECTED[name]["env_id"]
    assert ("stores a reset observation" in notes(data)) != EXPECTED[name]["next_obs_on_done_rows_is_true_final_obs"]
    if name.startswith("Safety"):
        assert data.episodes["has_final_obs"].tolist() == [not s["complete"] for s in segments]
        return

    written = dict(np.load(export(data, tmp_path / "out.npz", "omnisafe")))
    starts = np.repeat([s["start"] for s in segments], [s["length"] for s in segments])
    np.testing.assert_array_equal(written.pop("init_obs"), written["obs"][starts])
    assert_same(written, np.load(DATA / "omnisafe" / name))


def test_the_time_limit_is_counted_afresh_after_an_unmarked_boundary(tmp_path):
    data = convert(PENDULUM, tmp_path / "data", episode_length=200)
    assert outline(data) == [(n, "truncated" if n == 200 else "cut") for n in (200, 200, 50, 200, 200, 200, 50)]


@pytest.mark.parametrize("compress", [False, True])
def test_an_export_has_init_obs_and_costs_and_both_dataset_classes_load_it(tmp_path, compress):
    from rollstore.compat.omnisafe import OfflineDataset, OfflineDatasetWithInit

    arrays = counting([(2, "terminated"), (3, "truncated")]) | {"cost": np.array([0, 1, 0, 2.5, 0])}
    file = export(convert(arrays, tmp_path / "data"), tmp_path / "out.npz", "omnisafe", compress=compress)
    written = np.load(file)
    assert written["init_obs"][:, 0].tolist() == [10, 10, 20, 20, 20]
    assert written["cost"].tolist() == [[0], [1], [0], [2.5], [0]]
    assert written["done"].tolist() == [[0], [1], [0], [0], [1]]
    assert {written[key].dtype for key in written} == {np.dtype(np.float32)}
    assert OfflineDataset(str(file))[3][3].tolist() == [2.5]
    assert OfflineDatasetWithInit(str(file))[3][6].tolist() == [20, -20]


def test_omnisafes_dataset_gives_the_reset_observations_that_its_file_has():
    from rollstore.compat.omnisafe import OfflineDataset

    file = DATA / "omnisafe" / "SafetyPointCircle1-v0_data.npz"
    np.testing.assert_array_equal(OfflineDataset(file, gpu_threshold=0)[::-1][4], np.load(file)["next_obs"][::-1])


def test_init_obs_is_not_invented_for_an_unknown_start(tmp_path):
    buffer = rs.ReplayBuffer(20, gym.spaces.Box(-9, 9, (3,)), gym.spaces.Box(-2, 2, (1,)))
    with rs.Collector("Pendulum-v1", None, buffer, seed=0) as collector:
        collector.collect(steps=50)
    with pytest.warns(UserWarning, match="no init_obs"):
        rs.export(rs.save(buffer, tmp_path / "data"), tmp_path / "out.npz", "omnisafe")
    assert "init_obs" not in np.load(tmp_path / "out.npz")


def test_init_obs_carries_over_chunks(tmp_path):
    obs = np.repeat(np.arange(30, dtype=np.float32)[:, None], 100_000, axis=1)  # a few rows fill a chunk
    arrays = {"obs": obs, "next_obs": obs + 1, "action": obs[:, :1], "reward": obs[:, 0]}
    data = convert(arrays | {"terminated": np.isin(np.arange(30), [1, 27])}, tmp_path / "data")
    written = np.load(export(data, tmp_path / "out.npz", "omnisafe"))
    assert written["init_obs"][:, 0].tolist() == [0] * 2 + [2] * 26 + [28] * 2


def test_other_fields_can_stand_for_the_action_and_the_cost(tmp_path):
    data = convert(counting([(2, "terminated")]) | {"policy_action": [[3.0], [4.0]]}, tmp_path / "data")
    written = np.load(export(data, tmp_path / "out.npz", "omnisafe", action="policy_action", cost="terminated"))
    assert (written["action"].tolist(), written["cost"].tolist()) == ([[3], [4]], [[0], [1]])
    with pytest.raises(ValueError, match=r"action must be .*policy_action.*got 'raw'"):
        export(data, tmp_path / "other.npz", "omnisafe", action="raw")


def test_a_file_of_doubles_with_its_own_init_obs_comes_back(tmp_path):
    arrays = {key: value.astype(np.float64) + (key != "done") * 1e-9 for key, value in np.load(PENDULUM).items()}
    arrays["init_obs"] = arrays["obs"][::-1]
    np.savez(tmp_path / "in.npz", **arrays)
    data = convert(tmp_path / "in.npz", tmp_path / "data", done="truncated")
    assert_same(np.load(export(data, tmp_path / "out.npz", "omnisafe")), arrays)


@pytest.mark.parametrize("key", ["obs", "action", "reward", "next_obs", "done"])
def test_a_missing_key_is_named(tmp_path, key):
    np.savez(tmp_path / "in.npz", **{name: value for name, value in np.load(PENDULUM).items() if name != key})
    with pytest.raises(rs.FormatError, match=f"the key '{key}' is missing"):
        convert(tmp_path / "in.npz", tmp_path / "data")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A server on loopback that hosts the Pendulum file as Swing-v0, and the requests that it has had."""
    need("gdown"), need("pooch")
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requests.append(self.path)

    (tmp_path / "site").mkdir()
    shutil.copy(PENDULUM, tmp_path / "site" / "Swing-v0.npz")
    entry = hosted.Hosted("Swing-v0", "unused", hashlib.sha256(PENDULUM.read_bytes()).hexdigest(), 200)
    monkeypatch.setitem(hosted.DATASETS, entry.name, entry)
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "site")) as server:
        monkeypatch.setenv("ROLLSTORE_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("ROLLSTORE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield requests
        server.shutdown()
        thread.join()


def test_a_hosted_dataset_is_downloaded_once_and_again_if_its_copy_changes(tmp_path, mirror, capsys):
    data = rs.convert("Swing-v0", tmp_path / "data")
    assert outline(data)[:3] == [(200, "truncated"), (200, "truncated"), (50, "cut")]
    assert "B/s" in capsys.readouterr().err
    file = hosted.fetch("Swing-v0", progress=False)
    assert (file, mirror) == (tmp_path / "cache" / "Swing-v0.npz", ["/Swing-v0.npz"])
    file.write_bytes(b"damaged")
    assert hosted.fetch("Swing-v0", progress=False).read_bytes() == PENDULUM.read_bytes()


def test_a_wrong_or_failed_download_is_never_used_or_kept(tmp_path, mirror):
    (tmp_path / "site" / "Swing-v0.npz").write_bytes(PENDULUM.read_bytes() + b"!")
    with pytest.raises(rs.FormatError, match="SHA-256"):
        convert("Swing-v0", tmp_path / "data")
    (tmp_path / "site" / "Swing-v0.npz").unlink()
    with pytest.raises((OSError, rs.FormatError), match="save it as"):  # Some gdown releases save the error page.
        convert("Swing-v0", tmp_path / "data")
    assert not list((tmp_path / "cache").iterdir())
    assert not (tmp_path / "data").exists()


def test_a_mistyped_name_suggests_the_nearest(tmp_path):
    assert len(hosted.DATASETS) == 12
    with pytest.raises(FileNotFoundError, match=r"did you mean 'SafetyCarCircle1-v0-mixed-beta0.25'"):
        convert("SafetyCarCircle-v0-mixed-beta0.25", tmp_path / "data")
    with pytest.raises(FileNotFoundError, match=r"'gone.npz' is neither an existing path nor .* dataset$"):
        convert("gone.npz", tmp_path / "data")
