import pytest
import torch

from helpers.fake_cuda import fake_cuda

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", "fake", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param != "fake":
        yield request.param
        return
    with fake_cuda(monkeypatch):
        yield "cuda"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def real_device(request):
    return request.param


@pytest.fixture
def copies(monkeypatch):
    """The transfers to and from the device "cuda" for which the host waits."""
    with fake_cuda(monkeypatch) as noted:
        yield noted
