import itertools

import pytest

import rollstore as rs


@pytest.fixture(params=["buffer", "dataset"])
def either(request, tmp_path):
    """Gives a buffer as it is, or as a dataset."""
    numbers = itertools.count()
    return lambda buffer: buffer if request.param == "buffer" else rs.save(buffer, tmp_path / str(next(numbers)))
