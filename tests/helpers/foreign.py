"""What the tests of foreign formats share: fixtures, a plain model of episodes, and comparisons."""

from pathlib import Path

import numpy as np

import rollstore as rs
from rollstore.nested import leaves

DATA = Path(__file__).parents[1] / "data"
STEP_KEYS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def convert(source, path, **options):
    return rs.convert(source, path, progress=False, **options)


def export(source, path, format, **options):
    if format == "lerobot":
        options.setdefault("fps", 30)
    return rs.export(source, path, format, progress=False, **options)


def flat(steps, keys=STEP_KEYS):
    """Nested steps under the keys of an expected.npz."""
    return {name: np.asarray(leaf) for key in keys for name, leaf in leaves(steps[key], key).items()}


def assert_same(found, expected):
    """Equal keys, shapes, dtypes and values."""
    assert set(found) == set(expected)
    for key in expected:
        np.testing.assert_array_equal(found[key], expected[key], err_msg=key, strict=True)


def outline(data):
    return list(zip(data.episodes["length"].tolist(), data.episodes["end"].tolist(), strict=True))


def notes(data):
    return "\n".join(data.metadata["source"]["notes"])


def counting(episodes):
    """Arrays for (length, end) pairs. Episode k sees 10 (k + 1), then one more each step."""
    rows = [(10 * (k + 1) + t, end if t == n - 1 else None) for k, (n, end) in enumerate(episodes) for t in range(n)]
    obs = np.array([[value, -value] for value, _ in rows], np.float32)
    return {
        "obs": obs,
        "action": obs[:, :1] / 4,
        "reward": np.arange(1.0, len(rows) + 1),
        "next_obs": obs + np.array([1, -1], np.float32),
        "terminated": np.array([end == "terminated" for _, end in rows]),
        "truncated": np.array([end == "truncated" for _, end in rows]),
    }


def write_hdf5(h5py, path, arrays, **options):
    with h5py.File(path, "w") as file:
        for key, value in arrays.items():
            file.create_dataset(key, data=value, **(options if np.ndim(value) else {}))
    return path


def read_hdf5(h5py, path):
    arrays = {}
    with h5py.File(path) as file:
        file.visititems(lambda key, node: arrays.update({key: node[()]} if isinstance(node, h5py.Dataset) else {}))
    return arrays
