"""DI-engine's pickles and HDF5. Exports are read with the plain unpickler, as DI-engine reads them."""

import pickle

import numpy as np
import pytest
import torch

import rollstore as rs
from helpers.foreign import DATA, assert_same, convert, counting, export, notes, outline, read_hdf5
from helpers.optional import need

RUNS = [DATA / "ding" / "cartpole_dqn", DATA / "ding" / "pendulum_sac"]
runs = pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)


def stacked(rows):
    return {key: torch.stack([torch.as_tensor(row[key]) for row in rows]).numpy() for key in rows[0]}


def load(path):
    return pickle.loads(path.read_bytes())


@runs
def test_episodes_convert_and_come_back(tmp_path, run):
    expected = np.load(run / "expected.npz")
    data = convert(run / "episodes.pkl", tmp_path / "data", done="terminated")
    assert outline(data) == [(length, "terminated") for length in expected["episodes/episode_lengths"]]
    assert set(data.episodes["start"]) == {"reset"}
    for key in ("obs", "action", "reward", "next_obs"):
        np.testing.assert_array_equal(data[key].ravel(), expected[f"episodes/{key}"].ravel())
    written = load(export(data, tmp_path / "out.pkl", "ding", episodic=True))
    for found, original in zip(written, load(run / "episodes.pkl"), strict=True):
        assert_same(stacked(found), stacked(original))
        assert [type(value) for value in found[0].values()] == [type(original[0][key]) for key in found[0]]


@runs
def test_interleaved_fragments_are_parted_and_come_back_in_order(tmp_path, run):
    original = stacked(load(run / "samples_nstep1.pkl"))
    data = convert(run / "samples_nstep1.pkl", tmp_path / "data", done="terminated")
    breaks = (original["next_obs"][:-1] != original["obs"][1:]).any(axis=1) | original["done"][:-1]
    assert np.cumsum(data.episodes["length"])[:-1].tolist() == (np.flatnonzero(breaks) + 1).tolist()
    assert set(data.episodes["start"]) == {"unknown"}
    assert "may not begin at a reset" in notes(data)
    assert_same(stacked(load(export(data, tmp_path / "out.pkl", "ding"))), original)


@runs
def test_hdf5_converts_and_comes_back(tmp_path, run):
    h5py = need("h5py")
    data = convert(run / "samples_nstep1_demos.hdf5", tmp_path / "data", done="truncated")
    assert data.metadata["source"]["format"] == "ding-hdf5"
    written = read_hdf5(h5py, export(data, tmp_path / "out.hdf5", "ding-hdf5"))
    assert_same(written, read_hdf5(h5py, run / "samples_nstep1_demos.hdf5"))


@pytest.mark.parametrize("name", ["samples_nstep3.pkl", "transitions_nstep3.pkl", "samples_nstep3_demos.hdf5"])
@pytest.mark.parametrize("format", [None, "arrays"])
def test_n_step_rows_are_never_passed_off_as_single_steps(tmp_path, name, format):
    need("h5py")
    with pytest.raises(rs.FormatError, match="n-step" if format is None or "hdf5" in name else "named arrays"):
        convert(RUNS[0] / name, tmp_path / "data", format=format)
    assert not list(tmp_path.iterdir())


@runs
def test_an_n_step_export_is_di_engines_but_for_the_discount_of_the_last_rows(tmp_path, run):
    data = convert(run / "episodes.pkl", tmp_path / "data", done="terminated")
    written = stacked(load(export(data, tmp_path / "out.pkl", "ding", n_step=3)))
    original = stacked(load(run / "transitions_nstep3.pkl"))
    corrected = original.pop("value_gamma") * np.where(original["done"], 0.99, 1)
    np.testing.assert_allclose(written.pop("value_gamma"), corrected, rtol=1e-6)
    assert_same(written, original)


def test_an_n_step_window_stops_at_a_cut(tmp_path):
    h5py = need("h5py")
    data = convert(counting([(2, "cut"), (1, "terminated")]), tmp_path / "data")
    written = stacked(load(export(data, tmp_path / "out.pkl", "ding", n_step=3, gamma=0.5)))
    assert written["reward"].tolist() == [[1, 2, 0], [2, 0, 0], [3, 0, 0]]
    assert written["next_obs"][:, 0].tolist() == [12, 12, 21]
    assert (written["done"].tolist(), written.pop("value_gamma").tolist()) == ([False, False, True], [0.25, 0.5, 0.5])
    del written["collect_iter"]
    assert_same(read_hdf5(h5py, export(data, tmp_path / "out.hdf5", "ding-hdf5", n_step=3)), written)


def test_dict_observations_and_a_policys_own_keys_come_back(tmp_path):
    def row(t):
        obs, next_obs = ({"x": torch.full((2,), float(k)), "mask": torch.tensor([k, 1])} for k in (t, t + 1))
        steps = {"action": torch.tensor([t]), "reward": torch.ones(1), "done": t == 2, "collect_iter": 7}
        return {"obs": obs, "next_obs": next_obs, **steps, "logit": torch.full((3,), t / 2)}

    (tmp_path / "in.pkl").write_bytes(pickle.dumps([row(t) for t in range(3)]))
    data = convert(tmp_path / "in.pkl", tmp_path / "data", done="terminated")
    assert (outline(data), data.episodes["start"].tolist()) == ([(3, "terminated")], ["reset"])
    torch.testing.assert_close(load(export(data, tmp_path / "out.pkl", "ding")), [row(t) for t in range(3)])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda rows: rows[5].pop("reward"), "'reward' is missing from transition 5"),
        (lambda rows: rows[5].update(obs=torch.zeros(9)), "'obs'.* rows of one shape"),
        (list.clear, "no transitions"),
    ],
)
def test_bad_transitions_are_named(tmp_path, spoil, message):
    rows = load(RUNS[0] / "samples_nstep1.pkl")
    spoil(rows)
    (tmp_path / "in.pkl").write_bytes(pickle.dumps(rows))
    with pytest.raises(rs.FormatError, match=message):
        convert(tmp_path / "in.pkl", tmp_path / "data")


def test_a_checkpoint_is_not_data(tmp_path):
    torch.save({"model": torch.ones(2)}, tmp_path / "model.pth.tar")
    with pytest.raises(rs.FormatError, match="checkpoint"):
        convert(tmp_path / "model.pth.tar", tmp_path / "data")
