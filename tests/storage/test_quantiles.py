import numpy as np
import pytest
from gymnasium import spaces

import rollstore as rs
from helpers.dataset_model import CHOICE, DTYPES, box, counting_dataset
from rollstore.storage import quantiles


@pytest.mark.parametrize("room", [1 << 22, 1 << 12])
@pytest.mark.parametrize("dtype", DTYPES)
def test_quantiles_are_numpys(tmp_path, monkeypatch, dtype, room):
    monkeypatch.setattr(quantiles, "_MAX_COUNTS", room)
    rng, count = np.random.default_rng(0), 301
    values = np.frombuffer(rng.bytes(count * 6 * np.dtype(dtype).itemsize), dtype).reshape(count, 2, 3).copy()
    with np.errstate(all="ignore"):
        values[:, 0] = (
            rng.normal(size=(count, 3)).astype(dtype) if "float" in dtype else rng.integers(2, size=(count, 3))
        )
        values = values.view(np.uint8) % 2 == 1 if dtype == "bool" else values
        values[:, 1, :2] = np.nan_to_num(values[:, 1, :2]) // 4 if "float" in dtype else values[:, 1, :2]
        wanted = [0, 0.01, 0.5, 1 / 3, 0.999, 1]
        expected = np.quantile(values.astype(np.float64), wanted, axis=0)
        with rs.DatasetWriter(tmp_path, spaces.Dict(a=CHOICE), box(dtype, (2, 3))) as writer:
            for row in values:
                writer.add({"a": 1}, row, 0, {"a": 1}, False, False)
        found = rs.Dataset(tmp_path).statistics(["action", "obs/a"], quantiles=wanted)
    assert np.array_equal(found["action"]["quantiles"], expected, equal_nan=True)
    assert list(found) == ["action", "obs/a"] and found["obs/a"]["quantiles"].tolist() == [1] * 6


def test_arguments_are_checked(tmp_path):
    data = counting_dataset(tmp_path / "data", [1, 4])
    assert data.select([0]).statistics("obs", quantiles=0.3)["obs"]["quantiles"].tolist() == [0]
    for wanted in ([1.5], [np.nan], [], ["a"], [[0.5]]):
        with pytest.raises(ValueError, match="quantiles: expected"):
            data.statistics(quantiles=wanted)
    with pytest.raises(KeyError, match="actions"):
        data.statistics(["actions"])
