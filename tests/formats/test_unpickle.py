"""The allow-list unpickler."""

import io
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rollstore as rs
from helpers.foreign import DATA, convert
from rollstore import unpickling


class Call:
    """Pickles as a call, and perhaps a state."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def reload(tmp_path):
    def reload(value, protocol=4, **options):
        (tmp_path / "value.pkl").write_bytes(pickle.dumps(value, protocol))
        return unpickling.load(tmp_path / "value.pkl", **options)

    return reload


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_data_comes_back(reload, protocol):
    grid = np.arange(24).reshape(2, 3, 4)
    arrays = [grid, grid.T, grid.transpose(1, 0, 2), grid.astype(">f4"), grid[:0], np.array(["é"]), np.float16(0.5)]
    objects = np.array([{"x": np.ones(1)}, None])
    found = reload({"arrays": arrays, "same": (grid, grid), "objects": objects, "set": {1, 2j}}, protocol)
    for pair in zip(found["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(*pair)
    assert found["same"][0] is found["same"][1]
    assert (found["objects"].tolist(), found["set"]) == (objects.tolist(), {1, 2j})


def test_spaces_come_back_after_they_were_sampled_from(reload):
    members = [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2), spaces.Text(4)]
    space = spaces.Dict(box=spaces.Box(0, 255, (2,), np.uint8), rest=spaces.Tuple(members))
    space.sample()
    assert reload(space) == space


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float64])
def test_tensors_keep_their_offsets_and_strides(reload, dtype):
    whole = torch.arange(24).reshape(4, 6).to(dtype)
    views = [whole, whole[2], whole[1:, ::2].T, whole[3, 3], whole[:0], whole[1].expand(2, 6)]
    torch.testing.assert_close(reload(views, tensors="torch"), views)
    for array, view in zip(reload(views), views, strict=True):
        np.testing.assert_array_equal(array, view.numpy(), strict=True)


def test_reading_tensors_does_not_import_torch(tmp_path):
    script = (
        "import sys, rollstore as rs; rs.convert(*sys.argv[1:], done='truncated'); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, DATA / "ding/pendulum_sac/episodes.pkl", tmp_path / "d"], check=True)


@pytest.mark.parametrize("where", ["top", "storage", "objects", "npz"])
def test_a_files_code_never_runs(tmp_path, where):
    payload = Call(os.mkdir, (str(tmp_path / "ran"),))
    if where == "storage":
        payload = Call(torch.storage._load_from_bytes, (pickle.dumps(payload),))
    if where in ("objects", "npz"):
        payload = np.array([payload])
    file = io.BytesIO()
    np.savez(file, obs=payload) if where == "npz" else pickle.dump([{"obs": payload}], file)
    (tmp_path / "file").write_bytes(file.getvalue())
    with pytest.raises(
        rs.FormatError, match="Python objects" if where == "npz" else r"refusing to unpickle \w+\.mkdir"
    ):
        convert(tmp_path / "file", tmp_path / "data")
    assert [entry.name for entry in tmp_path.iterdir()] == ["file"]


def test_bytes_are_never_taken_for_pointers_or_read_past(reload):
    rebuild, arguments, _ = np.zeros(1).__reduce__()
    scalar = np.float64(0).__reduce__()[0]
    tensor, (storage, *_) = torch.zeros(4).__reduce_ex__(4)
    for value in [
        Call(rebuild, arguments, (1, (1,), np.dtype(object), False, b"\x01" * 8)),
        Call(scalar, (np.dtype(object), b"\x01" * 8)),
        Call(tensor, (storage, 2, (4,), (1,), False, {})),
        Call(tensor, (storage, 0, (4,), (-1,), False, {})),
        Call(tensor, (storage, 0, (10**12,), (0,), False, {})),
        Call(bytearray, (10**12,)),
    ]:
        with pytest.raises(rs.FormatError):
            reload(value)


def test_a_pickle_cut_short_anywhere_is_a_format_error(tmp_path):
    whole = pickle.dumps([torch.ones(2), np.ones(2), spaces.Discrete(2)])
    for size in range(0, len(whole), 7):
        (tmp_path / "cut.pkl").write_bytes(whole[:size])
        with pytest.raises(rs.FormatError, match=r"cut\.pkl"):
            unpickling.load(tmp_path / "cut.pkl")
